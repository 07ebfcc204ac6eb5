"""Numba-CUDA. It takes the driver's context and has no current stream, so it needs no adapter."""

from typing import Any

from . import error_text
from .library import Library, lineage


class Numba(Library):
    """What is known about Numba-CUDA."""

    name, module, packages = "Numba", "numba.cuda", ("numba", "numba_cuda", "cuda")
    tools = ("Dispatcher", "Kernel", "Function", ".Device")

    def borrows_handle(self, stream: Any) -> bool:
        return bool(getattr(stream, "external", False))

    def kernel_name(self, function: Any) -> str | None:
        configured = "numba._LaunchConfiguration" in lineage(function)  # kernel[grid, block]
        return str(function.dispatcher.__name__) if configured else None

    def error_code(self, error: Any) -> int | None:
        kinds = lineage(error)
        if "numba.CudaAPIError" in kinds:
            return int(getattr(error.code, "value", error.code) or 0) or None
        # It launches through cuda.core.
        return error_text.code_by_name(error) if "cuda.CUDAError" in kinds else None

    def is_handle(self, value: Any) -> bool:
        return "numba.DeviceNDArrayBase" in lineage(value)
