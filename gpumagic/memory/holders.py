"""Who holds GPU memory, largest first. The result holds only names and numbers."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..libraries import recognise
from ..libraries.arrays import Buffer
from . import kept_by_ipython, pools
from .kept_by_ipython import TRACEBACK
from .walk import Search, users_variables

GRAPH = "the autograd graph behind "
PINNED = "free, but in one block with "
OLDER = f", kept by {TRACEBACK}"
GARBAGE = "garbage that reference cycles kept alive"
WORKSPACE = "cuBLAS's workspace"
_IN_SHARED_BLOCKS = "free, but in blocks with other arrays"
_LOCAL = "<local> "  # and its position, until it is known to be worth a name
_MOST_ALIASES = 6
FEW = 4  # arrays, as in one batch's tuple
_COLLECTIONS = (list, tuple, dict, collections.deque)
_WORTH_A_ROW = 2**21  # less may be an allocator's rounding


class Holder(NamedTuple):
    """A variable, or anything else that holds memory on one GPU."""

    name: str
    size: int  # bytes
    device: int
    releasable: bool  # whether `%gpu free` releases it
    is_variable: bool = False


class Census(NamedTuple):
    """All the holders that a search found."""

    holders: list[Holder]
    unexplained: dict[int, int]  # by GPU: live bytes that the search did not reach
    complete: bool


_Row = tuple[str, bool, bool]  # a Holder's name, `releasable` and `is_variable`
_Found = dict[Buffer, tuple[Any, list[str]]]  # an array in each buffer, and who holds it


def census(namespace: Mapping[str, Any], raising: BaseException | None = None) -> Census:
    """Finds who holds GPU memory. `raising` is an error about to become the last traceback."""
    garbage = pools.collect_garbage()
    shell = kept_by_ipython.current_shell()
    search, rest = Search(namespace), Search(namespace)
    variables = [*users_variables(namespace), *kept_by_ipython.own_underscores(shell)]
    # The new error's frames come first, since an older one's may use up the search.
    errors, frames = (raising, kept_by_ipython.last_exception()), kept_by_ipython.locals_of(raising)
    new = {f"{_LOCAL}{at}" for at in range(len(frames))}
    frames += kept_by_ipython.locals_of(errors[1])
    behind = [
        *kept_by_ipython.outputs(shell),
        *((f"{_LOCAL}{at}", value) for at, value in enumerate(frames)),
    ]
    caught: list[tuple[str, Any]] = [
        (n, v) for n, v in variables if issubclass(type(v), BaseException)
    ]
    in_caught = [(n, each) for n, error in caught for each in kept_by_ipython.locals_of(error)]
    owned, graphs = _buffers(search, variables + in_caught)
    unseen, unseen_graphs = _buffers(rest, behind, in_turn=True)

    @functools.cache
    def graph_label(name: str) -> str:
        if not name.startswith(_LOCAL):
            return name
        local = kept_by_ipython.name_of_local(errors, frames[int(name.removeprefix(_LOCAL))])
        return GRAPH + local if local else TRACEBACK

    def dated(label: str, name: str) -> str:
        is_older = name.startswith(_LOCAL) and name not in new and label != TRACEBACK
        return label + OLDER * is_older

    rows = {b: (dated(graph_label(n[0]), n[0]), True, False) for b, (_, n) in unseen_graphs.items()}
    local_labels = _local_labels(
        {b: v for b, v in unseen.items() if b not in owned}, frames, errors
    )
    rows |= {
        b: (dated(local_labels.get(n[0], n[0]), n[0]), True, False) for b, (_, n) in unseen.items()
    }
    rows |= {b: (GRAPH + names[0], False, False) for b, (_, names) in graphs.items()}
    labels = _labels(owned, dict(variables))
    labels |= _gathered(labels, dict(variables))
    rows |= {b: (label, False, True) for b, label in labels.items()}

    found = unseen_graphs | unseen | graphs | owned
    owners = {buffer: recognise.of(array).name for buffer, (array, _) in found.items()}
    holders, unexplained = _totals(rows, owners, garbage)
    return Census(holders, unexplained, search.complete and rest.complete)


def _totals(
    rows: dict[Buffer, _Row], owners: dict[Buffer, str], garbage: dict[tuple[str, int], int]
) -> tuple[list[Holder], dict[int, int]]:
    """Adds up the buffers by holder, and accounts for the rest of each pool.

    `owners` names each buffer's library. It also returns each GPU's live bytes that nothing
    accounts for.
    """

    def staying(buffer: Buffer) -> bool:
        return not rows[buffer][1]

    uses = list(pools.by_library())
    traced = {buffer.address for buffer in rows}
    for library, device, _ in uses:
        for buffer in pools.workspaces(library, device, traced):
            rows[buffer], owners[buffer] = (WORKSPACE, False, False), library

    sizes: collections.Counter[tuple[int, _Row]] = collections.Counter()
    untraced: collections.Counter[int] = collections.Counter()
    buffers = _outermost(list(rows))
    for buffer in buffers:
        sizes[buffer.device, rows[buffer]] += buffer.size
        untraced[buffer.device] -= buffer.size
    for _, device, use in uses:
        untraced[device] += use.live

    for library, device, use in uses:
        live = [each for each in buffers if each.device == device]
        # A block with a staying buffer is credited to that one.
        pins = sorted((b for b in live if owners[b] == library), key=lambda b: not staying(b))
        free: collections.Counter[_Row] = collections.Counter()
        for pin, spare in pools.pinned(pins, live) if use.cached else ():
            free[PINNED + rows[pin][0], not staying(pin), False] += min(
                spare, use.cached - free.total()
            )
        if untraced[device] > 0:  # what pins those blocks is not known, and may well stay
            free[_IN_SHARED_BLOCKS, False, False] = max(
                min(use.stuck, use.cached) - free.total(), 0
            )
        free[f"{library}'s cache", True, False] = use.cached - free.total()
        # The collector has just put the garbage among those free bytes.
        collected = garbage.get((library, device), 0)
        for row, size in reversed(free.items()):
            was_garbage = min(size, collected)
            collected -= was_garbage
            sizes[device, row] += size - was_garbage
            sizes[device, (GARBAGE, row[1], False)] += was_garbage

    holders = [
        Holder(name, size, device, releasable, is_variable)
        for (device, (name, releasable, is_variable)), size in sizes.most_common()
        if size >= (_WORTH_A_ROW if name.startswith(("free, ", GARBAGE)) and not releasable else 1)
    ]
    return holders, {device: size for device, size in untraced.items() if size >= _WORTH_A_ROW}


def _local_labels(
    found: _Found, values: list[object], errors: Sequence[BaseException | None]
) -> dict[str, str]:
    """Labels the failed frames' large locals, such as `logits in evaluate (40 arrays)`."""
    held = collections.defaultdict(list)
    for buffer, (array, names) in found.items():
        if names[0].startswith(_LOCAL):
            held[names[0]].append((buffer.size, array))
    labels = {}
    for key, arrays in held.items():
        value = values[int(key.removeprefix(_LOCAL))]
        is_large = sum(size for size, _ in arrays) >= _WORTH_A_ROW
        name = kept_by_ipython.name_of_local(errors, value) if is_large else None
        what = f"{len(arrays):,} arrays" if arrays[1:] else f"shape {tuple(arrays[0][1].shape)}"
        if any(type(array).__name__ == "Parameter" for _, array in arrays):
            what = "a model"
        labels[key] = f"{name} ({what})" if name else TRACEBACK
    return labels


