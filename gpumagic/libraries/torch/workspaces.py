"""The workspaces that PyTorch keeps for cuBLAS, in its own pool and with no tensor around them."""

import collections
import contextlib
import gc
import os
import re
from collections.abc import Collection
from typing import Any

from ..arrays import Buffer
from .blocks import live_blocks

_KIB = 1024
# Each stream has one for the thread that runs the forward pass, and one for autograd's.
_MOST_PER_STREAM = 2


def _sizes(torch: Any, index: int) -> set[int]:
    """Returns the sizes of cuBLAS's workspace and of cuBLASLt's."""
    native = torch._C
    if hasattr(native, "_cuda_getCublasWorkspaceSize"):
        return {native._cuda_getCublasWorkspaceSize(), native._cuda_getCublasLtWorkspaceSize()}
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    configured = sum(int(size) * int(count) for size, count in pairs)
    is_hopper_or_newer = torch.cuda.get_device_capability(index)[0] in (9, 10, 11, 12)
    default = 32 * _KIB if is_hopper_or_newer else 4096 * 2 + 16 * 8
    return {(configured or default) * _KIB, _KIB * _KIB}


def find(torch: Any, index: int, traced: Collection[int]) -> list[Buffer]:
    """Returns the live blocks that have a workspace's size, and belong to no tensor."""
    sizes = _sizes(torch, index)
    candidates = [
        (each.stream, Buffer(index, each.address, each.size))
        for each in live_blocks(torch, index)
        if each.requested in sizes and each.address not in traced
    ]
    in_tensors = _addresses_of_tensors(torch) if candidates else set()
    found, counts = [], collections.Counter[tuple[int, int]]()
    for stream, buffer in candidates:
        if buffer.address not in in_tensors and counts[stream, buffer.size] < _MOST_PER_STREAM:
            counts[stream, buffer.size] += 1
            found.append(buffer)
    return found


def _addresses_of_tensors(torch: Any) -> set[int]:
    """Returns where each Python tensor's storage starts, and its gradient's."""
    addresses, base = set(), torch._C.TensorBase
    with torch._C.DisableTorchFunction():
        for value in gc.get_objects():
            if issubclass(type(value), base) and base.is_cuda.__get__(value):
                gradient = base.grad.__get__(value) if base.is_leaf.__get__(value) else None
                for tensor in (value, gradient):
                    with contextlib.suppress(RuntimeError, TypeError):  # None, or a sparse tensor
                        addresses.add(base.untyped_storage(tensor).data_ptr())
    return addresses
