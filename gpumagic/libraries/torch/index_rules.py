"""The values that each of PyTorch's watched operations accepts on a GPU.

Each rule is a pure function of the operation's arguments, by their names in its schema, and of
`deterministic`, PyTorch's mode at the call. Where a CUDA kernel accepts more than the CPU's, as
when it has nothing to do, so does the rule.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Range(NamedTuple):
    """The range, with both ends, in which all of a tensor's values must lie."""

    kind: str  # of the values, which chooses the words of the error
    tensor: Any
    low: float
    high: float
    dim: int | None = None  # that they index
    ignore: int | None = None
    derive: Callable[[Any], Any] | None = None  # the range is for this function of the tensor
    only_if: Callable[[], bool] | None = None  # asked once a value is outside


Ranges = Iterator[Range]
_ABOVE_ZERO = math.ulp(0.0)


def _size(tensor: Any, dim: int) -> int:
    return int(tensor.shape[dim]) if tensor.dim() else 1


def _is_mask(tensor: Any) -> bool:
    return str(tensor.dtype) in ("torch.bool", "torch.uint8")


def _rows(weight: Any, indices: Any, **_: Any) -> Ranges:
    if weight.numel():
        yield Range("row", indices, 0, weight.shape[0] - 1)


def _renormed_rows(self: Any, indices: Any, **_: Any) -> Ranges:
    return (each._replace(low=-each.high - 1) for each in _rows(self, indices))


def _bags(
    weight: Any, indices: Any, offsets: Any, include_last_offset: bool = False, **_: Any
) -> Ranges:
    # The kernel takes the first offset to be 0, and the last bag to end with the indices.
    starts = offsets[1 : len(offsets) - include_last_offset]
    if weight.numel() and len(offsets) > include_last_offset:
        yield Range("row", indices, 0, weight.shape[0] - 1)
        yield Range("offset", starts, 0, indices.numel())
        if len(starts) > 1:
            yield Range("bag", starts, 0, math.inf, derive=lambda values: values.diff())


def _labels(self: Any, target: Any, ignore_index: int | None = None, **_: Any) -> Ranges:
    if self.numel():
        yield Range("label", target, 0, _size(self, min(self.dim() - 1, 1)) - 1, None, ignore_index)


def _label_lists(self: Any, target: Any, **_: Any) -> Ranges:
    """Yields the range of lists of labels, each of which ends at its first negative one."""
    last = _size(self, -1) - 1
    yield Range("label", target, 0, last, derive=lambda values: values * (values >= 0).cumprod(-1))


def _along(self: Any, dim: int, index: Any, **_: Any) -> Ranges:
    if self.numel():
        yield Range("index", index, 0, _size(self, dim) - 1, dim % max(self.dim(), 1))


def _along_from_either_end(self: Any, dim: int, index: Any, **_: Any) -> Ranges:
    return (each._replace(low=-each.high - 1) for each in _along(self, dim, index))


def _written_along(
    self: Any,
    dim: int,
    index: Any,
    deterministic: bool = False,
    reduce: str = "sum",
    include_self: bool = True,
    **_: Any,
) -> Ranges:
    """Yields the range of a write's indices, which may be negative if it goes through index_put."""
    # Deterministic mode sends copies and sums there. Without `include_self`, an ordinary scatter
    # first resets the targets.
    wraps = deterministic and reduce in ("add", "sum", "mean") and include_self
    return (_along_from_either_end if wraps else _along)(self, dim, index)


def _scattered(self: Any, dim: int, index: Any, value: Any = None, **others: Any) -> Ranges:
    if value is None:
        return _written_along(self, dim, index, **others)
    is_one_hot = (dim, value, index.shape[-1:]) == (-1, 1, (1,)) and self.dtype == index.dtype
    ranges = _along(self, dim, index)
    return (r._replace(kind="class", tensor=index[..., 0]) if is_one_hot else r for r in ranges)


def _indexed(self: Any, indices: Sequence[Any], unsafe: bool = False, **_: Any) -> Ranges:
    given = [each for each in indices if each is not None]
    masks = [each for each in given if _is_mask(each)]
    if unsafe or not self.numel() or not all(each.numel() for each in given):
        return
    dim = 0
    for index in indices:
        if index is not None and _is_mask(index):
            dim += index.dim()
            continue
        if index is not None:
            size = self.shape[dim]
            # Beside a mask that selects nothing, an index is never read.
            yield Range(
                "index", index, -size, size - 1, dim, only_if=lambda: all(m.any() for m in masks)
            )
        dim += 1


def _flat(self: Any, index: Any, **_: Any) -> Ranges:
    if count := self.numel():
        yield Range("index", index, -count, count - 1)


def _unpooled(indices: Any, output_size: Sequence[int], **_: Any) -> Ranges:
    yield Range("index", indices, 0, math.prod(output_size) - 1)


def _binary(self: Any, target: Any, **_: Any) -> Ranges:
    yield Range("input", self, 0, 1)
    yield Range("target", target, 0, 1)


def _weights(self: Any, **_: Any) -> Ranges:
    yield Range("weight", self, 0, sys.float_info.max)
    yield Range("weights", self, _ABOVE_ZERO, math.inf, derive=lambda values: values.amax(-1))


def _chances(self: Any, p: Any = None, **_: Any) -> Ranges:
    yield Range("probability", self if p is None else p, 0, 1)


def _rates(self: Any, **_: Any) -> Ranges:
    yield Range("rate", self, 0, math.inf)


def _repeats(repeats: Any, output_size: int | None = None, **_: Any) -> Ranges:
    if output_size is not None:  # or PyTorch looks at them itself
        yield Range("count", repeats, 0, math.inf)
        yield Range("total", repeats, output_size, output_size, derive=lambda values: values.sum())


def _masked(self: Any, mask: Any, source: Any, **_: Any) -> Ranges:
    if self.numel():
        copies = self.numel() // mask.numel()
        yield Range("mask", mask, 0, source.numel(), derive=lambda values: values.sum() * copies)


# By their names in the dispatcher.
RULES: dict[str, Callable[..., Ranges]] = {
    "embedding": _rows,
    "embedding_renorm_": _renormed_rows,
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _labels),
    "multilabel_margin_loss_forward": _label_lists,
    **dict.fromkeys(("index_select", "gather", "index_reduce", "index_reduce_"), _along),
    **dict.fromkeys(("index_add", "index_add_", "index_copy", "index_copy_"), _written_along),
    **dict.fromkeys(("scatter_add", "scatter_add_"), _written_along),
    **dict.fromkeys(("scatter_reduce", "scatter_reduce_"), _written_along),
    **dict.fromkeys(("scatter", "scatter_"), _scattered),
    "index_fill_": _along_from_either_end,
    **dict.fromkeys(("index", "_index_put_impl_"), _indexed),
    **dict.fromkeys(("take", "put_"), _flat),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooled),
    "binary_cross_entropy": _binary,
    "multinomial": _weights,
    **dict.fromkeys(("bernoulli", "bernoulli_"), _chances),
    "poisson": _rates,
    "repeat_interleave": _repeats,
    "masked_scatter_": _masked,
}
