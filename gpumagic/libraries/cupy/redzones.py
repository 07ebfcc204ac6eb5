"""Redzones around CuPy's new arrays, for --check.

A write just past an array stays inside CuPy's pool, where it corrupts a neighbour with no fault.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ...core.notices import say_once
from ..arrays import REDZONE

live: weakref.WeakSet[Any] = weakref.WeakSet()  # the memory of each array that has redzones


@functools.cache
def _memory_class() -> type:
    class WithRedzones(sys.modules["cupy"].cuda.UnownedMemory):  # type: ignore[misc]
        """The middle of `block`."""

    return WithRedzones


def has_redzones(memory: object) -> bool:
    return type(memory).__name__ == "WithRedzones"


class _Allocator:
    """Another allocator, with redzones. It passes for a method of that one's pool."""

    def __init__(self, inner: Callable[[int], Any]) -> None:
        self.inner = inner
        self.__self__ = getattr(inner, "__self__", None)

    def __call__(self, size: int) -> Any:
        if not size:
            return self.inner(size)
        block = self.inner(size + 2 * REDZONE)
        memory = _memory_class()(block.ptr + REDZONE, size, block, block.device_id)
        memory.block = block
        live.add(memory)
        return sys.modules["cupy"].cuda.MemoryPointer(memory, 0)


def turn(cupy: Any, on: bool) -> bool:
    """Decides whether new arrays get redzones. Returns whether that is a change."""
    current = cupy.cuda.get_allocator()
    if isinstance(current, _Allocator) == on:
        return False
    try:
        cupy.cuda.set_allocator(_Allocator(current) if on else current.inner)
    except ValueError:
        say_once("no redzones", "arrays get no redzones inside cupy.cuda.using_allocator().")
    return True
