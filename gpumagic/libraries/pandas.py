"""pandas, whose copy-on-write rests on records of who shares data. Its pickles drop those."""

import importlib
from typing import Any

from ..session import session
from .library import lineage


class _Elsewhere:
    """In the worker, the holder of data that the notebook shares with something else."""


_elsewhere = _Elsewhere()


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Returns how to rebuild a block, its manager, an index, or their record of references."""
    kinds = lineage(value)
    if "pandas.BlockValuesRefs" in kinds:
        return _references, (not session.isolated and value.has_reference(),)
    if "pandas.Block" in kinds and hasattr(value, "refs"):
        return _block, (type(value), value.values, value.mgr_locs.indexer, value.ndim, value.refs)
    if "pandas.SingleBlockManager" in kinds:  # a series', whose own pickle has no block
        return type(value), (value.blocks[0], value.axes[0])
    if "pandas.Index" in kinds and (references := getattr(value, "_references", None)):
        return _index, (*value.__reduce__()[:2], references)
    return None


def _references(shared: bool) -> Any:
    made = importlib.import_module("pandas._libs.internals").BlockValuesRefs()
    if shared:
        made.add_index_reference(_elsewhere)
    return made


def _block(kind: Any, values: Any, places: Any, ndim: int, references: Any) -> Any:
    placement = importlib.import_module("pandas._libs.internals").BlockPlacement(places)
    return kind(values, placement=placement, ndim=ndim, refs=references)


def _index(make: Any, arguments: tuple[Any, ...], references: Any) -> Any:
    index = make(*arguments)
    vars(index)["_references"] = references
    vars(index).setdefault("_cache", {})["_references"] = (
        references  # a cached property in pandas 3
    )
    references.add_index_reference(index)
    return index
