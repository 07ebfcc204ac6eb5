"""Views and buffers that travel as copies, and so lose their link to another object."""

import array
import collections
import contextlib
import ctypes
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ..libraries.arrays import Layout
from ..libraries.jax import transfer as jax
from ..libraries.library import lineage

LINK = "the link to the object that it is a view of"
TRACEBACK = "an exception's traceback"
FILE = "the link to its file, which gets no write while the cell runs"

_MAPPINGS: list[Any] = [{}, collections.OrderedDict()]
_VIEWS = [view() for each in _MAPPINGS for view in (each.keys, each.values, each.items)]
_OF_A_MAPPING = {types.MappingProxyType, *map(type, _VIEWS), *(type(iter(v)) for v in _VIEWS)}
_OWNERS = (bytearray, array.array)
_exports: dict[type, bool] = {}  # whether each type has the buffer protocol


def is_whole(view: memoryview) -> bool:
    """Whether a memoryview is just `memoryview(view.obj)`, of something that travels exactly."""
    if type(view.obj) not in (bytes, *_OWNERS):
        return False
    whole = memoryview(view.obj)
    return all(getattr(view, n) == getattr(whole, n) for n in ("shape", "strides", "format"))


def reduce(view: memoryview) -> tuple[Any, ...]:
    """Returns a memoryview's reduction. cloudpickle would make bytes of it."""
    if is_whole(view):
        return _rebuilt, (view.obj, view.readonly)
    return _rebuilt, (bytearray(view), view.readonly, view.format, view.shape)


def _rebuilt(data: Any, is_read_only: bool, *cast: Any) -> memoryview:
    view = memoryview(data)
    if cast and view.nbytes and len(cast[0].lstrip("@")) == 1:
        view = view.cast(*cast)
    return view.toreadonly() if is_read_only else view


def _has_buffer(value: Any) -> bool:
    if (kind := type(value)) not in _exports:
        _exports[kind] = bool(ctypes.pythonapi.PyObject_CheckBuffer(ctypes.py_object(value)))
    return _exports[kind]


def lost_by_array(value: Any) -> str | None:
    """Returns what an array whose bytes travel exactly still loses: a file that it writes to."""
    if "numpy.ndarray" not in lineage(value):
        return None
    while "numpy.ndarray" in lineage(value):
        if getattr(value, "mode", None) in ("r+", "w+") and "numpy.memmap" in lineage(value):
            return FILE
        value = value.base
    value = value.obj if isinstance(value, memoryview) else value
    is_foreign = type(value) not in (bytes, *_OWNERS)
    return LINK if is_foreign and _has_buffer(value) and not memoryview(value).readonly else None


def lost_by_pickle(value: Any) -> str | None:
    """Returns what an object loses in a pickle, unless it is known to share nothing."""
    kind, kinds = type(value), lineage(value)
    if kind is memoryview:
        return None if is_whole(value) or type(value.obj) is bytes else LINK
    if "numpy.ndarray" in kinds or "cupy.ndarray" in kinds:
        return None if value.base is None else LINK
    if "torch.Tensor" in kinds:
        return None if value._base is None else LINK
    if "numpy.generic" in kinds:  # a record is a view of its array
        return None if value.base is None else LINK
    if isinstance(value, (bytes, *_OWNERS)) or jax.ARRAY in kinds:  # JAX's arrays never change
        return None
    return LINK if kind in _OF_A_MAPPING or _has_buffer(value) else None


def attribute_dicts(objects: Iterable[Any]) -> set[int]:
    """Returns the ids of the instances' own dicts, whose link to them a pickle does not keep."""
    found = set()
    for each in objects:
        with contextlib.suppress(AttributeError):
            found.add(id(object.__getattribute__(each, "__dict__")))
    return found


def memory_of(value: Any) -> range | None:
    """Returns the addresses of a bytearray or an array.array, which an array may be a view of."""
    if not isinstance(value, _OWNERS) or not (size := memoryview(value).nbytes):
        return None
    start = ctypes.addressof(ctypes.c_char.from_buffer(value))
    return range(start, start + size)


def is_inside(layout: Layout, buffers: list[range]) -> bool:
    return layout.gpu is None and any(layout.extent()[0] in each for each in buffers)


def bases_of(value: Any) -> Iterator[object]:
    """Yields the arrays that a value is a view of. The garbage collector sees no such link."""
    while True:
        kinds = lineage(value)
        if "torch.Tensor" in kinds:
            value = value._base
        elif kinds & {"numpy.ndarray", "numpy.generic", "cupy.ndarray"}:
            value = value.base
        else:
            return
        yield value
