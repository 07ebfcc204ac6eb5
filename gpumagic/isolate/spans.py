"""Spans of memory, in which arrays cross an arena. Overlapping arrays stay views of one."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..libraries.arrays import Layout
from . import arena, layouts

_ALIGNMENT = 64


class Span(NamedTuple):
    """A stretch of one process's memory, with the positions of the arrays that lie in it."""

    gpu: int | None
    address: int
    size: int
    members: list[int]
    offset: int = 0  # in the arena

    def holds(self, layout: Layout) -> bool:
        low, high = layout.extent()
        return layout.gpu == self.gpu and self.address <= low < high <= self.address + self.size


class Block(NamedTuple):
    """A span in this process, with the arrays that keep its memory alive."""

    span: Span
    owners: Sequence[Any]


def gather(described: dict[int, Layout]) -> list[Span]:
    """Groups the arrays into spans, joining those that overlap. An empty array is in none."""
    extents = sorted(
        (-1 if layout.gpu is None else layout.gpu, *layout.extent(), position)
        for position, layout in described.items()
        if 0 not in layout.shape
    )
    spans: list[Span] = []
    for _, low, high, position in extents:
        gpu = described[position].gpu
        if spans and (last := spans[-1]).gpu == gpu and low < last.address + last.size:
            last.members.append(position)
            spans[-1] = last._replace(size=max(last.size, high - last.address))
        else:
            spans.append(Span(gpu, low, high - low, [position]))
    return spans


def finder(among: Sequence[Span]) -> Callable[[Layout], int | None]:
    """A search for the position of the span that holds an array."""
    starts = sorted((-1 if s.gpu is None else s.gpu, s.address, at) for at, s in enumerate(among))

    def find(layout: Layout) -> int | None:
        start = -1 if layout.gpu is None else layout.gpu, layout.extent()[0], len(among)
        after = bisect.bisect(starts, start)
        return starts[after - 1][2] if after and among[starts[after - 1][2]].holds(layout) else None

    return find


def write(spans: Sequence[Span], box: arena.Arena) -> list[Span]:
    """Copies the spans into the arena, and returns them with their offsets there."""
    placed, size = [], 0
    for span in spans:
        placed.append(span._replace(offset=size))
        size += span.size
    box.resize(size)
    with box.mapped() as start:
        for span in placed:
            arena.download(start + span.offset, span.gpu, span.address, span.size)
    return placed


def read(spans: Sequence[Span], described: Sequence[Layout], box: arena.Arena) -> list[Block]:
    """Copies the other process's spans into new memory."""
    blocks = []
    with box.mapped() as start:
        for span in spans:
            # Arrays of different widths stay aligned only if the span keeps its own alignment.
            pad = span.address % _ALIGNMENT if len(span.members) > 1 else 0
            libraries = {described[position].library for position in span.members}
            owner, address = layouts.allocate(libraries, span.gpu, pad + span.size)
            arena.upload(start + span.offset, span.gpu, address + pad, span.size)
            blocks.append(Block(span._replace(address=address + pad), [owner]))
    return blocks


def view(layout: Layout, there: Span, here: Block) -> Any:
    """The array that lies in `here` as the layout does in the other process's span."""
    address = layout.address - there.address + here.span.address
    return layouts.view(layout._replace(address=address), here.owners)
