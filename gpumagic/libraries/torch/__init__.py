"""PyTorch 2.4 and newer: its errors, its tensors and its pool."""

import contextlib
import ctypes
import functools
import importlib
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...core import codes
from ...core.device import Device, DeviceType
from ...session import session
from .. import error_text, hook_points
from ..arrays import Buffer, Layout, PoolUse
from ..cupy import CuPy
from ..hook_points import Stepper, Unwatched, Watch
from ..library import Adapter, Bind, Library, lineage
from ..numpy import NumPy
from . import operations, switches
from .adapter import TorchAdapter

_BLOCK = 512  # its allocator rounds sizes up to this many bytes
_MOST_NODES = 500_000
_MISTAKES = {
    "devices": r"tensors to be on the same device|on the same device as the indexed"
    r"|module must have its parameters and buffers on device"
    r"|Input type \(torch\.(cuda\..* \(torch\.[A-Z]|[A-Z].* \(torch\.cuda)",
    "fork": r"(?s)CUDA in forked subprocess|in DataLoader worker.*initialization error",
}
_UNCOMPILED = (
    'to look inside compiled code, run it uncompiled: torch.compiler.set_stance("force_eager")'
)
_NOT_HOOKED = (
    "%load_ext alone does not watch PyTorch before version 2.9. After the restart, "
    "%config GPUMagic.watch = True does, and so does a %%device header"
)
_AUTOGRAD = ("requires_grad", "grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter")  # others have state of their own


def _read(tensor: Any, attribute: str) -> Any:
    """Returns a tensor's attribute, past the code of a subclass or of a PyTorch mode."""
    native = sys.modules["torch"]._C
    with native.DisableTorchFunction():
        found = getattr(native.TensorBase, attribute).__get__(tensor)
        return found() if attribute == "untyped_storage" else found


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


