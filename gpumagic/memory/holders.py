"""Who holds GPU memory, largest first. The result holds only names and numbers."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..libraries import recognise
from ..libraries.arrays import Buffer
from . import kept_by_ipython, pools
from .kept_by_ipython import Local
from .labels import Label, Role
from .walk import Search, users_variables

_MOST_ALIASES = 6
_FEW = 4  # arrays, as in one batch's tuple
_COLLECTIONS = (list, tuple, dict, collections.deque)
_WORTH_A_ROW = 2**21  # less may be an allocator's rounding


class Holder(NamedTuple):
    """A variable, or anything else that holds memory on one GPU."""

    label: Label
    size: int  # bytes
    device: int
    releasable: bool  # whether `%gpu free` releases it
    is_variable: bool = False


class Census(NamedTuple):
    """All the holders that a search found."""

    holders: list[Holder]
    unexplained: dict[int, int]  # by GPU: live bytes that the search did not reach
    complete: bool


class _Row(NamedTuple):
    """A Holder without its size and device."""

    label: Label
    releasable: bool = False
    is_variable: bool = False


_Found = dict[Buffer, tuple[Any, list[str]]]  # an array in each buffer, and who holds it


def census(namespace: Mapping[str, Any], raising: BaseException | None = None) -> Census:
    """Finds who holds GPU memory. `raising` is an error about to become the last traceback."""
    garbage = pools.collect_garbage()
    shell = kept_by_ipython.current_shell()
    search, rest = Search(namespace), Search(namespace)
    variables: list[tuple[str, Any]] = [
        *users_variables(namespace),
        *kept_by_ipython.own_underscores(shell),
    ]
    in_caught = [
        (name, value)
        for name, error in variables
        if issubclass(type(error), BaseException)
        for value in kept_by_ipython.locals_of(error)
    ]
    owned, graphs = _buffers(search, variables + in_caught)

    failed = _FailedFrames(raising, kept_by_ipython.last_exception())
    roots = [*kept_by_ipython.outputs(shell), *failed.values.items()]
    unseen, unseen_graphs = _buffers(rest, roots, in_turn=True)
    rows = {b: _Row(failed.graph_label(names[0]), True) for b, (_, names) in unseen_graphs.items()}
    arrays_by_root: dict[str, dict[Buffer, Any]] = collections.defaultdict(dict)
    for buffer, (array, names) in unseen.items():
        if buffer not in owned:
            arrays_by_root[names[0]][buffer] = array
    for root, arrays in arrays_by_root.items():
        rows |= dict.fromkeys(arrays, _Row(failed.label(root, arrays), True))

    for buffer, (_, names) in graphs.items():
        label = Label(Role.ACTIVATIONS) if failed.is_in_backward else Label(Role.GRAPH, names[0])
        rows[buffer] = _Row(label)
    labels = _labels(owned, dict(variables))
    labels |= _gathered(labels, dict(variables))
    rows |= {buffer: _Row(label, is_variable=True) for buffer, label in labels.items()}

    found = unseen_graphs | unseen | graphs | owned
    owners = {buffer: recognise.of(array).name for buffer, (array, _) in found.items()}
    holders, unexplained = _totals(rows, owners, garbage)
    return Census(holders, unexplained, search.complete and rest.complete)


class _FailedFrames:
    """The values in the frames of the error being raised, and of the one before it."""

    def __init__(self, raising: BaseException | None, older: BaseException | None) -> None:
        self._errors = raising, older
        # The new error's come first, since an older one's may use up the search.
        new = kept_by_ipython.locals_of(raising)
        values = new + kept_by_ipython.locals_of(older)
        self.values = {f"<local {at}>": value for at, value in enumerate(values)}
        self._older = set(list(self.values)[len(new) :])
        self._locals: dict[str, Local | None] = {}
        self.is_in_backward = "backward" in kept_by_ipython.functions_of(raising)

    def _local(self, root: str) -> Local | None:
        if root not in self._locals:
            self._locals[root] = kept_by_ipython.find_local(self._errors, self.values[root])
        return self._locals[root]

    def _is_activation(self, root: str, local: Local) -> bool:
        return local.is_inside_forward and root not in self._older

    def graph_label(self, root: str) -> Label:
        """Labels what the autograd graph behind a root has saved."""
        if root not in self.values:
            return Label(Role.IPYTHON, root)
        if (local := self._local(root)) is None:
            return Label(Role.TRACEBACK)
        if self._is_activation(root, local) or (self.is_in_backward and root not in self._older):
            return Label(Role.ACTIVATIONS)
        return Label(Role.GRAPH, local.name, "", local.function, root in self._older)

    def label(self, root: str, arrays: dict[Buffer, Any]) -> Label:
        """Labels the arrays that a root holds. Only a large local is named."""
        if root not in self.values:
            return Label(Role.IPYTHON, root)
        is_large = sum(buffer.size for buffer in arrays) >= _WORTH_A_ROW
        if not is_large or (local := self._local(root)) is None:
            return Label(Role.TRACEBACK)
        first = next(iter(arrays.values()))
        if any(map(_is_parameter, arrays.values())):
            role, contents = Role.PARAMETERS, ""
        elif self._is_activation(root, local):
            return Label(Role.ACTIVATIONS)
        elif len(arrays) == 1:
            role, contents = Role.LOCAL, f"{_noun(first)} of shape {tuple(first.shape)}"
        else:
            role = Role.COLLECTION if len(arrays) > _FEW else Role.LOCAL
            contents = _contents(self.values[root], first, len(arrays))
        return Label(role, local.name, contents, local.function, root in self._older)


def _is_parameter(array: object) -> bool:
    return type(array).__name__ == "Parameter"


def _noun(array: object) -> str:
    return "a tensor" if recognise.of(array).name == "PyTorch" else "an array"


def _contents(container: object, first: object, count: int) -> str:
    """Returns a text such as `a list of 12 tensors`."""
    kind = next((each for each in _COLLECTIONS if issubclass(type(container), each)), None)
    plural = f"{count:,} {_noun(first).split()[1]}s"
    return f"a {kind.__name__} of {plural}" if kind else f"an object with {plural}"


def _totals(
    rows: dict[Buffer, _Row], owners: dict[Buffer, str], garbage: dict[tuple[str, int], int]
) -> tuple[list[Holder], dict[int, int]]:
    """Adds up the buffers by holder, and accounts for the rest of each pool.

    `owners` names each buffer's library. It also returns each GPU's live bytes that nothing
    accounts for.
    """
    uses = list(pools.by_library())
    traced = {buffer.address for buffer in rows}
    for library, device, _ in uses:
        for buffer in pools.workspaces(library, device, traced):
            rows[buffer], owners[buffer] = _Row(Label(Role.WORKSPACE)), library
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
        # A block with a buffer that stays is credited to that one.
        pins = sorted((b for b in live if owners[b] == library), key=lambda b: rows[b].releasable)
        free: collections.Counter[_Row] = collections.Counter()
        for pin, spare in pools.pinned(pins, live) if use.cached else ():
            row = _Row(Label(Role.PINNED, pinned_by=rows[pin].label), rows[pin].releasable)
            free[row] += min(spare, use.cached - free.total())
        if untraced[device] > 0:  # what pins those blocks is not known, and may well stay
            free[_Row(Label(Role.PINNED))] = max(min(use.stuck, use.cached) - free.total(), 0)
        free[_Row(Label(Role.CACHE, library), True)] = use.cached - free.total()
        # The collector has just put the garbage among those free bytes.
        collected = garbage.get((library, device), 0)
        for row, size in reversed(free.items()):
            was_garbage = min(size, collected)
            collected -= was_garbage
            sizes[device, row] += size - was_garbage
            sizes[device, _Row(Label(Role.GARBAGE), row.releasable)] += was_garbage

    holders = []
    for (device, row), size in sizes.most_common():
        may_be_rounding = row.label.role in (Role.PINNED, Role.GARBAGE) and not row.releasable
        if size >= (_WORTH_A_ROW if may_be_rounding else 1):
            holders.append(Holder(row.label, size, device, row.releasable, row.is_variable))
    return holders, {device: size for device, size in untraced.items() if size >= _WORTH_A_ROW}


def _buffers(
    search: Search, roots: list[tuple[str, Any]], in_turn: bool = False
) -> tuple[_Found, _Found]:
    """Returns the buffers that the roots hold, and those that autograd graphs have saved.

    `in_turn` credits a buffer to the first root that holds it, and not to the nearest. A saved
    buffer comes with its graph's result.
    """
    aliases = collections.defaultdict(list)  # a search credits an object to its first name only
    for name, value in roots:
        aliases[id(value)].append(name)
    names_of = {name: dict.fromkeys([name, *aliases[id(v)]]) for name, v in reversed(roots)}
    held: _Found = {}
    saved: _Found = {}
    seen: set[object] = set()
    for group in [[root] for root in roots] if in_turn else [roots]:
        for name, array in search.find(group, recognise.is_gpu_array):
            library = recognise.of(array)
            if buffer := library.memory.buffer(array):
                names = held.setdefault(buffer, (array, []))[1]
                names += [each for each in names_of[name] if each not in names]
            for each in library.memory.saved(array, seen):
                if buffer := library.memory.buffer(each):
                    saved.setdefault(buffer, (array, [name]))
    return held, saved


def _labels(owned: _Found, variables: dict[str, Any]) -> dict[Buffer, Label]:
    """Labels each buffer with its holders' names, and its part of a model or an optimizer."""
    kinds = {name: recognise.kind_of_holder(value) for name, value in variables.items()}
    # The search credits a gradient to one name, so it takes all those of its parameter.
    gradients = {
        id(each): names
        for array, names in owned.values()
        for each in recognise.of(array).memory.attached(array)
    }
    labels = {}
    for buffer, (array, names) in owned.items():
        names = list(dict.fromkeys([*names, *gradients.get(id(array), ())]))
        others = [name for name in names if kinds[name] != "optimizer"]
        if _is_parameter(array):
            role, names = Role.PARAMETERS, others or names
        elif id(array) in gradients:
            role, names = Role.GRADIENTS, others or names
        else:
            role = Role.VARIABLE if others else Role.OPTIMIZER_STATE
        if role is not Role.VARIABLE:
            # Whatever holds a model holds its parts, so the model's own name is enough.
            own = min(names, key=lambda name: (kinds[name] != "model", len(name)))
            names = [name for name in names if variables[name] is variables[own]]
        if recognise.is_gpu_array(variables[names[0]]):
            role = Role.VARIABLE
        if names[_MOST_ALIASES:]:
            names = [*names[:_MOST_ALIASES], "..."]
        labels[buffer] = Label(role, ", ".join(names))
    return labels


