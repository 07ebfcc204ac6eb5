"""The memory behind a library's GPU array, read past any subclass's own code."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

from .recognise import lineage

_TORCH_BLOCK = 512  # PyTorch's allocator rounds sizes up to this many bytes


class Buffer(NamedTuple):
    """A whole allocation, which several views may share."""

    device: int
    address: int
    size: int


def buffer_of(array: Any) -> Buffer | None:
    """None where it cannot be told, as for a sparse tensor."""
    kinds = lineage(array)
    if ("cupy", "_ndarray_base") in kinds:
        base = sys.modules["cupy._core.core"]._ndarray_base
        memory = base.data.__get__(array).mem
        return Buffer(memory.device_id, memory.ptr, memory.size)
    if ("cupy", "MemoryPointer") in kinds:
        return Buffer(array.mem.device_id, array.mem.ptr, array.mem.size)
    if ("torch", "Tensor") in kinds:
        native = sys.modules["torch"]._C
        try:
            with native.DisableTorchFunction():
                storage = native.TensorBase.untyped_storage(array)
                size = math.ceil(storage.nbytes() / _TORCH_BLOCK) * _TORCH_BLOCK
                return Buffer(storage.device.index, storage.data_ptr(), size)
        except RuntimeError:
            return None
    return None


def attached(array: Any) -> list[object]:
    """The arrays that it keeps alive out of the garbage collector's sight: a tensor's gradient."""
    if ("torch", "Tensor") not in lineage(array):
        return []
    native = sys.modules["torch"]._C
    with native.DisableTorchFunction():
        is_leaf = native.TensorBase.is_leaf.__get__(array)
        return [native.TensorBase.grad.__get__(array)] if is_leaf else []
