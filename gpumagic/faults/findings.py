"""What the checks find, as typed data. `caught.py` and `kernel_faults.py` put it into words."""

from dataclasses import dataclass
from typing import NamedTuple

from ..core.report import Line
from ..libraries.arrays import Extent
from ..libraries.hook_points import BadValue, Problem
from ..libraries.substitution import Spelling
from ..ptx import Fault
from ..ptx.shadow import Divergence, Race, Site, Unwritten

Coordinates = tuple[int, int, int]


class RefusedLaunch(NamedTuple):
    """A launch that would fail, or compute wrong numbers."""

    kernel: str
    problem: Problem


class RedzoneWrite(NamedTuple):
    """A kernel's writes into the redzone beside one of its arrays."""

    kernel: str
    position: int  # of the argument, from 0
    name: str  # empty if it is not known
    extent: Extent
    is_past_the_end: bool
    distances: set[int]  # of the written elements from the array, from 0


class NotChecked(NamedTuple):
    """Why --check could not look inside a kernel, or at some of its accesses."""

    reason: str


class Target(NamedTuple):
    """The array that an access has left. `offset` is in bytes, from its first element."""

    name: str
    offset: int
    bounds: range  # as offsets too
    size: int
    step: int
    is_view: bool = False
    is_inside_an_allocation: bool = False  # it is a bare address, and not its allocation's first
    is_null: bool = False
    is_on_the_host: bool = False  # in memory that the GPU cannot reach
    shape: tuple[int, ...] = ()  # if it is known, and its elements have no gaps between them
    strides: tuple[int, ...] = ()
    unit: str = ""  # the C type in which its elements are counted, if that is not its dtype
    address: int = 0  # of its first element, or 0 for a variable

    @property
    def is_strided(self) -> bool:
        """Whether its memory has gaps or repeats, so that an offset in it is no index."""
        if self.is_view or self.is_inside_an_allocation:
            return False
        return abs(self.size * self.step - len(self.bounds)) >= abs(self.step) or self.step < 0

    def element(self, *position: int) -> str:
        """Returns the words for one of its elements, such as `x[3, 0]`."""
        listed = ", ".join(map(str, position))
        if " " not in self.name:
            return f"{self.name}[{listed}]"
        if len(position) > 1:
            listed = f"({listed})"
        return f"element {listed} of {self.name}"

    def position(self, index: int) -> tuple[int, ...]:
        """Returns the indices of a flat one, which is too large only on the outermost axis."""
        position, rest = [0] * len(self.shape), index * self.step
        longer = [axis for axis, length in enumerate(self.shape) if length > 1] or [0]
        for axis in sorted(longer, key=lambda axis: -self.strides[axis]):
            position[axis], rest = divmod(rest, self.strides[axis] or self.step)
        return tuple(position)


@dataclass
class KernelFault:
    """What an instrumented kernel has recorded, with its names and lines looked up."""

    kernel: str
    record: Fault
    lines: list[Line]  # innermost first
    is_cuda: bool  # the language of those lines, which is otherwise Python
    thread: Coordinates | None  # None for an access that was made, whose thread is not recorded
    block: Coordinates
    block_shape: tuple[int, ...]
    grid_threads: int  # 0 if the library has chosen the grid
    dynamic_shared: int  # bytes
    target: Target | None = None
    outputs: tuple[str, ...] = ()  # the arguments that the kernel writes to
    librarys_fix: str | None = None
    outer_loop: Line | None = None


class Participant(NamedTuple):
    """One of the two threads in a race, or at two barriers."""

    site: Site
    lines: list[Line]  # innermost first
    thread: Coordinates
    block: Coordinates


@dataclass
class RaceFinding:
    """What --races has recorded, with its names and lines looked up."""

    kernel: str
    record: Race | Divergence | Unwritten
    first: Participant  # for unwritten memory, the load, whose thread is not known
    second: Participant
    target: Target | None
    barriers: list[Line]  # all the kernel's
    spelling: Spelling
    is_cuda: bool


Finding = BadValue | RefusedLaunch | RedzoneWrite | KernelFault | RaceFinding
