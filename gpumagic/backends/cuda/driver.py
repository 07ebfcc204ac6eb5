"""The CUDA driver API through cuda-bindings, behind one status checker."""

import functools
import importlib
from typing import Any

from ...core import codes
from ...core.errors import LaunchError, UsageError
from ...core.notices import say_once
from ...core.undo import TemporaryChange, call_once
from . import detect, packages


@functools.cache
def api() -> Any:
    """Returns the bindings. Importing them starts no CUDA."""
    try:
        module = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise UsageError(
            f"GPU cells need NVIDIA's cuda-bindings. Run: {packages.bindings_command()}"
        ) from None
    installed = packages.version("cuda-bindings")
    if installed and (problem := packages.bindings_mismatch(installed)):
        raise UsageError(f"{problem}. Run: {packages.bindings_command()}, and restart Python.")
    if installed and (risk := packages.bindings_outdated(installed)):
        fix = f"Run: {packages.bindings_command()}, and restart Python."
        say_once("old bindings", f"{risk}. {fix}")
    return module


def ready() -> bool:
    """Whether CUDA has started, and cuda-bindings is there to ask about it."""
    return detect.cuda_started() and usable()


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
    """Makes a driver call, and returns its status and its last result."""
    answer = getattr(api(), function)(*args)
    return int(answer[0]), answer[-1]


def call(function: str, *args: object) -> Any:
    """Makes a driver call and returns its last result, or raises LaunchError."""
    code, result = attempt(function, *args)
    if code:
        raise failure(code)
    return result


def device_attribute(gpu: int, name: str) -> int:
    """Returns a GPU's attribute, such as MAX_THREADS_PER_BLOCK. It needs no context."""
    key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, call("cuDeviceGet", gpu)))


def function_attribute(function: int, name: str) -> int:
    """Returns a CUfunction's attribute, such as NUM_REGS. Its context must be current."""
    key = getattr(api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return int(call("cuFuncGetAttribute", key, function))


def finished(query: str, handle: int) -> bool:
    code, _ = attempt(query, handle)
    if code not in (0, codes.NOT_READY):
        raise failure(code)
    return code == 0


def capturing(stream: int) -> bool:
    """Whether a graph capture forbids using the stream. Asking does the capture no harm."""
    code, state = api().cuStreamIsCapturing(stream)
    if code and code != codes.CAPTURE_IMPLICIT:
        raise failure(int(code))
    return bool(code or state)


class relaxed(TemporaryChange):
    """A block in which this thread's calls leave other streams' captures alone."""

    def __init__(self) -> None:
        self._answers: list[Any] = []

    def _make(self) -> None:
        mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call_once(self._answers, api().cuThreadExchangeStreamCaptureMode, mode)
        code = int(self._answers[0][0])
        # The dead context may be another than the one that the block is about.
        if code and code not in codes.FATAL:
            raise failure(code)

    def _revert(self) -> None:
        if self._answers and not int(self._answers[0][0]):
            code, _ = attempt("cuThreadExchangeStreamCaptureMode", self._answers[0][-1])
            if code and code not in codes.FATAL:
                raise failure(code)
