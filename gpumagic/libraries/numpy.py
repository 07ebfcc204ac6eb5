"""NumPy."""

import importlib
from collections.abc import Sequence
from typing import Any

from .arrays import Layout
from .library import Library


class _Borrowed:
    """Host bytes that belong to other arrays, which it keeps alive."""

    def __init__(self, low: int, high: int, owners: Sequence[Any]) -> None:
        self.owners = owners
        self.__array_interface__ = {"shape": (high - low,), "typestr": "|u1", "data": (low, False)}


class NumPy(Library):
    """What is known about NumPy."""

    name, module, packages = "NumPy", "numpy", ("numpy",)
    tools = ("numpy.generic", "numpy.dtype", "numpy.ufunc", "numpy._ArrayFunctionDispatcher")

    def layout(self, array: Any) -> Layout | None:
        # Other subclasses have state of their own.
        kind = f"{type(array).__module__}.{type(array).__name__}"
        if kind not in ("numpy.ndarray", "numpy.memmap") or array.dtype.hasobject:
            return None
        geometry = array.shape, array.strides, array.dtype, array.itemsize
        traits = array.flags.writeable, kind == "numpy.memmap"
        return Layout("numpy", None, array.ctypes.data, *geometry, *traits) if geometry[3] else None

    def empty(self, size: int, gpu: int | None) -> Any:
        return importlib.import_module("numpy").empty(size, "u1")

    def view(self, layout: Layout, owners: Sequence[Any]) -> Any:
        numpy = importlib.import_module("numpy")
        low, high = layout.extent()
        if low == high:
            return numpy.empty(layout.shape, layout.dtype)
        memory = numpy.asarray(_Borrowed(low, high, owners))
        offset = layout.address - low
        array = numpy.ndarray(layout.shape, layout.dtype, memory, offset, layout.strides)
        array.flags.writeable = layout.writable
        return array.view(numpy.memmap) if layout.subclass else array
