"""Reads the libraries' objects by their types' names, so that none has to be imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..core import codes
from ..core.errors import LaunchError
from . import messages

_STREAM_HANDLES = {"cupy": "ptr", "torch": "cuda_stream"}
_GPU_DATA = {("cupy", "_ndarray_base"), ("cupy", "MemoryPointer"), ("numba", "DeviceNDArrayBase")}
_MATH_PACKAGES = {"cupy", "cupy_backends", "cupyx"}

# Each gives the error that has killed CUDA, or None. The backend adds one once it is loaded.
fault_probes: list[Callable[[], int | None]] = []


def lineage(value: object) -> frozenset[tuple[str, str]]:
    """The package and the name of the value's class, and of each base class."""
    kind: type = type(value)
    return _lineage(kind)


@functools.lru_cache(maxsize=1024)
def _lineage(kind: type) -> frozenset[tuple[str, str]]:
    return frozenset((str(c.__module__).partition(".")[0], c.__name__) for c in kind.__mro__)


def cuda_code(error: BaseException) -> int | None:
    """The CUDA error code behind an exception, or None if it is no CUDA error."""
    if isinstance(error, LaunchError):
        return error.code
    kinds = lineage(error)
    failure: Any = error
    if kinds & {("cupy_backends", "CUDARuntimeError"), ("cupy_backends", "CUDADriverError")}:
        return int(failure.status)
    if kinds & {("cupy", "OutOfMemoryError"), ("torch", "OutOfMemoryError")}:
        return codes.OUT_OF_MEMORY
    if ("numba", "CudaAPIError") in kinds:
        return _number(failure.code) or None
    if ("torch", "AcceleratorError") in kinds and hasattr(error, "error_code"):
        return int(failure.error_code)
    return _code_in_message(error, kinds)


def _code_in_message(error: BaseException, kinds: frozenset[tuple[str, str]]) -> int | None:
    message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    names, packages = {name for _, name in kinds}, {package for package, _ in kinds}
    if ("cuda", "CUDAError") in kinds or names & {"JaxRuntimeError", "XlaRuntimeError"}:
        code = messages.code_by_name(message)
    elif "torch" in packages or (type(error) is RuntimeError and "torch" in sys.modules):
        code = messages.code_by_words(message)
    elif packages & _MATH_PACKAGES:
        code = None
    else:
        return None
    if code is None and messages.hides_its_code(message):
        return next(filter(None, (probe() for probe in fault_probes)), None)
    return code


def _number(value: Any) -> int:
    """Of an integer, an enum, a handle of cuda-bindings or a ctypes value."""
    return int(getattr(value, "value", value) or 0)


class unless_dead:
    """Ends its block quietly if CUDA, asked by any library, answers with a fatal error."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return error is not None and cuda_code(error) in codes.FATAL


def is_compile_error(error: BaseException) -> bool:
    return ("cupy", "CompileException") in lineage(error)


def is_failure(error: BaseException) -> bool:
    """Whether it is a device's failure, as opposed to any other Python exception."""
    return isinstance(error, LaunchError) or cuda_code(error) is not None or is_compile_error(error)


def is_raw_kernel(value: object) -> bool:
    return type(value).__name__ == "RawKernel" and ("cupy", "RawKernel") in lineage(value)


def kernel_name(function: Any) -> str:
    if is_raw_kernel(function):
        return str(function.name)
    if ("numba", "_LaunchConfiguration") in lineage(function):  # kernel[grid, block]
        return kernel_name(function.dispatcher)
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    if not isinstance(name, str) and hasattr(function, "func"):  # functools.partial
        return kernel_name(function.func)
    return name if isinstance(name, str) else type(function).__name__


def is_gpu_array(value: object) -> bool:
    """Runs none of the value's code, nor that of a tensor's subclass or of a PyTorch mode."""
    kinds = lineage(value)
    if ("torch", "Tensor") in kinds:
        native = sys.modules["torch"]._C
        with native.DisableTorchFunction():
            return bool(native.TensorBase.is_cuda.__get__(value))
    return not kinds.isdisjoint(_GPU_DATA)


def is_stream(value: object) -> bool:
    """Looks at the type alone, so it runs none of the value's code."""
    kind: type = type(value)
    return is_stream_type(kind)


@functools.lru_cache(maxsize=1024)
def is_stream_type(kind: type) -> bool:
    if any("__cuda_stream__" in vars(base) for base in kind.__mro__):
        return True
    return bool(_lineage(kind) & {("cupy", "_BaseStream"), ("torch", "_CudaStreamBase")})


def stream_handle(stream: Any) -> int:
    for package, _ in lineage(stream):
        if package in _STREAM_HANDLES and hasattr(stream, _STREAM_HANDLES[package]):
            return int(getattr(stream, _STREAM_HANDLES[package]))
    protocol = stream.__cuda_stream__
    _version, handle = protocol() if callable(protocol) else protocol
    return _number(handle)