@functools.cache
def _shared_runtime(version: str | None) -> Any:
    """Returns the CUDA runtime that PyTorch has loaded, or None. It loads none itself."""
    try:
        return ctypes.CDLL(f"libcudart.so.{str(version).partition('.')[0]}", os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows has no such flag
        return None


def _place(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


class PyTorch(Library):
    """What is known about PyTorch."""

    name, module, packages = "PyTorch", "torch", ("torch",)
    state_in = "torch"
    waits_in = operations.WAITS_FOR_BACKWARD
    streams = ("torch._CudaStreamBase",)
    tools = ("torch.dtype", "torch.device", "torch.Function")

    def adapt(self, module: Any, wake: Callable[[Adapter], None], bind: Bind) -> None:
        if module.version.cuda is not None:  # None in builds for the CPU and for ROCm
            module.cuda._lazy_call(lambda: wake(TorchAdapter(module, bind)))

    def intercept(self, module: Any, watch: Watch) -> None:
        from . import hook

        hook.hide_from_compiler()
        if module.version.cuda is not None:
            # It cannot be taken back, so it does nothing if the session has ended by then.
            due = [functools.partial(hook.Hook, module, watch)]
            session.undo.callback(due.clear)
            module.cuda._lazy_call(lambda: hook_points.attempt(self.name, due[0]) if due else None)

    def stepping(self, module: Any, step: Stepper) -> Any:
        from .stepping import mode_class

        return mode_class(module)(step)

    def unwatched(self, module: Any) -> Unwatched | None:
        if not module.cuda.is_initialized():
            return None
        from . import hook

        if session.watch and not hook.is_wanted(module):
            return Unwatched(["any PyTorch operation"], _NOT_HOOKED, is_stepped=True)
        kinds = ["a backward pass", "another PyTorch operation", "a C++ extension"]
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        if not counters.get("stats", {}).get("unique_graphs"):
            return Unwatched(kinds, is_stepped=True)
        return Unwatched([*kinds, "compiled code"], _UNCOMPILED, is_stepped=True)

    def last_error(self, module: Any) -> int | None:
        if module.cuda.is_initialized() and (runtime := _shared_runtime(module.version.cuda)):
            return int(runtime.cudaPeekAtLastError())
        return None

    def assert_cause(self, names: Sequence[str], text: str) -> str | None:
        return operations.assert_cause(names, text)

    def device(self, value: Any) -> Device | None:
        if lineage(value).intersection(self.streams):
            return Device(DeviceType.CUDA, value.device_index)
        return (
            Device(value.type, value.index) if type(value) is sys.modules["torch"].device else None
        )

    def stream_handle(self, stream: Any) -> int | None:
        return getattr(stream, "cuda_stream", None)

    def borrows_handle(self, stream: Any) -> bool:
        return type(stream).__name__ == "ExternalStream"

    def error_code(self, error: Any) -> int | None:
        if "torch.OutOfMemoryError" in lineage(error):
            return codes.OUT_OF_MEMORY
        if "torch.AcceleratorError" in lineage(error) and hasattr(error, "error_code"):
            return int(error.error_code)
        prefix = "CUDA (?:driver )?error: "
        return error_text.code_by_words(error, prefix) if "torch" in sys.modules else None

    def is_gpu_array(self, value: Any) -> bool | None:
        if "torch.Tensor" not in (kinds := lineage(value)):
            return None
        return "torch.FakeTensor" not in kinds and bool(_read(value, "is_cuda"))

    def buffer(self, array: Any) -> Buffer | None:
        try:
            storage = _read(array, "untyped_storage")
            if storage.device.type != "cuda":  # a subclass may only claim to be there
                return None
            size = math.ceil(storage.nbytes() / _BLOCK) * _BLOCK
            return Buffer(storage.device.index, storage.data_ptr(), size)
        except (RuntimeError, TypeError):  # as for a sparse tensor
            return None

    def attached(self, array: Any) -> list[object]:
        is_leaf = "torch.Tensor" in lineage(array) and _read(array, "is_leaf")
        return [_read(array, "grad")] if is_leaf else []

    def saved(self, array: Any, seen: set[object]) -> list[object]:
        """Returns the saved tensors, past the unpack hooks, which could run a checkpoint again."""
        left, found = [_read(array, "grad_fn")] if "torch.Tensor" in lineage(array) else [], []
        while left and len(seen) < _MOST_NODES:
            if (node := left.pop()) is None or node in seen:
                continue
            seen.add(node)
            left += [following for following, _ in node.next_functions]
            for name in _saved_names(type(node)):  # type: ignore[arg-type]
                with contextlib.suppress(RuntimeError, AttributeError):  # freed, or before 2.9
                    raw = getattr(node, name)
                    found += [each.data for each in (raw if isinstance(raw, tuple) else [raw])]
        return [each for each in found if self.is_gpu_array(each)]

    def mistake(self, error: Any) -> str | None:
        text = str(error)
        return next((name for name, words in _MISTAKES.items() if re.search(words, text)), None)

    def pool_use(self, index: int) -> PoolUse | None:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return None
        try:
            counts = cuda.memory_stats_as_nested_dict(index)
            live, reserved, stuck = (
                counts[f"{kind}_bytes"]["all"]
                for kind in ("allocated", "reserved", "inactive_split")
            )
        except (RuntimeError, KeyError):  # a pluggable allocator, such as RMM's, keeps none
            return None
        cached = reserved["current"] - live["current"]
        return PoolUse(live["current"], cached, stuck["current"], live["peak"])

    def workspaces(self, index: int, traced: Collection[int]) -> list[Buffer]:
        from .workspaces import find

        return find(sys.modules["torch"], index, traced)

    def has_emptied_cache(self, error: Any) -> bool:
        return "torch.OutOfMemoryError" in lineage(error)

    def release(self, index: int) -> None:
        if (use := self.pool_use(index)) and use.cached:
            sys.modules["torch"].cuda.empty_cache()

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
            memory = (fits or [torch.from_dlpack(lender.view(raw, owners)).untyped_storage()])[0]
            strides = [stride // layout.itemsize for stride in layout.strides]
            tensor.set_(memory, (low - memory.data_ptr()) // layout.itemsize, layout.shape, strides)
        return torch.nn.Parameter(tensor, requires_grad=False) if layout.subclass else tensor
