"""The libraries' memory pools. For the shell's thread only. Nothing here starts CUDA or a GPU."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..backends import contexts, driver, inventory
from ..core.errors import LaunchError


class PoolUse(NamedTuple):
    live: int  # bytes that arrays use
    cached: int  # bytes kept for later arrays


def _gpus_in_use() -> list[int]:
    """A dead one's pools are past reading and releasing."""
    if not driver.ready():
        return []
    from ..backends.cuda import backend

    return [d.ordinal for d in inventory.devices() if backend.in_use(d) and not backend.dead(d)]


def _cupy_pools() -> list[Any]:
    cupy = sys.modules.get("cupy")
    if cupy is None or not hasattr(cupy, "get_default_memory_pool"):
        return []
    default = cupy.get_default_memory_pool()
    chosen = getattr(cupy.cuda.get_allocator(), "__self__", None)  # the pool of a bound `malloc`
    is_another_pool = chosen is not default and hasattr(chosen, "used_bytes")
    return [default, chosen] if is_another_pool else [default]


def _torch() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return None
    try:
        cuda.memory_stats_as_nested_dict(0)
    except RuntimeError:  # a pluggable allocator, such as RMM's, keeps no statistics
        return None
    return cuda


def by_library() -> Iterator[tuple[str, int, PoolUse]]:
    """Each library's use of each GPU that has a context."""
    for index in _gpus_in_use():
        if pools := _cupy_pools():
            with contexts.bound(index):
                use = PoolUse(
                    sum(p.used_bytes() for p in pools), sum(p.free_bytes() for p in pools)
                )
            yield "CuPy", index, use
        if torch := _torch():
            live = torch.memory_allocated(index)
            yield "PyTorch", index, PoolUse(live, torch.memory_reserved(index) - live)


def sample() -> dict[int, PoolUse]:
    """By CUDA ordinal, over all libraries."""
    total: dict[int, PoolUse] = {}
    with contextlib.suppress(LaunchError):
        for _, index, use in by_library():
            before = total.get(index, PoolUse(0, 0))
            total[index] = PoolUse(before.live + use.live, before.cached + use.cached)
    return total


def release() -> None:
    """Gives the caches back to the driver."""
    plans = sys.modules.get("cupy.fft._cache")
    for index in _gpus_in_use():
        with contexts.bound(index):
            if plans is not None:
                plans.get_plan_cache().clear()  # FFT plans keep work areas in the pool
            for pool in _cupy_pools():
                pool.free_all_blocks()
            if (torch := _torch()) and torch.memory_reserved(index):
                torch.empty_cache()
