"""Collectives over a list of arrays, one per device. Each returns new arrays.

CuPy arrays go through NCCL, queued on each GPU's current stream. A list of NumPy arrays stands
for cpu:0, cpu:1 and so on, and the call waits for their current streams.
"""

from collections.abc import Iterable
from typing import Any

from . import gpu, host
from .plan import Kind, make_plan

__all__ = ["all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter"]


def _run(kind: Kind, arrays: Iterable[Any], op: str = "sum", root: int = 0) -> list[Any]:
    plan = make_plan(kind, arrays, op, root)
    return gpu.run(plan) if plan.on_gpu else host.run(plan)


def all_reduce(arrays: Iterable[Any], op: str = "sum") -> list[Any]:
    """The elementwise "sum", "prod", "min" or "max" of the arrays, on every device."""
    return _run(Kind.ALL_REDUCE, arrays, op)


def reduce(arrays: Iterable[Any], op: str = "sum", root: int = 0) -> Any:
    """The elementwise reduction as one array, on the device of `arrays[root]`."""
    return _run(Kind.REDUCE, arrays, op, root)[0]


def broadcast(arrays: Iterable[Any], root: int = 0) -> list[Any]:
    """A copy of `arrays[root]` on every device."""
    return _run(Kind.BROADCAST, arrays, root=root)


def all_gather(arrays: Iterable[Any]) -> list[Any]:
    """The arrays joined along their first axis, on every device. A 0-d array is one element."""
    return _run(Kind.ALL_GATHER, arrays)


def reduce_scatter(arrays: Iterable[Any], op: str = "sum") -> list[Any]:
    """The elementwise reduction, cut along its first axis into one equal part per device."""
    return _run(Kind.REDUCE_SCATTER, arrays, op)
