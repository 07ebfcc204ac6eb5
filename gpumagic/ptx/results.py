"""An instrumented kernel, and how its table is filled and its record read.

The table holds each array's bounds. The record holds, in this order:

- the count of the threads that had a fault, and the word with the `Stop` flags;
- two words for each array with inner bounds, which strays.py describes;
- the state of the lowest bad thread of the earliest bad line, one byte in each word. A word begins
  with the complement of the line's rank and the thread's number, so that `red.max` needs no lock.
"""

import enum
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .hoisting import RelatedLines
from .shadow import Shadowing
from .syntax import Location, Variable
from .tracing import Local, Pointer, Root

TABLE, RECORD, RANKS = "gpumagic_table", "gpumagic_record", "gpumagic_ranks"
STOP_OFFSET, STRAYS_OFFSET = 8, 16
THREAD_BITS = 40
STRAY_ADDRESS_BITS = 48
# A thread's state begins with its fault's value and place. Any indices and lengths follow.
AXES_OFFSET, AXIS_SIZE = 16, 16
PLACE_BITS = 16  # the bits above them hold the calls that led there
NULL_BELOW = 1 << 20


class Stop(enum.IntFlag):
    """Why the kernel's loops are to end. Each flag has a byte of its own, so a store sets it."""

    INTERRUPTED = 1
    FAILED = 1 << 8  # an assert has failed, or a thread has trapped
    FAULTED = 1 << 16  # a thread has recorded a fault of any kind
    CUT_SHORT = 1 << 24  # a thread with no fault of its own has left early


class Event(enum.Enum):
    """What a thread does at a place."""

    READ = "reads"
    WRITE = "writes"
    UPDATE = "updates"
    ASSERT = "assert"
    TRAP = "trap"
    LOOP = "loop"


class Place(NamedTuple):
    """An instruction that is checked."""

    event: Event
    lines: tuple[Location, ...]
    roots: tuple[Root, ...] = ()  # empty if its address was not traced; an assert's texts
    width: int = 0  # to which it must be aligned
    item: int = 0
    used: range = range(0)
    is_narrow: bool = False  # a fault's value has only 32 bits here
    is_idempotent: bool = False  # an atomic update that changes nothing when it is repeated
    guarded: bool = False
    around: tuple[Location, ...] = ()  # for an inner loop, the outermost one
    nearest: Root | None = None  # of several roots, if the kernel itself has had to choose
    axes: int = 0  # how many indices it tests against their lengths, in place of an address
    related: RelatedLines = tuple


class Entry(NamedTuple):
    """A row of the table: the addresses at which an access of `size` bytes may start."""

    pointer: Pointer
    size: int
    rounding: int
    is_inner: bool = False


class Axis(NamedTuple):
    """An index of an access, and the length that it must stay below."""

    position: int
    length: int


class Stray(NamedTuple):
    """An access that was made, outside an array's inner bounds but inside its outer ones."""

    pointer: Pointer
    place: Place
    offset: int  # in bytes, from the array's address
    has_been_inside: bool  # another access through that pointer was inside the inner bounds


class Fault(NamedTuple):
    """The first fault of the lowest bad thread, on the earliest line that has any."""

    place: Place
    lines: tuple[Location, ...]  # with the calls that led there
    thread: int  # counted through the whole grid
    threads: int  # the count of those that had any fault
    value: int  # an address; for a variable, the offset in it; for an assert, which text
    is_cut_short: bool = False  # some threads were stopped, and might have gone wrong too
    axes: tuple[Axis, ...] = ()

    @property
    def variable(self) -> Variable | None:
        """The shared, constant, global or local variable that was accessed."""
        root = self.place.nearest or next(iter(self.place.roots), None)
        if isinstance(root, Local):
            return root.variable
        return None if isinstance(root, Pointer) else root


