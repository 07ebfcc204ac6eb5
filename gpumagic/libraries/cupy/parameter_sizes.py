"""A launch's arguments against the driver's record of a compiled kernel's parameters.

It has only their number and sizes, but it has them for templates, macros and cubins too.
"""

import sys
from collections.abc import Sequence
from typing import Any

from ..hook_points import Problem

_ADDRESS = 8  # bytes


def problem(sizes: Sequence[int], values: Sequence[Any]) -> Problem | None:
    if len(values) != len(sizes):
        return Problem(
            f"it takes {len(sizes)} argument{'s' * (len(sizes) != 1)}, but got {len(values)}",
            "Pass one value for each of the kernel's parameters.",
        )
    for position, (size, value) in enumerate(zip(sizes, values, strict=True), start=1):
        if what := _misfit(value, size):
            return Problem(
                f"argument {position} is {what}, but the parameter has {size} bytes",
                "Check the order, and pass a scalar of the parameter's type, as numpy.float32(x).",
            )
    return None


def _misfit(value: Any, size: int) -> str | None:
    """Returns what the value is, if it does not fit. A small integer fits by its low bytes."""
    numpy = sys.modules["numpy"]
    if isinstance(value, sys.modules["cupy"].ndarray):
        return f"an array, whose address has {_ADDRESS} bytes" if size != _ADDRESS else None
    if type(value) in (int, float, complex):
        what, width = f"a Python {type(value).__name__}", 16 if type(value) is complex else 8
    elif isinstance(value, numpy.number):
        what, width = f"a NumPy {value.dtype}", value.itemsize
    else:
        return None
    if width > size and isinstance(value, int | numpy.integer):
        fits = -(1 << 8 * size - 1) <= int(value) < 1 << 8 * size
    else:
        fits = width == size or (width > size and value == 0)
    return None if fits else f"{what} of {width} bytes"