def _gathered(labels: dict[Buffer, Label], variables: dict[str, Any]) -> dict[Buffer, Label]:
    """Labels the large collections in variables or their attributes, such as `model.outputs`."""
    found: dict[Buffer, Label] = {}
    for label, count in collections.Counter(labels.values()).items():
        if label.role is not Role.VARIABLE or label.name not in variables or count <= _FEW:
            continue
        for path, value in _collections_in(label.name, variables[label.name]):
            arrays = [each for _, each in Search({}).find([(path, value)], recognise.is_gpu_array)]
            buffers = {recognise.of(array).memory.buffer(array) for array in arrays}
            own = [each for each in buffers if each and labels.get(each) == label]
            if len(own) > _FEW and sum(each.size for each in own) >= _WORTH_A_ROW:
                contents = _contents(value, arrays[0], len(own))
                found |= dict.fromkeys(own, Label(Role.COLLECTION, path, contents))
    return found


def _collections_in(name: str, value: object) -> list[tuple[str, object]]:
    if issubclass(type(value), _COLLECTIONS):
        return [(name, value)]
    return [
        (f"{name}.{key}", each)
        for key, each in recognise.attributes(value).items()
        if type(key) is str and key.isidentifier() and key[0] != "_"
        if issubclass(type(each), _COLLECTIONS)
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