@dataclass
class Instrumented:
    """A kernel's copy. Its signature is the original's."""

    text: str = ""
    places: list[Place] = field(default_factory=list)
    calls: list[tuple[Location, ...]] = field(default_factory=list)
    call_bits: int = 0
    entries: list[Entry] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # all that it uses
    in_place: dict[Variable, int] = field(default_factory=dict)  # the global ones' addresses
    shapes: dict[Variable, tuple[int, ...]] = field(default_factory=dict)  # as markers give them
    constants: list[Variable] = field(default_factory=list)  # to be copied from the original
    unchecked: list[tuple[Location, ...]] = field(default_factory=list)  # accesses
    can_be_stopped: bool = True  # a thread can get out of each of its loops
    with_inner_bounds: list[Pointer] = field(default_factory=list)
    state_size: int = AXES_OFFSET
    races: Shadowing | None = None  # whose parts of the record and of the table come last

    @property
    def state_offset(self) -> int:
        """Where the words of the thread's state begin in the record."""
        return STRAYS_OFFSET + 16 * len(self.with_inner_bounds)

    @property
    def record_size(self) -> int:
        return (
            self.state_offset + 8 * self.state_size + (self.races.record_size if self.races else 0)
        )

    @property
    def table_words(self) -> int:
        return max(2, 2 * len(self.entries) + (self.races.table_words if self.races else 0))

    def accessed(self, *events: Event) -> set[Root]:
        """Returns the arrays that the kernel may access in one of those ways."""
        return {root for each in self.places if each.event in events for root in each.roots}

    def accumulated(self) -> set[Root]:
        """Returns the arrays whose atomic updates add up when the kernel is repeated."""
        updates = (each for each in self.places if each.event is Event.UPDATE)
        return {root for each in updates if not each.is_idempotent for root in each.roots}

    def table(self, bounds: Mapping[Pointer, range], inner: Mapping[Pointer, range]) -> bytes:
        """Returns the table for a launch whose arrays have those addresses."""
        rows = []
        for pointer, size, rounding, is_inner in self.entries:
            span = inner[pointer] if is_inner else bounds[pointer]
            start, stop = span.start - span.start % rounding, span.stop + -span.stop % rounding
            rows += [start, max(0, stop - start - size + 1) if span else 0]
        return struct.pack(f"<{len(rows)}Q", *rows)

    def fault(self, record: bytes) -> Fault | None:
        """Returns what a record says, or None if every thread was well."""
        count, stop = struct.unpack_from("<2Q", record)
        if not count:
            return None
        state = record[self.state_offset :: 8][: self.state_size]
        path, index = divmod(struct.unpack_from("<8xI", state)[0], 1 << PLACE_BITS)
        place = self.places[index - 1]
        (value,) = struct.unpack_from("<i" if place.is_narrow else "<q", state)
        lines = place.lines
        for _ in range(PLACE_BITS // max(self.call_bits, 1)):
            path, call = divmod(path, 1 << self.call_bits)
            lines += self.calls[call - 1] if call else ()
        (word,) = struct.unpack_from("<Q", record, self.state_offset)
        thread = (~word >> 8) % (1 << THREAD_BITS)
        axes = [Axis(*each) for each in struct.iter_unpack("<2q", state[AXES_OFFSET:])]
        is_cut_short = bool(stop & Stop.CUT_SHORT)
        return Fault(place, lines, thread, count, value, is_cut_short, tuple(axes[: place.axes]))

    def strays(self, record: bytes, addresses: Mapping[Pointer, int]) -> list[Stray]:
        """Returns the first access outside the inner bounds of each array that has had one."""
        found, half = [], 1 << STRAY_ADDRESS_BITS - 1
        words = struct.iter_unpack("<2Q", record[STRAYS_OFFSET : self.state_offset])
        for pointer, (word, inside) in zip(self.with_inner_bounds, words, strict=True):
            if word:
                index, address = divmod(word ^ 2**64 - 1, 1 << STRAY_ADDRESS_BITS)
                offset = (address - addresses[pointer] + half) % (2 * half) - half
                found.append(Stray(pointer, self.places[index - 1], offset, bool(inside)))
        return found
