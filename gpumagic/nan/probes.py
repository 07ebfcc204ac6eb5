"""Reads tensors for NaNs and infinities. Call these where no dispatch mode sees the reads."""

import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

from ..core.notices import say_once

waits = 0  # how often a probe has read a result, which on a GPU waits for it


@functools.cache
def _sum_dtypes() -> dict[Any, Any]:
    """Returns the dtype in which each dtype that can be probed is summed, so as not to overflow."""
    torch = sys.modules["torch"]
    return {
        **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
        **dict.fromkeys((torch.float32, torch.float64)),
    }


def floats_in(values: Iterable[Any]) -> list[Any]:
    """Returns the tensors that can be probed, among the values and in lists of them."""
    torch, dtypes = sys.modules["torch"], _sum_dtypes()
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype in dtypes and value.layout is torch.strided and not value.is_nested:
                # Forward-mode autodiff has tensors of zeros with no memory behind them.
                if (value.is_cpu or value.is_cuda) and value.numel() and not value._is_zerotensor():
                    found.append(value)
            elif value.is_floating_point() or value.is_complex():
                kind = "nested" if value.is_nested else str(value.layout).removeprefix("torch.")
                kind = str(value.dtype) if kind == "strided" else kind
                say_once(("nan", kind), f"--nan cannot look into {kind} tensors.")
        elif isinstance(value, list | tuple):
            found += floats_in(value)
    return found


def may_be_bad(tensors: list[Any]) -> bool:
    """Whether any may hold a NaN or an infinity. It takes a read for each device and dtype."""
    global waits
    dtypes = _sum_dtypes()
    if len(tensors) == 1:
        waits += 1
        return not math.isfinite(tensors[0].sum(dtype=dtypes[tensors[0].dtype]).item())
    groups: dict[tuple[Any, Any], list[Any]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    torch = sys.modules["torch"]
    for (_, dtype), group in groups.items():
        # On a GPU, the norms take one kernel for the whole list. On the CPU, sums are faster.
        if group[0].is_cuda:
            totals = torch._foreach_norm(group, 2, dtype=dtypes[dtype])
        else:
            totals = [each.sum(dtype=dtypes[dtype]) for each in group]
        waits += 1
        if not math.isfinite(sum(torch.stack(totals).tolist())):
            return True
    return False


def kinds_in(tensor: Any) -> tuple[bool, bool]:
    """Returns whether the tensor holds a NaN, and whether it holds an infinity."""
    global waits
    waits += 1
    has_nan, has_inf = (
        sys.modules["torch"].stack([tensor.isnan().any(), tensor.isinf().any()]).tolist()
    )
    return has_nan, has_inf


def first_position(is_bad: Any) -> tuple[int, ...]:
    """Returns the index of the first True in a mask."""
    number, shape = int(is_bad.flatten().byte().argmax()), is_bad.shape
    return tuple(number // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def value_at(tensor: Any, shape: Any, position: tuple[int, ...]) -> Any:
    """Returns an input's value at a position of its output, or None if it does not broadcast."""
    try:
        return tensor.expand(shape)[position].item()
    except RuntimeError:
        return None
