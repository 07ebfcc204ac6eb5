"""The addresses that a kernel reaches through a tensor."""

import sys
from typing import Any

from ..arrays import Extent, span
from ..library import lineage
from .plain import plain


def extent_of(value: Any) -> Extent | None:
    """Returns a dense tensor's extent. Its storage is its base."""
    if "torch.Tensor" not in lineage(value):
        return None
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        value = plain(value)
        if value.layout is not torch.strided or value.is_nested or value.is_meta:
            return None
        storage, itemsize = value.untyped_storage(), value.element_size()
        strides = [stride * itemsize for stride in value.stride()]
        return Extent(
            gpu=value.device.index,
            address=value.data_ptr(),
            size=value.numel(),
            itemsize=itemsize,
            dtype=str(value.dtype).removeprefix("torch."),
            elements=span(value.data_ptr(), value.shape, strides, itemsize),
            shape=tuple(value.shape),
            strides=tuple(strides),
            base=range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()),
        )