def _buffers(
    search: Search, roots: list[tuple[str, Any]], in_turn: bool = False
) -> tuple[_Found, _Found]:
    """Returns the buffers that the roots hold, and those that autograd graphs have saved.

    `in_turn` credits a buffer to the first root that holds it, and not to the nearest.
    """
    # A saved buffer comes with its graph's result.
    aliases = collections.defaultdict(list)  # a search credits an object to its first name only
    for name, value in roots:
        aliases[id(value)].append(name)
    names_of = {name: dict.fromkeys([name, *aliases[id(v)]]) for name, v in reversed(roots)}
    held: _Found = {}
    saved: _Found = {}
    seen: set[object] = set()
    groups = [[root] for root in roots] if in_turn else [roots]
    for name, array in (e for group in groups for e in search.find(group, recognise.is_gpu_array)):
        library = recognise.of(array)
        if buffer := library.buffer(array):
            names = held.setdefault(buffer, (array, []))[1]
            names += [each for each in names_of[name] if each not in names]
        for each in library.saved(array, seen):
            if buffer := library.buffer(each):
                saved.setdefault(buffer, (array, [name]))
    return held, saved


def _labels(owned: _Found, variables: dict[str, Any]) -> dict[Buffer, str]:
    """Labels each buffer with its holders' names, and its part of a model or an optimizer."""
    kinds = {name: recognise.kind_of_holder(value) for name, value in variables.items()}
    arrays = [array for array, _ in owned.values()]
    gradients = {id(each) for array in arrays for each in recognise.of(array).attached(array)}
    labels = {}
    for buffer, (array, names) in owned.items():
        part = "gradients" if id(array) in gradients else ""
        part = "parameters" if type(array).__name__ == "Parameter" else part
        models = [name for name in names if kinds[name] != "optimizer"]
        names, part = (models or names, part) if part else (names, "" if models else "state")
        if part:  # whatever holds a model holds its parts, so the model's own name is enough
            own = min(names, key=lambda name: (kinds[name] != "model", len(name)))
            names = [name for name in names if variables[name] is variables[own]]
        label = ", ".join(names[:_MOST_ALIASES]) + ", ..." * (len(names) > _MOST_ALIASES)
        labels[buffer] = (
            f"{label} ({part})"
            if part and not recognise.is_gpu_array(variables[names[0]])
            else label
        )
    return labels


