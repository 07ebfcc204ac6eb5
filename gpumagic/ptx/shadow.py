"""What --races keeps: each thread's word, shadow memory and a part of the record.

A thread's word says who it is, and how many barriers and warp syncs it has passed. Each watched
element has a cell of shadow memory with the words of its highest and lowest writer and reader.
Every word is a true record of one access, so no order of threads can invent a race.
"""

import enum
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from .hoisting import RelatedLines
from .syntax import Location, Variable
from .tracing import Pointer


class Field(NamedTuple):
    """Some bits of a word."""

    start: int
    length: int

    @property
    def most(self) -> int:
        return (1 << self.length) - 1

    @property
    def mask(self) -> int:
        return self.most << self.start

    def of(self, word: int) -> int:
        return word >> self.start & self.most

    def __str__(self) -> str:
        return f"{self.start}, {self.length}"  # as bfe and bfi take it


# The counters stop at their largest value, which stands for "not known".
SITE, HASH, LANE, SYNCS = Field(0, 10), Field(10, 7), Field(17, 5), Field(22, 7)
WARP, EPOCH, BLOCK = Field(29, 5), Field(34, 14), Field(48, 16)
IDENTITY = BLOCK.mask | WARP.mask | LANE.mask
SILENT = 1 << HASH.start  # in a thread's own word, which has no hash: it records nothing for now

# A cell has four words. One for shared memory has a fifth, which says whether it was written.
GLOBAL_CELL, SHARED_CELL = 32, 40
# A watched block's slot: four words for its barriers, two for each warp's, and then its cells.
WARPS_OFFSET, CELLS_OFFSET = 32, 32 + 32 * 16
RESERVED_SHARED = 1024  # the bytes before the first shared variable, from sm_80 on
WINDOW_ALIGNMENT = 16  # so that no access lies across the edge of a watched range

# The offsets in its part of the record. The addresses of the shared variables come last.
RACE, BARRIERS, UNWRITTEN, LAST_BARRIER, VARIABLES = 0, 24, 40, 56, 64


class Kind(enum.IntEnum):
    """What a thread does at a site."""

    LOAD = 0
    STORE = 1
    SUM = 2  # an atomic add, whose partial results a plain load would see
    ATOMIC = 3  # any other
    BARRIER = 4  # which all of a warp's lanes must reach at the same line
    UNALIGNED_BARRIER = 5
    WARP_SYNC = 6
    EXIT = 7


class Duty(enum.IntFlag):
    """What the judge does at a site. Its entry in the kernel's table has these above its kind."""

    RECORD = 1 << 3
    NEVER_EQUAL = 1 << 4  # its value depends on what was there, so an equal one is no excuse
    MARK_WRITTEN = 1 << 5
    FIND_UNWRITTEN = 1 << 6


class Site(NamedTuple):
    """An access or a barrier. Copies of one in an unrolled loop are the same site."""

    kind: Kind
    lines: tuple[Location, ...] = ()
    duties: Duty = Duty(0)
    touched: int = 0  # a bit for each byte, from its address on
    item: int = 0
    is_update: bool = False  # the load or the store of a plain `x[i] += v`
    indices: frozenset[str] = frozenset()  # such as "tid.x" or "data", on which its address depends


class Actor(NamedTuple):
    """A thread at a site."""

    site: Site
    block: int
    thread: int


class Element(NamedTuple):
    """A place in memory: an address, or an offset in a shared variable."""

    offset: int
    variable: Variable | None = None


class Race(NamedTuple):
    """Two accesses with no order between them. The first was recorded first."""

    first: Actor
    second: Actor
    element: Element


class Divergence(NamedTuple):
    """Two threads of a block that have waited at different barriers."""

    first: Actor
    second: Actor


class Unwritten(NamedTuple):
    """A value from shared memory that nothing had written, and the store of it to an output."""

    read: Site
    element: Element
    store: Actor


class Window(NamedTuple):
    """A watched range of global memory, and the address of its cells."""

    start: int
    size: int
    cells: int


