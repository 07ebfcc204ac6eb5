"""What the host tells the rewriter about a kernel."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from .syntax import Variable
from .tracing import Pointer


@dataclass(frozen=True)
class Options:
    """What the host knows about a kernel, and what it wants checked."""

    pointers: Collection[Pointer]  # the arrays, whose bounds it will put in the table
    trusted: Collection[Pointer] = ()  # addresses whose accesses need no test
    views: Collection[Pointer] = ()  # arrays whose writes are tested against inner bounds too
    guesses: Collection[Pointer] = ()  # those whose every access is; see strays.py
    trust_shared: bool = False  # the compiler has laid out shared memory, and placed the barriers
    races: bool = False  # also look for races, divergent barriers and unwritten shared memory
    overlapping: Collection[Pointer] = ()  # the arrays that share memory with another
    # Gives a variable's address in the original's module, or None if the copy is to have its own.
    address_of: Callable[[Variable], int | None] = lambda variable: None
    registers: int | None = None  # the most that a thread may use
    table_space: str = "const"  # "global" for a module whose constant memory is full
