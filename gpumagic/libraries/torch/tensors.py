"""Finding the values of PyTorch's tensors that break a rule, with one wait for the GPU."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..hook_points import Operands
from .index_rules import RULES, Range

MOST_COPIED = 1 << 15  # elements; more are reduced on the GPU


class Violation(NamedTuple):
    """A broken range. The tensors are on the host, and `bad` marks the values outside it."""

    range: Range
    values: Any
    bad: Any


def ranges_of(operands: Operands) -> list[Range]:
    """Returns the ranges that a call must keep to.

    There are none for arguments that PyTorch will refuse by itself, or if any operand is not dense.
    """
    if not all(map(_is_dense, operands.arguments.values())):
        return []
    try:
        ranges = list(RULES[operands.operation](**operands.arguments))
        floats = ("input", "target", "weight", "weights", "probability", "rate")
        return [
            each
            for each in ranges
            if each.tensor.numel() and each.tensor.is_floating_point() == (each.kind in floats)
        ]
    except (LookupError, ArithmeticError, AttributeError, TypeError, RuntimeError):
        return []


def _is_dense(argument: Any) -> bool:
    """Returns whether each tensor in an argument is of the kind that the rules were tested on.

    The others have kernels of their own: a sparse `index_select` takes negative indices.
    """
    torch = sys.modules["torch"]
    if isinstance(argument, list | tuple):
        return all(map(_is_dense, argument))
    if not isinstance(argument, torch.Tensor):
        return True
    special = argument.is_nested or argument.is_quantized or argument.is_meta
    return argument.layout is torch.strided and not special


def first_violation(ranges: Sequence[Range]) -> Violation | None:
    """Returns the first broken range. Only if the extremes are out is each value judged."""
    looks = [_start_look(each) for each in ranges]
    on_gpu = [number for number, (look, _) in enumerate(looks) if look.is_cuda]
    for number in on_gpu:  # the last copy waits for them all
        look, finish = looks[number]
        looks[number] = look.to("cpu", non_blocking=number != on_gpu[-1]), finish
    for each, (look, finish) in zip(ranges, looks, strict=True):
        low, high = finish(look).aminmax()
        if not each.low <= low.item() <= high.item() <= each.high and (found := _judge(each)):
            return found
    return None


def _distinct(tensor: Any) -> Any:
    """Returns the tensor without the repeats of an expanded dimension."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def _span(tensor: Any) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(1 + sum((size - 1) * stride for size, stride in steps))


def _start_look(each: Range) -> tuple[Any, Any]:
    """Returns what to copy to the host, and how to get values with the same extremes from that."""
    tensor = each.tensor.detach() if each.tensor.requires_grad else each.tensor
    if tensor.is_contiguous() and tensor.numel() <= MOST_COPIED:
        return tensor, lambda copy: _judged(each, copy)
    tensor = tensor if each.derive else _distinct(tensor)
    shape, strides, span = tensor.shape, tensor.stride(), _span(tensor)
    if span <= MOST_COPIED:  # its memory as it lies, which takes no kernel
        flat = tensor.as_strided((span,), (1,))
        if tensor.numel() > span and not each.derive:  # overlapping windows
            return flat, lambda copy: _judged(each, copy)
        return flat, lambda copy: _judged(each, copy.as_strided(shape, strides))
    if tensor.numel() > span and not each.derive:
        tensor = tensor.as_strided((span,), (1,))
    return sys.modules["torch"].stack(_judged(each, tensor).aminmax()), lambda copy: copy


def _judged(each: Range, values: Any) -> Any:
    if each.derive:
        return each.derive(values)
    if each.ignore is None or each.low <= each.ignore <= each.high:
        return values
    values = values.long()
    return values.masked_fill(values == each.ignore, each.low)


def _judge(each: Range) -> Violation | None:
    tensor = each.tensor.detach() if each.derive else _distinct(each.tensor.detach())
    copy = tensor.as_strided((_span(tensor),), (1,)).cpu().as_strided(tensor.shape, tensor.stride())
    values = each.derive(copy) if each.derive else copy
    values = values.double() if values.is_floating_point() else values.long()
    bad = ~(values >= each.low)
    if each.high != math.inf:
        bad |= values > each.high
    if each.ignore is not None:
        bad &= values != each.ignore
    if not bad.any() or (each.only_if and not each.only_if()):
        return None
    return Violation(each, values, bad)