@dataclass
class Shadowing:
    """What a kernel that looks for races needs of the host, and the meaning of what it records."""

    offset: int = 0  # of its part of the record
    sites: list[Site] = field(default_factory=list)  # a word has one's position, from 1
    related: dict[Site, RelatedLines] = field(default_factory=dict)  # see hoisting.py
    warp_barriers: list[tuple[Location, ...]] = field(default_factory=list)
    written: list[Pointer] = field(default_factory=list)  # the arrays that want a window
    written_variables: list[range] = field(default_factory=list)  # the same, of the module's
    shared: list[Variable] = field(default_factory=list)
    global_item: int = 4  # the bytes that a cell stands for
    shared_item: int = 4
    compares_blocks: bool = True
    needs_order_in_blocks: bool = True  # False if the compiler itself orders a block's threads
    checks_barriers: bool = False
    tracks_unwritten: bool = False
    gaps: list[str] = field(default_factory=list)  # what it cannot find in this kernel, and why

    @property
    def record_size(self) -> int:
        return VARIABLES + 8 * len(self.shared)

    @property
    def table_words(self) -> int:
        return 6 + 3 * (len(self.written) + len(self.written_variables))

    def number_of(self, site: Site) -> int | None:
        """Returns a site's number, or None if a word has no room for more."""
        if site not in self.sites:
            if len(self.sites) == SITE.most:
                self.add_gap("it has too many accesses to look for races in all")
                return None
            self.sites.append(site)
        return self.sites.index(site) + 1

    def add_gap(self, gap: str) -> None:
        self.gaps += [] if gap in self.gaps else [gap]

    def shared_bytes(self, dynamic: int) -> int:
        """Returns how far a block's shared addresses may reach."""
        if not self.shared:
            return 0
        static = sum(each.size + each.alignment for each in self.shared)
        size = RESERVED_SHARED + static + dynamic
        return size + -size % WINDOW_ALIGNMENT

    def slot_size(self, dynamic: int) -> int:
        return CELLS_OFFSET + self.shared_bytes(dynamic) // self.shared_item * SHARED_CELL

    def table(
        self, slots: int, dynamic: int, first: int, last: int, windows: list[Window]
    ) -> bytes:
        """Returns its part of the table. The blocks below `first`, and from `last`, have slots."""
        words = [slots, self.slot_size(dynamic), first, last, self.shared_bytes(dynamic)]
        words += [len(windows), *(word for window in windows for word in window)]
        return struct.pack(f"<{len(words)}Q", *words)

    def finding(self, record: bytes) -> Divergence | Race | Unwritten | None:
        """Returns the first of these that the record has, since each can cause the next."""
        own = record[self.offset : self.offset + self.record_size]
        race, rival, address, waiting, other, store, taint, _, *starts = struct.unpack(
            f"<{len(own) // 8}Q", own
        )
        if waiting and other:
            return Divergence(self._actor(other), self._actor(waiting))
        if race:
            return Race(self._actor(rival), self._actor(race), self._element(address, starts))
        if store and 0 < SITE.of(taint) <= len(self.sites):
            read, element = (
                self.sites[SITE.of(taint) - 1],
                self._element(taint >> SITE.length, starts),
            )
            return Unwritten(read, element, self._actor(store))
        return None

    def last_barrier(self, record: bytes) -> Site | None:
        """Returns the barrier that a thread has reached last."""
        (number,) = struct.unpack_from("<I", record, self.offset + LAST_BARRIER)
        return self.sites[number - 1] if number else None

    def _actor(self, word: int) -> Actor:
        return Actor(
            self.sites[SITE.of(word) - 1], BLOCK.of(word), 32 * WARP.of(word) + LANE.of(word)
        )

    def _element(self, address: int, starts: list[int]) -> Element:
        below = [each for each in zip(starts, self.shared, strict=True) if each[0] <= address]
        if address >> 24 or not below:
            return Element(address)
        start, variable = max(below, key=lambda each: each[0])
        return Element(address - start, variable)
