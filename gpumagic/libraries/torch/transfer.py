"""Describes PyTorch's tensors and global state for the isolated worker, and rebuilds them."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from ..arrays import Layout
from ..cupy import CuPy
from ..library import Transfer, lineage
from ..numpy import NumPy
from . import switches

_AUTOGRAD = ("requires_grad", "grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter")  # others have state of their own


def _place(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


class PyTorchTransfer(Transfer):
    """How PyTorch's arrays and state travel to the isolated worker."""

    def layout(self, array: Any) -> Layout | None:
        kind = f"{type(array).__module__}.{type(array).__name__}"
        if kind not in _PLAIN_TENSORS or array.layout is not sys.modules["torch"].strided:
            return None
        special = array.is_quantized or array.is_nested or array.is_conj() or array.is_neg()
        if special or array.device.type not in ("cpu", "cuda"):
            return None
        size, gpu = array.element_size(), array.device.index if array.is_cuda else None
        geometry = tuple(array.shape), tuple(s * size for s in array.stride()), array.dtype, size
        return Layout("torch", gpu, array.data_ptr(), *geometry, True, kind != "torch.Tensor")

    def fields(self, array: Any) -> dict[str, Any]:
        if "torch.Tensor" not in lineage(array) or not array.is_leaf:
            return {}
        return {name: getattr(array, name) for name in _AUTOGRAD}

    def moved(self, array: Any, old: Layout, new: Layout) -> dict[str, Any] | None:
        return {"data": array.detach()}

    def lost_in_a_copy(self, array: Any) -> str | None:
        if array.grad_fn is not None:
            return "an autograd graph"
        if not array.is_cuda and array.is_shared():
            return "its shared memory"
        may_be_pinned = not array.is_cuda and sys.modules["torch"].cuda.is_initialized()
        return "its pinned memory" if may_be_pinned and array.is_pinned() else None

    def note_write(self, array: Any) -> None:
        """Raises its version, so that an older graph refuses it, as after any write in place."""
        if not array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(array)

    def global_state(self, module: Any, with_cuda: bool) -> dict[str, Any]:
        return switches.read(module, with_cuda)

    def set_global_state(self, module: Any, state: dict[str, Any], with_cuda: bool) -> None:
        switches.write(module, state, with_cuda)

    def empty(self, size: int, gpu: int | None) -> Any:
        torch = importlib.import_module("torch")
        return torch.empty(size, dtype=torch.uint8, device=_place(gpu))

    def view(self, layout: Layout, owners: Sequence[Any]) -> Any:
        torch = importlib.import_module("torch")
        low, high = layout.extent()
        shape = layout.shape if low == high else (0,)
        tensor = torch.empty(shape, dtype=layout.dtype, device=_place(layout.gpu))
        if low != high:
            own = [owner.untyped_storage() for owner in owners if isinstance(owner, torch.Tensor)]
            fits = [s for s in own if s.data_ptr() <= low and high <= s.data_ptr() + s.nbytes()]
            lender = NumPy() if layout.gpu is None else CuPy()
            raw = Layout(lender.module, layout.gpu, low, (high - low,), (1,), "u1", 1)
            memory = (
                fits or [torch.from_dlpack(lender.transfer.view(raw, owners)).untyped_storage()]
            )[0]
            strides = [stride // layout.itemsize for stride in layout.strides]
            tensor.set_(memory, (low - memory.data_ptr()) // layout.itemsize, layout.shape, strides)
        return torch.nn.Parameter(tensor, requires_grad=False) if layout.subclass else tensor