def _gathered(labels: dict[Buffer, str], variables: dict[str, Any]) -> dict[Buffer, str]:
    """Labels large collections in variables or their attributes, as `model.outputs (40 arrays)`."""
    found: dict[Buffer, str] = {}
    counts = collections.Counter(labels.values())
    for name in (name for name in variables.keys() & counts if counts[name] > FEW):
        for path, value in _collections_in(name, variables[name]):
            arrays = Search({}).find([(path, value)], recognise.is_gpu_array)
            buffers = {recognise.of(array).buffer(array) for _, array in arrays}
            own = [each for each in buffers if each and labels.get(each) == name]
            if len(own) > FEW and sum(each.size for each in own) >= _WORTH_A_ROW:
                found |= dict.fromkeys(own, f"{path} ({len(own):,} arrays)")
    return found


def _collections_in(name: str, value: object) -> list[tuple[str, object]]:
    if issubclass(type(value), _COLLECTIONS):
        return [(name, value)]
    public = (
        (k, v)
        for k, v in recognise.attributes(value).items()
        if type(k) is str and k.isidentifier()
    )
    return [
        (f"{name}.{k}", v) for k, v in public if k[0] != "_" and issubclass(type(v), _COLLECTIONS)
    ]


def _outermost(buffers: list[Buffer]) -> list[Buffer]:
    """Returns the buffers that start inside no other, in the order of their addresses."""
    # One library's view of another's array looks like a buffer inside a buffer.
    kept: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda b: (b.device, b.address, -b.size)):
        last = kept[-1] if kept and kept[-1].device == buffer.device else None
        if last is None or buffer.address >= last.address + last.size:
            kept.append(buffer)
    return kept
