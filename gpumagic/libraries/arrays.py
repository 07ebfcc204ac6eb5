"""Arrays and pools as addresses and sizes, whichever library they are from."""

from typing import Any, NamedTuple

BAND = 512  # the bytes of a guard band, which keeps a pool's alignment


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
    memory: range  # of the array that owns the elements
    banded: bool = False  # that memory has a guard band on either side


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
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.address + low, self.address + high + self.itemsize
