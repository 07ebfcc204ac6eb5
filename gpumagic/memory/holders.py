"""Who holds GPU memory, largest first. The result holds only names and numbers."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..libraries import recognise
from ..libraries.arrays import Buffer
from . import kept_by_ipython, pools
from .walk import Search, users_variables

_MOST_ALIASES = 3
_WORTH_A_ROW = 2**21  # less may be an allocator's rounding


class Holder(NamedTuple):
    """A variable, or anything else that holds memory on one GPU."""

    name: str
    size: int  # bytes
    device: int
    releasable: bool  # by `%gpu free`


class Census(NamedTuple):
    """All the holders that a search found."""

    holders: list[Holder]
    unexplained: dict[int, int]  # by GPU: live bytes that the search did not reach
    complete: bool


def census(namespace: Mapping[str, Any], raising: BaseException | None = None) -> Census:
    """`raising` is an error on its way to becoming the last traceback."""
    shell = kept_by_ipython.current_shell()
    search = Search(namespace)
    variables = [*users_variables(namespace), *kept_by_ipython.own_underscores(shell)]
    owners = _buffers(search, variables)
    frames = [
        *kept_by_ipython.locals_of(kept_by_ipython.last_exception()),
        *kept_by_ipython.locals_of(raising),
    ]
    behind = [
        *kept_by_ipython.outputs(shell),
        *((kept_by_ipython.TRACEBACK, value) for value in frames),
    ]
    rest = Search(namespace)
    unseen = {b: names[:1] for b, names in _buffers(rest, behind).items() if b not in owners}

    sizes: collections.Counter[tuple[str, int, bool]] = collections.Counter()
    for buffer in _outermost([*owners, *unseen]):
        names = owners.get(buffer) or unseen[buffer]
        more = ", ..." if len(names) > _MOST_ALIASES else ""
        label = ", ".join(names[:_MOST_ALIASES]) + more
        sizes[label, buffer.device, buffer not in owners] += buffer.size
    live: collections.Counter[int] = collections.Counter()
    for (_, device, _), size in sizes.items():
        live[device] -= size
    for library, device, use in pools.by_library():
        live[device] += use.live
        sizes[f"{library}'s cache", device, True] += use.cached
    ranked = [
        Holder(name, size, gpu, free) for (name, gpu, free), size in sizes.most_common() if size
    ]
    unexplained = {device: size for device, size in live.items() if size >= _WORTH_A_ROW}
    return Census(ranked, unexplained, search.complete and rest.complete)


def _buffers(search: Search, roots: list[tuple[str, Any]]) -> dict[Buffer, list[str]]:
    found: dict[Buffer, dict[str, None]] = {}
    for name, array in search.find(roots, recognise.is_gpu_array):
        if buffer := recognise.of(array).buffer(array):
            found.setdefault(buffer, {})[name] = None
    return {buffer: list(names) for buffer, names in found.items()}


def _outermost(buffers: list[Buffer]) -> list[Buffer]:
    """One library's view of another's array looks like a buffer inside a buffer."""
    kept: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda b: (b.device, b.address, -b.size)):
        last = kept[-1] if kept and kept[-1].device == buffer.device else None
        if last is None or buffer.address >= last.address + last.size:
            kept.append(buffer)
    return kept
