"""NumPy, CuPy and PyTorch arrays as addresses and strides, and back again."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.guards import DeviceGuard

# Other subclasses have state of their own, so they travel as other objects do.
_KINDS = {
    ("numpy", "ndarray"): "numpy",
    ("numpy", "memmap"): "numpy",
    ("cupy", "ndarray"): "cupy",
    ("torch", "Tensor"): "torch",
    ("torch.nn.parameter", "Parameter"): "torch",
}


class Layout(NamedTuple):
    library: str
    gpu: int | None
    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: Any
    itemsize: int
    writable: bool = True
    subclass: bool = False  # a memmap, or a Parameter

    def extent(self) -> tuple[int, int]:
        """The addresses between which all its elements lie."""
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.address + low, self.address + high + self.itemsize


def layout_of(array: Any) -> Layout | None:
    """None for anything whose bytes are not the whole of it."""
    kind = type(array)
    if kind.__name__ not in ("ndarray", "memmap", "Tensor", "Parameter"):
        return None
    library = _KINDS.get((kind.__module__, kind.__name__))
    if library == "numpy" and not array.dtype.hasobject and array.itemsize:
        geometry = array.shape, array.strides, array.dtype, array.itemsize
        mapped = kind.__name__ == "memmap"
        return Layout(library, None, array.ctypes.data, *geometry, array.flags.writeable, mapped)
    if library == "cupy":
        geometry = array.shape, array.strides, array.dtype, array.itemsize
        return Layout(library, array.device.id, array.data.ptr, *geometry)
    if library == "torch" and _is_plain(array):
        size = array.element_size()
        strides = tuple(stride * size for stride in array.stride())
        geometry = tuple(array.shape), strides, array.dtype, size
        gpu = array.device.index if array.is_cuda else None
        return Layout(library, gpu, array.data_ptr(), *geometry, True, kind.__name__ == "Parameter")
    return None


def _is_plain(tensor: Any) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    strided = tensor.layout is sys.modules["torch"].strided
    return strided and not special and tensor.device.type in ("cpu", "cuda")


def _on(gpu: int | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if gpu is None else DeviceGuard(gpu)


def _torch_device(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def allocate(libraries: set[str], gpu: int | None, size: int) -> tuple[Any, int]:
    """Bytes that those libraries' arrays can all view, and their address."""
    # A tensor needs a storage of PyTorch's own, and the others can borrow any address.
    name = "torch" if "torch" in libraries else "numpy" if gpu is None else "cupy"
    library = importlib.import_module(name)
    place = {"device": _torch_device(gpu)} if name == "torch" else {}
    with _on(gpu):
        block = library.empty(size, dtype=library.uint8, **place)
    layout = layout_of(block)
    assert layout is not None
    return block, layout.address


class _Borrowed:
    """Host bytes that belong to other arrays, which it keeps alive."""

    def __init__(self, low: int, high: int, owners: Sequence[Any]) -> None:
        self.owners = owners
        self.__array_interface__ = {"shape": (high - low,), "typestr": "|u1", "data": (low, False)}


def view(layout: Layout, owners: Sequence[Any]) -> Any:
    """An array at the layout's address, which lies in the memory of `owners`."""
    library = importlib.import_module(layout.library)
    with _on(layout.gpu):
        return _VIEWS[layout.library](library, layout, owners)


def _numpy_view(numpy: Any, layout: Layout, owners: Sequence[Any]) -> Any:
    low, high = layout.extent()
    if low == high:
        return numpy.empty(layout.shape, layout.dtype)
    memory = numpy.asarray(_Borrowed(low, high, owners))
    array = numpy.ndarray(layout.shape, layout.dtype, memory, layout.address - low, layout.strides)
    array.flags.writeable = layout.writable
    return array.view(numpy.memmap) if layout.subclass else array


def _cupy_view(cupy: Any, layout: Layout, owners: Sequence[Any]) -> Any:
    low, high = layout.extent()
    if low == high:
        return cupy.empty(layout.shape, layout.dtype)
    own = [owner.data.mem for owner in owners if isinstance(owner, cupy.ndarray)]
    memory = next((m for m in own if m.ptr <= low and high <= m.ptr + m.size), None)
    memory = memory or cupy.cuda.UnownedMemory(low, high - low, owners, layout.gpu)
    pointer = cupy.cuda.MemoryPointer(memory, layout.address - memory.ptr)
    return cupy.ndarray(layout.shape, layout.dtype, pointer, layout.strides)


def _torch_view(torch: Any, layout: Layout, owners: Sequence[Any]) -> Any:
    low, high = layout.extent()
    shape = layout.shape if low == high else (0,)
    tensor = torch.empty(shape, dtype=layout.dtype, device=_torch_device(layout.gpu))
    if low != high:
        own = [owner.untyped_storage() for owner in owners if isinstance(owner, torch.Tensor)]
        fits = [s for s in own if s.data_ptr() <= low and high <= s.data_ptr() + s.nbytes()]
        lender = "numpy" if layout.gpu is None else "cupy"
        raw = Layout(lender, layout.gpu, low, (high - low,), (1,), "u1", 1)
        storage = fits[0] if fits else torch.from_dlpack(view(raw, owners)).untyped_storage()
        strides = [stride // layout.itemsize for stride in layout.strides]
        tensor.set_(storage, (low - storage.data_ptr()) // layout.itemsize, layout.shape, strides)
    return torch.nn.Parameter(tensor, requires_grad=False) if layout.subclass else tensor


_VIEWS = {"numpy": _numpy_view, "cupy": _cupy_view, "torch": _torch_view}
