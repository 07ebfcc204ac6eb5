"""Variables on their way from one process to the other."""

import linecache
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.errors import UsageError
from ..libraries import recognise
from ..libraries.arrays import Layout
from ..libraries.torch import schedulers
from ..session import session
from . import exceptions, functions, layouts, own_files, pickling, spans, views
from .arena import Arena
from .changes import Change, fields_of
from .spans import Block, Span

ERROR = "<error>"  # the name of the error that a cell has ended with
_CHANGES = "<changes>"


class Payload(NamedTuple):
    """Pickled variables, and where their arrays' bytes lie."""

    names: list[str]
    data: bytes  # a pickle for each name, some of which are lists of changes
    layouts: list[Layout]
    spans: list[Span]  # copied into the arena
    borrowed: list[Span]  # the spans that the receiver once sent, at the sender's addresses
    sources: dict[str, tuple[int | None, list[str]]]
    held: Sequence[int] = ()  # the keys of the objects that were not made just for the pickle


class Contents(NamedTuple):
    """A payload, unpacked."""

    variables: dict[str, Any]
    objects: dict[int, Any]  # by key
    blocks: list[Block]
    changes: list[Change]  # still to be made


class Packing:
    """A payload in the making. One pickler takes all variables, so shared objects stay shared."""

    def __init__(self, namespace: dict[str, Any], known: Mapping[int, int] | None = None) -> None:
        self._namespace, self._is_input = namespace, known is None
        self._known = known or {}
        self.packer = pickling.Packer(namespace, known)
        self.names: list[str] = []
        self._losses: dict[str, list[str]] = {}  # the variables, by what their arrays lose
        self.caches: list[str] = []  # the functions whose lru_cache stays behind
        self._owners: list[str] = []  # the variable that brought each array
        self._dicts: dict[str, int] = {}  # the ids of the variables that are new dicts over there
        self._done = 0, 0, 0
        self._modules: set[types.ModuleType] = set()

    def add(self, name: str, value: object) -> None:
        count, lost = len(self.packer.arrays), len(self.packer.lost)
        self.packer.dump(value)
        self.names.append(name)
        losses = (
            recognise.of(array).transfer.lost_in_a_copy(array)
            for array in self.packer.arrays[count:]
        )
        self._owners += [name] * (len(self.packer.arrays) - len(self._owners))
        for loss in (
            {*filter(None, losses), *self.packer.lost[lost:]} if name.isidentifier() else ()
        ):
            self._losses.setdefault(loss, []).append(name)
        self._note_caches([value])
        if type(value) is dict and name.isidentifier() and id(value) not in self._known:
            self._dicts[name] = id(value)

    def add_rest(self, made: Sequence[Change] = ()) -> None:
        """Adds what pickles leave out. That may bring functions, which may need more variables."""
        rest = [*made, *self._left_out()]
        while rest:
            self.packer.dump(rest)
            self.names.append(_CHANGES)
            rest = list(self._left_out())

    def _left_out(self) -> Iterator[Change]:
        packer, (arrays, objects, modules) = self.packer, self._done
        self._done = len(packer.arrays), len(packer.with_own_state), len(packer.modules)
        for array in packer.arrays[arrays:]:
            fields = {k: v for k, v in fields_of(array).items() if k != "__class__"}
            if written := {k: v for k, v in fields.items() if v is not None and v is not False}:
                yield Change(array, "fields", self._travelling(written))
        for value in packer.with_own_state[objects:]:
            # Such as an optimizer's hooks. Anything else may be a handle that is made afresh.
            fields = {k: v for k, v in fields_of(value).items() if _is_state(v)}
            if fields and isinstance(state := value.__getstate__(), dict):
                dropped = {k: v for k, v in fields.items() if state.get(k) is not v}
                if written := self._travelling(dropped):
                    yield Change(value, "fields", written)
        # The cell's own error has been shown with its causes, which are not to be reported here.
        while packer.errors and ERROR not in self.names:
            error = packer.errors.pop()
            if fields := exceptions.left_out(error):
                yield Change(error, "fields", self._travelling(fields))
        if self._is_input:
            yield from self.state_of(
                own_files.reached_from(packer.modules[modules:], self._modules)
            )

    def state_of(self, modules: Iterable[types.ModuleType]) -> Iterator[Change]:
        for module in modules:
            self._note_caches(own_files.defined_in(module))
            for owner, fields in own_files.state_of(module):
                yield Change(owner, "fields", self._travelling(fields))

    def _note_caches(self, values: list[Any]) -> None:
        cached = [each for each in values if type(each) is functions.CACHED]
        self.caches += [each.__name__ for each in cached if each.cache_info().currsize]

    def _travelling(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in fields.items() if not pickling.why_not(v, self._namespace)}

    def notices(self, verb: str, known: Collection[object] = ()) -> list[str]:
        """Says what the variables lose. They may be views of the `known`, which are not sent."""
        losses, packer = dict(self._losses), self.packer
        buffers = [*packer.buffers, *filter(None, map(views.memory_of, known))]
        arrays = zip(self._owners, packer.layouts, strict=False) if buffers else ()
        linked = [name for name, layout in arrays if views.is_inside(layout, buffers)]
        if self._dicts:
            shared = views.attribute_dicts([*packer.objects().values(), *known])
            linked += [name for name, key in self._dicts.items() if key in shared]
        if linked := list(filter(str.isidentifier, linked)):
            losses[views.LINK] = list(dict.fromkeys([*losses.get(views.LINK, ()), *linked]))
        return [f"{', '.join(names)} {verb} without {what}." for what, names in losses.items()]

    def new_spans(self, borrowed: Sequence[Span] = ()) -> list[Span]:
        described, find = enumerate(self.packer.layouts), spans.finder(borrowed)
        return spans.gather({i: x for i, x in described if find(x) is None})

    def payload(self, written: list[Span], borrowed: list[Span]) -> Payload:
        packer = self.packer
        return Payload(
            self.names, packer.data(), packer.layouts, written, borrowed, packer.sources()
        )


