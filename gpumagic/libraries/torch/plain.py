"""Tensors as PyTorch's kernels see them, past the Python code of a subclass."""

import sys
from typing import Any


def plain(value: Any) -> Any:
    """Returns a `torch.Tensor` view of a subclass's instance, also in a list, or else the value.

    A subclass may override `shape`, `stride` or any other method. Call it with `__torch_function__`
    disabled.
    """
    torch, kind = sys.modules["torch"], type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return value
    if kind is list or kind is tuple:
        return [plain(each) for each in value]
    if not issubclass(kind, torch.Tensor):
        return value
    with torch._C._DisableTorchDispatch():
        return torch.Tensor._make_subclass(torch.Tensor, value)
