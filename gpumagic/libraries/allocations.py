"""The bounds of an array that a kernel gets as a bare address, from the libraries' allocators."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from .substitution import KernelArray, Substitution

if TYPE_CHECKING:
    from ..ptx import Pointer

_LOWEST_ADDRESS = 1 << 32  # smaller numbers are not looked up
_ALIGNMENT, _ANY_SIZE = 256, 1 << 40  # of an allocation
_BEFORE_THE_START = 64  # bytes by which a pointer such as `x - 1` may lie before its array


class Allocations:
    """The live allocations on one GPU, with the sizes that were requested. Use one for a launch."""

    def __init__(self, substitution: Substitution) -> None:
        self._substitution = substitution

    @functools.cached_property
    def _all(self) -> list[range]:
        return self._substitution.list_allocations()

    def array_at(self, address: int, pointer: Pointer, name: str) -> KernelArray | None:
        """Returns the array that an address belongs to, or None if no allocator knows it.

        An end pointer, or `x - 1`, may lie in the allocation next to its own. Then both count.
        """
        if address < _LOWEST_ADDRESS:
            return None
        near = [r for r in self._all if r.start - _BEFORE_THE_START <= address <= r.stop]
        if not near:
            return None
        # One library's allocation may be a part of another's, as when they share a pool.
        own = min(near, key=lambda each: (address not in each, address != each.stop, len(each)))
        near = [own, *(each for each in near if each.stop <= own.start or each.start >= own.stop)]
        bounds = range(min(each.start for each in near), max(each.stop for each in near))
        if address == bounds.stop and not address % _ALIGNMENT:
            bounds = range(bounds.start, address + _ANY_SIZE)  # another allocator's may start there
        return array_in(own, address, pointer, name)._replace(
            bounds=bounds, guess=own if bounds != own else None
        )

    def host_array_at(self, address: int, pointer: Pointer, name: str) -> KernelArray | None:
        """Returns an array with no valid index, if the address is in unreachable host memory."""
        # An end pointer, or `x - 1`, may lie in host memory that is next to its GPU array.
        nearby = address, address - 1, address + _BEFORE_THE_START
        if not self._substitution.is_out_of_reach(nearby):
            return None
        return KernelArray(pointer, name, address, range(address, address), is_on_the_host=True)


def array_in(allocation: range, address: int, pointer: Pointer, name: str) -> KernelArray:
    """Returns the bytes from an address to the end of its allocation, as a kernel's array."""
    size = max(0, allocation.stop - address)
    return KernelArray(pointer, name, address, allocation, size, is_address=True)
