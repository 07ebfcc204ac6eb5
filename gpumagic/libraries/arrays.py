"""Arrays and pools as addresses and sizes, whichever library they are from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .substitution import KernelArray

if TYPE_CHECKING:
    from ..ptx import Pointer

REDZONE = 512  # the bytes of a redzone, which keeps a pool's alignment


def span(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> range:
    """Returns the addresses between which an array's elements lie. A stride may be negative."""
    if 0 in shape:
        return range(address, address)
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return range(address + low, address + high + itemsize)


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether the elements fill the memory from the first on, in any order of the axes."""
    expected = itemsize
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


class Buffer(NamedTuple):
    """A whole allocation, which several views may share."""

    device: int
    address: int
    size: int


class PoolUse(NamedTuple):
    """What a library's pool holds on one GPU."""

    live: int  # bytes that arrays use
    cached: int  # bytes kept for later arrays
    stuck: int = 0  # of those, the bytes that share a block with a live array, if the pool tells
    peak: int | None = None  # of the live bytes, since its counter was last reset


class Extent(NamedTuple):
    """The addresses that a kernel reaches through an array."""

    gpu: int | None
    address: int  # of the first element
    size: int  # in elements
    itemsize: int
    dtype: str
    elements: range  # from the lowest byte of its own to the highest
    base: range  # the same, of the array or the storage that it is a view of
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    between_redzones: range | None = None  # its memory, if that has a redzone on either side

    def as_argument(self, pointer: Pointer, name: str, with_base: bool) -> KernelArray:
        """Returns it as a kernel's array. One that gets a bare pointer may reach into the base."""
        bounds = self.base if with_base else self.elements
        is_walked_by_stride = not with_base and len(self.strides) == 1
        return KernelArray(
            pointer,
            name,
            self.address,
            bounds,
            self.size,
            step=(is_walked_by_stride and self.strides[0]) or self.itemsize,
            view=self.elements if bounds and bounds != self.elements else None,
            shape=self.shape,
            strides=self.strides,
        )

    def strides_missing_from(self, numbers: Iterable[int]) -> list[int]:
        """Returns the strides, in elements, that a kernel needs and is not given.

        It needs those that do not follow from the shape.
        """
        given, implied = set(numbers), self.itemsize
        missing: list[int] = []
        for length, stride in reversed(list(zip(self.shape, self.strides, strict=True))):
            if length == 1 or not self.size:
                continue
            if stride != implied and stride // self.itemsize not in given:
                missing.insert(0, stride // self.itemsize)
            implied = stride * length
        return missing


class Layout(NamedTuple):
    """Where an array's elements lie."""

    library: str
    gpu: int | None
    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: Any
    itemsize: int
    writable: bool = True
    subclass: bool = False  # a memmap, or a Parameter

    def extent(self) -> tuple[int, int]:
        """The addresses between which all its elements lie."""
        found = span(self.address, self.shape, self.strides, self.itemsize)
        return found.start, found.stop
