"""The CUDA driver API through cuda-bindings, behind one status checker."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from ..core.errors import LaunchError, UsageError
from . import codes, packages


@functools.cache
def api() -> Any:
    """The bindings. Importing them starts no CUDA."""
    try:
        module = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise UsageError(
            f"GPU cells need NVIDIA's cuda-bindings. Run: {packages.bindings_command()}"
        ) from None
    installed = packages.version("cuda-bindings")
    if installed and (problem := packages.bindings_mismatch(installed)):
        raise UsageError(f"{problem}. Run: {packages.bindings_command()}, and restart the kernel.")
    return module


@functools.cache
def usable() -> bool:
    try:
        api()
    except UsageError:
        return False
    return True


def failure(code: int) -> LaunchError:
    return LaunchError(codes.headline(code), code=code, sticky=code in codes.FATAL)


def attempt(function: str, *args: object) -> tuple[int, Any]:
    """The status and the last result."""
    answer = getattr(api(), function)(*args)
    return int(answer[0]), answer[-1]


def call(function: str, *args: object) -> Any:
    """The last result. Raises LaunchError for any status but success."""
    code, result = attempt(function, *args)
    if code:
        raise failure(code)
    return result


def finished(query: str, handle: int) -> bool:
    code, _ = attempt(query, handle)
    if code not in (0, codes.NOT_READY):
        raise failure(code)
    return code == 0


def capturing(stream: int) -> bool:
    """Whether a graph capture forbids using the stream. Asking does the capture no harm."""
    code, state = attempt("cuStreamIsCapturing", stream)
    if code not in (0, codes.CAPTURE_IMPLICIT):
        raise failure(code)
    return bool(code or int(state))


def relax_thread() -> Any:
    """Lets this thread's calls leave other streams' captures alone. Returns the old mode."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    return call("cuThreadExchangeStreamCaptureMode", relaxed)


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    before = relax_thread()
    try:
        yield
    finally:
        attempt("cuThreadExchangeStreamCaptureMode", before)
