"""An instrumented kernel, and how its table is filled and its record read.

The table holds each array's bounds. The record holds the lowest bad thread's first fault. Each of
its words begins with the complement of the thread's number, so that `red.max` needs no lock.
"""

import enum
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .syntax import Location, Variable
from .tracing import Local, Pointer, Root

TABLE, RECORD = "gpumagic_table", "gpumagic_record"
WORDS, PAYLOAD_BITS = 4, 24
COUNT_OFFSET = 8 * WORDS
FIRST_OFFSET = COUNT_OFFSET + 8  # the complement of the earliest place of any first fault
STOP_OFFSET = FIRST_OFFSET + 8  # of the word with the `Stop` flags
RECORD_SIZE = STOP_OFFSET + 8
PLACE_BITS = 16  # the bits above them hold the calls that led there
NULL_BELOW = 1 << 20


class Stop(enum.IntFlag):
    """Why the kernel's loops are to end. The host writes only the lowest byte."""

    INTERRUPTED = 1
    FAILED = 1 << 8  # an assert has failed, or a thread has trapped
    FAULTED = 1 << 9  # a thread has recorded a fault of any kind
    CUT_SHORT = 1 << 10  # a thread with no fault of its own has left early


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
    guarded: bool = False
    around: tuple[Location, ...] = ()  # for an inner loop, the outermost one
    nearest: Root | None = None  # of several roots, if the kernel itself has had to choose
    related: Callable[[], Iterable[tuple[Location, ...]]] = tuple  # see hoisting.py


class Entry(NamedTuple):
    """A row of the table: the addresses at which an access of `size` bytes may start."""

    pointer: Pointer
    size: int
    rounding: int


class Fault(NamedTuple):
    """The first fault of the lowest bad thread."""

    place: Place
    lines: tuple[Location, ...]  # with the calls that led there
    thread: int  # counted through the whole grid
    threads: int  # the count of those that had any fault
    value: int  # an address; for a variable, the offset in it; for an assert, which text
    earliest: Place  # in the code's order, of all the threads' first faults
    is_cut_short: bool = False  # some threads were stopped, and might have gone wrong too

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
    constants: list[Variable] = field(default_factory=list)  # to be copied from the original
    unchecked: list[tuple[Location, ...]] = field(default_factory=list)  # accesses
    can_be_stopped: bool = True  # a thread can get out of each of its loops

    def table(self, bounds: Mapping[Pointer, range]) -> bytes:
        """Returns the table for a launch whose arrays have those addresses."""
        rows = []
        for pointer, size, rounding in self.entries:
            span = bounds[pointer]
            start, stop = span.start - span.start % rounding, span.stop + -span.stop % rounding
            rows += [start, max(0, stop - start - size + 1) if span else 0]
        return struct.pack(f"<{len(rows)}Q", *rows)

    def fault(self, record: bytes) -> Fault | None:
        """Returns what a record says, or None if every thread was well."""
        *words, count, first, stop = struct.unpack(f"<{WORDS + 3}Q", record)
        if not count:
            return None
        mask = (1 << PAYLOAD_BITS) - 1
        payload = sum((word & mask) << PAYLOAD_BITS * n for n, word in enumerate(words))
        path, index = divmod(payload >> 64, 1 << PLACE_BITS)
        place = self.places[index - 1]
        (value,) = struct.unpack_from(
            "<i" if place.is_narrow else "<q", payload.to_bytes(12, "little")
        )
        lines = place.lines
        for _ in range(PLACE_BITS // max(self.call_bits, 1)):
            path, call = divmod(path, 1 << self.call_bits)
            lines += self.calls[call - 1] if call else ()
        earliest = self.places[~first % (1 << PLACE_BITS) - 1]
        thread = (words[0] ^ 2**64 - 1) >> PAYLOAD_BITS
        return Fault(place, lines, thread, count, value, earliest, bool(stop & Stop.CUT_SHORT))
