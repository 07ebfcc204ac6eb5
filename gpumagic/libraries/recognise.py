"""Reads the libraries' objects by their types' names, so that none has to be imported."""

from __future__ import annotations

import functools
from typing import Any

OUT_OF_MEMORY = 2

_STREAM_HANDLES = {"cupy": "ptr", "torch": "cuda_stream"}


def lineage(value: object) -> frozenset[tuple[str, str]]:
    """The package and the name of the value's class, and of each base class."""
    kind: type = type(value)
    return _lineage(kind)


@functools.lru_cache(maxsize=1024)
def _lineage(kind: type) -> frozenset[tuple[str, str]]:
    return frozenset((str(c.__module__).partition(".")[0], c.__name__) for c in kind.__mro__)


def cuda_code(error: BaseException) -> int | None:
    """The CUDA error code behind a library's exception, or None if it is no CUDA error."""
    kinds = lineage(error)
    failure: Any = error
    if kinds & {("cupy_backends", "CUDARuntimeError"), ("cupy_backends", "CUDADriverError")}:
        return int(failure.status)
    if kinds & {("cupy", "OutOfMemoryError"), ("torch", "OutOfMemoryError")}:
        return OUT_OF_MEMORY
    return None


def is_compile_error(error: BaseException) -> bool:
    return ("cupy", "CompileException") in lineage(error)


def is_raw_kernel(value: object) -> bool:
    return type(value).__name__ == "RawKernel" and ("cupy", "RawKernel") in lineage(value)


def kernel_name(function: Any) -> str:
    if is_raw_kernel(function):
        return str(function.name)
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    if not isinstance(name, str) and hasattr(function, "func"):  # functools.partial
        return kernel_name(function.func)
    return name if isinstance(name, str) else type(function).__name__


def is_gpu_array(value: object) -> bool:
    return ("cupy", "_ndarray_base") in lineage(value)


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
    return int(handle)
