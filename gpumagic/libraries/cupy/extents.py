"""The addresses that a kernel reaches through one of CuPy's arrays."""

from typing import Any

from ..arrays import Extent, span
from ..library import lineage
from . import redzones


def _span(array: Any) -> range:
    return span(array.data.ptr, array.shape, array.strides, array.itemsize)


def extent_of(value: Any) -> Extent | None:
    if "cupy._ndarray_base" not in lineage(value):
        return None
    pointer, own = value.data, _span(value)
    return Extent(
        gpu=pointer.device_id,
        address=pointer.ptr,
        size=value.size,
        itemsize=value.itemsize,
        dtype=str(value.dtype),
        elements=own,
        shape=value.shape,
        strides=value.strides,
        # Not its memory, which the pool rounds up.
        base=own if value.base is None else _span(value.base),
        between_redzones=range(pointer.mem.ptr, pointer.mem.ptr + pointer.mem.size)
        if redzones.has_redzones(pointer.mem)
        else None,
    )
