"""PyTorch 2.4 and newer."""

from collections.abc import Callable
from typing import Any

from ...core.device import Device, DeviceType
from ..library import Adapter, Bind, Library, lineage
from . import operations
from .adapter import TorchAdapter
from .errors import PyTorchErrors
from .memory import PyTorchMemory
from .transfer import PyTorchTransfer
from .watching import PyTorchWatching


class PyTorch(Library):
    """What is known about PyTorch."""

    name, module, packages = "PyTorch", "torch", ("torch",)
    state_in = "torch"
    waits_in = operations.WAITS_FOR_BACKWARD
    streams = ("torch._CudaStreamBase",)
    tools = ("torch.dtype", "torch.device", "torch.Function")

    watching = PyTorchWatching()
    errors = PyTorchErrors()
    memory = PyTorchMemory()
    transfer = PyTorchTransfer()

    def adapt(self, module: Any, wake: Callable[[Adapter], None], bind: Bind) -> None:
        if module.version.cuda is not None:  # None in builds for the CPU and for ROCm
            module.cuda._lazy_call(lambda: wake(TorchAdapter(module, bind)))

    def stream_device(self, stream: Any) -> Device | None:
        is_own = lineage(stream).intersection(self.streams)
        return Device(DeviceType.CUDA, stream.device_index) if is_own else None

    def stream_handle(self, stream: Any) -> int | None:
        return getattr(stream, "cuda_stream", None)

    def borrows_handle(self, stream: Any) -> bool:
        return type(stream).__name__ == "ExternalStream"