def _is_state(field: object) -> bool:
    return isinstance(field, dict | list | set | bool) or schedulers.is_step(field)


def objects_held(variables: Mapping[str, Any], namespace: dict[str, Any]) -> dict[int, object]:
    """Returns, by id, all that one more pickling meets.

    What an earlier one met too, the variables hold.
    """
    packing = Packing(namespace)
    for name, value in variables.items():
        packing.add(name, value)
    packing.add_rest()
    return {id(each): each for each in packing.packer.objects().values()}


def unpack(
    payload: Payload,
    box: Arena,
    namespace: dict[str, Any],
    known: Mapping[int, Any] | None = None,
    lent: Sequence[Block] = (),
) -> Contents:
    """Rebuilds a payload's contents. With `known`, it changes no variable.

    `lent` are this side of the borrowed spans.
    """
    blocks = spans.read(payload.spans, payload.layouts, box)
    pairs = list(zip(payload.spans, blocks, strict=True))
    homes = {position: pair for pair in pairs for position in pair[0].members}
    borrowed = list(zip(payload.borrowed, lent, strict=True))
    arrays, find = [], spans.finder(payload.borrowed)
    for position, layout in enumerate(payload.layouts):
        home = homes.get(position) if (at := find(layout)) is None else borrowed[at]
        arrays.append(spans.view(layout, *home) if home else layouts.view(layout, ()))
    for file, (cell, lines) in payload.sources.items():
        if cell is not None and session.isolated:
            session.cell_files[file] = cell
        linecache.cache.setdefault(file, (sum(map(len, lines)), None, lines, file))
    unpacker = pickling.Unpacker(payload.data, namespace, arrays, known or {})
    variables, made = {}, []
    for name in payload.names:
        try:
            variables[name] = unpacker.load()
        except Exception as error:
            raise cannot_travel(name, pickling.reason(error)) from None
        made += variables.pop(_CHANGES, ())
        if known is None and name.isidentifier():
            namespace[name] = variables[name]
    return Contents(variables, unpacker.objects(), blocks, made)


def cannot_travel(name: str, why: str) -> UsageError:
    what = f"The variable {name}" if name.isidentifier() else "An object inside the variables"
    return UsageError(
        f"{what} cannot travel between the notebook and the isolated worker: {why}. "
        "Make it inside the cell, or leave --isolate out."
    )
