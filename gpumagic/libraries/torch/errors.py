"""Recognises PyTorch's errors, and reads their CUDA codes."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from ...core import codes
from .. import error_text
from ..library import Errors, Mistake, lineage
from . import operations

_MISTAKES = {
    Mistake.MIXED_DEVICES: r"tensors to be on the same device|on the same device as the indexed"
    r"|module must have its parameters and buffers on device"
    r"|Input type \(torch\.(cuda\..* \(torch\.[A-Z]|[A-Z].* \(torch\.cuda)",
    Mistake.FORK: r"(?s)CUDA in forked subprocess|in DataLoader worker.*initialization error",
}


@functools.cache
def _shared_runtime(version: str | None) -> Any:
    """Returns the CUDA runtime that PyTorch has loaded, or None. It loads none itself."""
    try:
        return ctypes.CDLL(f"libcudart.so.{str(version).partition('.')[0]}", os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows has no such flag
        return None


class PyTorchErrors(Errors):
    """How PyTorch's errors are recognised."""

    def last_error(self, module: Any) -> int | None:
        if module.cuda.is_initialized() and (runtime := _shared_runtime(module.version.cuda)):
            return int(runtime.cudaPeekAtLastError())
        return None

    def assert_cause(self, names: Sequence[str], text: str) -> str | None:
        return operations.assert_cause(names, text)

    def error_code(self, error: Any) -> int | None:
        if "torch.OutOfMemoryError" in lineage(error):
            return codes.OUT_OF_MEMORY
        if "torch.AcceleratorError" in lineage(error) and hasattr(error, "error_code"):
            return int(error.error_code)
        prefix = "CUDA (?:driver )?error: "
        return error_text.code_by_words(error, prefix) if "torch" in sys.modules else None

    def danger_after_a_fault(self) -> str | None:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return None
        return "torch.save of a GPU tensor would fail now, and corrupt the file that it saves to."

    def mistake(self, error: Any) -> Mistake | None:
        if type(error) is AssertionError:  # a test's may quote any of the other words
            is_cpu_build = error.args == ("Torch not compiled with CUDA enabled",)
            return Mistake.CPU_BUILD if is_cpu_build else None
        text = str(error)
        return next((name for name, words in _MISTAKES.items() if re.search(words, text)), None)
