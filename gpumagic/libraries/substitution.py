"""Kernel substitution: a library launches an instrumented kernel in place of the user's."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from ..ptx import Pointer, Variable


class KernelArray(NamedTuple):
    """An array as a compiled kernel gets it."""

    pointer: Pointer
    name: str
    address: int = 0
    bounds: range = range(0)  # the addresses that the kernel may touch through it
    size: int = 0  # in elements
    step: int = 1  # the bytes from one index to the next
    is_null: bool = False  # None was passed
    is_on_the_host: bool = False  # in memory that the GPU cannot reach
    view: range | None = None  # its own addresses, if its bounds are those of a larger array
    is_address: bool = False  # only its address was passed, so its bounds are an allocation's
    guess: range | None = None  # the likelier allocation, if its bounds are those of two
    shape: tuple[int, ...] = ()  # if it is known, and counts the same elements as `step`
    strides: tuple[int, ...] = ()  # in bytes
    unit: str = ""  # the kernel's own type for an element, if that has another size than the dtype

    def counted_in(self, unit: str, size: int) -> KernelArray:
        """Returns it as an array of a C type that has `size` bytes."""
        if self.is_address:
            return self._replace(size=self.size * self.step // size, step=size)
        if size == self.step or self.is_null:
            return self
        return self._replace(size=self.size * self.step // size, step=size, shape=(), unit=unit)


class Handles(NamedTuple):
    """A CUmodule and a CUfunction, or else a CUlibrary and a CUkernel."""

    module: int
    function: int
    is_library: bool = False


class Program(NamedTuple):
    """A kernel's PTX, with line information if it can be had."""

    ptx: str
    entry: str
    source: str = ""  # the CUDA C that it was compiled from, under the name SOURCE_FILE
    strings: tuple[str, ...] = ()  # the user's own strings that are a part of that
    gap: str = ""  # what cannot be checked in it, and why


SOURCE_FILE = "gpumagic_source.cu"


class Spelling(NamedTuple):
    """How a kernel's language writes the fixes for a race. `{}` stands for an array's name."""

    barrier: str = "__syncthreads()"
    atomic_add: str = "atomicAdd(&{}[i], value)"
    block_number: str = "blockIdx.{axis}"
    intended: str = "access {} through a volatile pointer"  # a race, which that silences


@dataclass
class CompiledKernel:
    """A compiled kernel that a library is about to launch. Each library has a subclass."""

    name: str
    key: Hashable  # the same for each launch of the same code
    arrays: list[KernelArray]
    trusted: list[Pointer]  # the other addresses among its parameters
    grid: Sequence[int] | None  # None if the library chooses it
    block: Sequence[int]
    shared: int = 0
    cooperative: bool = False
    is_timed: bool = False  # the library is timing it, so a launch like the last needs no check
    spelling: ClassVar[Spelling] = Spelling()
    owns_shared_memory: ClassVar[bool] = False  # True if the compiler lays that out

    def program(self) -> Program:
        """Returns its code, or raises CannotInstrumentError."""
        raise NotImplementedError

    def original(self) -> Handles:
        raise NotImplementedError

    def load(self, ptx: str, entry: str) -> tuple[Handles, object] | None:
        """Loads a copy, and returns what the library launches. None asks for a bare CUfunction."""
        return None

    def variable_name(self, variable: Variable, names: Sequence[str]) -> str | None:
        """Returns the user's name for a variable, if its own does not hold it. `names` are all."""
        return None

    def local_arrays(self) -> list[str]:
        """Returns the names of the arrays that the kernel's source puts in local memory."""
        return []

    def help_with(self, line: str, is_guarded: bool) -> str | None:
        """Returns the library's own advice on an access past an array's end, in that line."""
        return None


class Substitution(NamedTuple):
    """What --check offers for one launch."""

    launch: Any  # the library's own subclass of Launch
    # Gets the function that describes the kernel. Returns what to launch in its place, or None.
    choose: Callable[[Callable[[], CompiledKernel]], Any]
    # Waits and verifies now, for a library that would go on to block or to free an array.
    finish: Callable[[], object]
    list_allocations: Callable[[], list[range]]  # those of every library, on the launch's GPU
    # Whether the first address is in host memory, and that GPU can reach none of them.
    is_out_of_reach: Callable[[Sequence[int]], bool]


class _Offered(threading.local):
    """The substitution for this thread's launch, where the library's own code lies in between."""

    substitution: Substitution | None = None


offered = _Offered()
