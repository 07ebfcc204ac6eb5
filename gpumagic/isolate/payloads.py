"""Variables on their way from one process to the other."""

import linecache
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..core.errors import UsageError
from ..libraries.arrays import Layout
from ..session import session
from . import functions, layouts, pickling, spans
from .arena import Arena
from .spans import Block, Span


class Payload(NamedTuple):
    """Pickled variables, and where their arrays' bytes lie."""

    names: list[str]
    data: bytes  # a pickle for each name, then one for the rest of `Contents`
    layouts: list[Layout]
    spans: list[Span]  # copied into the arena
    borrowed: list[Span]  # the spans that the receiver once sent, at the sender's addresses
    sources: dict[str, tuple[int | None, list[str]]]


class Contents(NamedTuple):
    """A payload, unpacked."""

    variables: dict[str, Any]
    arrays: list[Any]
    definitions: list[object]
    blocks: list[Block]
    gradients: list[tuple[Any, bool, Any]]
    states: list[tuple[Any, functions.State]]

    def update_in_place(self) -> None:
        """The gradients and closures of objects that this side may have had already."""
        for tensor, requires_grad, gradient in self.gradients:
            if tensor.is_leaf:  # its copy is one even if it is not
                tensor.requires_grad, tensor.grad = requires_grad, gradient
        for function, state in self.states:
            functions.set_state(function, state)


class Packing:
    """A payload in the making. One pickler takes all variables, so shared objects stay shared."""

    def __init__(self, namespace: dict[str, Any], known: Mapping[int, int] | None = None) -> None:
        self.packer = pickling.Packer(namespace, known)
        self.names: list[str] = []

    def add(self, name: str, value: object) -> None:
        self.packer.dump(value)
        self.names.append(name)

    def close(self, also: Sequence[Any] = (), changed: Sequence[Any] = ()) -> None:
        """The other side has the arrays in `also`, and the `changed` functions, already."""
        arrays = [*self.packer.arrays, *also]
        leaves = [array for array in arrays if getattr(array, "is_leaf", False)]
        gradients = [(leaf, leaf.requires_grad, leaf.grad) for leaf in leaves]
        states = [(function, functions.state_of(function)) for function in changed]
        self.packer.dump((list(self.packer.definitions), gradients, states))

    def new_spans(self, borrowed: Sequence[Span] = ()) -> list[Span]:
        described = enumerate(self.packer.layouts)
        return spans.gather({i: x for i, x in described if not any(b.holds(x) for b in borrowed)})

    def payload(self, written: list[Span], borrowed: list[Span]) -> Payload:
        packer = self.packer
        return Payload(
            self.names, packer.data(), packer.layouts, written, borrowed, packer.sources()
        )


def unpack(
    payload: Payload,
    box: Arena,
    namespace: dict[str, Any],
    known: Sequence[Any] = (),
    lent: Sequence[Block] = (),
) -> Contents:
    """Changes no variable. `lent` are this process's side of the payload's borrowed spans."""
    blocks = spans.read(payload.spans, payload.layouts, box)
    pairs = list(zip(payload.spans, blocks, strict=True))
    homes = {position: pair for pair in pairs for position in pair[0].members}
    borrowed = list(zip(payload.borrowed, lent, strict=True))
    arrays = []
    for position, layout in enumerate(payload.layouts):
        home = homes.get(position) or next((p for p in borrowed if p[0].holds(layout)), None)
        arrays.append(spans.view(layout, *home) if home else layouts.view(layout, ()))
    for file, (cell, lines) in payload.sources.items():
        if cell is not None and session.isolated:
            session.cell_files[file] = cell
        linecache.cache.setdefault(file, (sum(map(len, lines)), None, lines, file))
    unpacker = pickling.Unpacker(payload.data, namespace, arrays, known)
    variables = {}
    for name in payload.names:
        try:
            variables[name] = unpacker.load()
        except Exception as error:
            raise cannot_travel(name, pickling.reason(error)) from None
    definitions, gradients, states = unpacker.load()
    return Contents(variables, arrays, definitions, blocks, gradients, states)


def cannot_travel(name: str, why: str) -> UsageError:
    return UsageError(
        f"The variable {name} cannot travel between the notebook and the isolated worker: {why}. "
        "No variable has changed. Make it inside the cell, or leave --isolate out."
    )
