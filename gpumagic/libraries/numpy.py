"""NumPy."""

import importlib
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from .arrays import Layout
from .library import Library, Transfer, lineage


class _Borrowed:
    """Host bytes that belong to other arrays, which it keeps alive."""

    def __init__(self, low: int, high: int, owners: Sequence[Any]) -> None:
        self.owners = owners
        self.__array_interface__ = {"shape": (high - low,), "typestr": "|u1", "data": (low, False)}


def _owner(array: Any) -> Any:
    """Returns the last array of objects among an array's bases, or else the array itself."""
    owner, base = array, array.base
    while base is not None:
        owner = base if type(base) is type(array) and base.dtype == object else owner
        base = getattr(base, "base", None)
    return owner


def _is_of_objects(value: Any) -> bool:
    return (
        type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype == object
    )


def owns_objects(value: Any) -> bool:
    return _is_of_objects(value) and _owner(value) is value and value.flags.forc


def is_rebuilt(value: Any) -> bool:
    """Whether `reduce` pickles it."""
    if _is_of_objects(value):
        return owns_objects(_owner(value))
    kinds = lineage(value)
    special = type(value).__name__ in ("ndarray", "memmap", "MaskedConstant")
    return "numpy.ndarray" in kinds and not special


def reduce(array: Any) -> tuple[Any, ...] | None:
    """Returns how to rebuild an array of objects or a subclass, whose pickles share no memory."""
    if not is_rebuilt(array):
        return None
    numpy = sys.modules["numpy"]
    if type(array) is not numpy.ndarray:
        parts = numpy.ndarray.view(array, numpy.ndarray), type(array)
        return _as_subclass, parts, getattr(array, "__dict__", None), None, None, _set_attributes
    if (owner := _owner(array)) is array:
        parts = array.shape, object, "C" if array.flags.c_contiguous else "F"  # type: ignore[assignment]
        return numpy.empty, parts, list(array.ravel("K")), None, None, _fill
    start = (array.ctypes.data - owner.ctypes.data) // array.itemsize
    return _view_of_objects, (owner, start, array.shape, array.strides, array.flags.writeable)


def _as_subclass(array: Any, kind: type) -> Any:
    return array.view(kind)


def _set_attributes(array: Any, attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)


def _fill(array: Any, items: list[Any]) -> None:
    flat = array.ravel("K")
    for position, item in enumerate(items):
        flat[position] = item


def _view_of_objects(owner: Any, start: int, shape: Any, strides: Any, writable: bool) -> Any:
    tricks = importlib.import_module("numpy.lib.stride_tricks")
    return tricks.as_strided(owner.ravel("K")[start:], shape, strides, writeable=writable)


class NumPyTransfer(Transfer):
    """How NumPy's arrays and state travel to the isolated worker."""

    def layout(self, array: Any) -> Layout | None:
        # Other subclasses have state of their own.
        kind = f"{type(array).__module__}.{type(array).__name__}"
        if kind not in ("numpy.ndarray", "numpy.memmap") or array.dtype.hasobject:
            return None
        geometry = array.shape, array.strides, array.dtype, array.itemsize
        traits = array.flags.writeable, kind == "numpy.memmap"
        return Layout("numpy", None, array.ctypes.data, *geometry, *traits) if geometry[3] else None

    def global_state(self, module: Any, with_cuda: bool) -> dict[str, Any]:
        return {"generator": pickle.dumps(module.get_state(legacy=False))}

    def set_global_state(self, module: Any, state: dict[str, Any], with_cuda: bool) -> None:
        if state:
            module.set_state(pickle.loads(state["generator"]))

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


class NumPy(Library):
    """What is known about NumPy."""

    name, module, packages = "NumPy", "numpy", ("numpy",)
    state_in = "numpy.random"
    tools = ("numpy.generic", "numpy.dtype", "numpy.ufunc", "numpy._ArrayFunctionDispatcher")

    transfer = NumPyTransfer()
