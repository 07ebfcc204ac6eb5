"""Reads a CUDA error code from an exception's text, for libraries that keep no number."""

from __future__ import annotations

import re
import sys

# The code, the driver's name without CUDA_ERROR_, and the words that CUDA prints for it.
_STATUSES = (
    (1, "INVALID_VALUE", "invalid argument"),
    (2, "OUT_OF_MEMORY", "out of memory"),
    (3, "NOT_INITIALIZED", "initialization error"),
    (9, "", "invalid configuration argument"),
    (35, "", "CUDA driver version is insufficient"),
    (46, "DEVICE_UNAVAILABLE", "CUDA-capable device(s) is/are busy or unavailable"),
    (98, "", "invalid device function"),
    (100, "NO_DEVICE", "no CUDA-capable device is detected"),
    (101, "INVALID_DEVICE", "invalid device ordinal"),
    (201, "INVALID_CONTEXT", "invalid device context"),
    (209, "NO_BINARY_FOR_GPU", "no kernel image is available"),
    (214, "ECC_UNCORRECTABLE", "uncorrectable ECC error"),
    (220, "NVLINK_UNCORRECTABLE", "uncorrectable NVLink error"),
    (222, "UNSUPPORTED_PTX_VERSION", "the provided PTX was compiled with an unsupported"),
    (400, "INVALID_HANDLE", "invalid resource handle"),
    (700, "ILLEGAL_ADDRESS", "an illegal memory access was encountered"),
    (701, "LAUNCH_OUT_OF_RESOURCES", "too many resources requested for launch"),
    (702, "LAUNCH_TIMEOUT", "the launch timed out"),
    (710, "ASSERT", "device-side assert triggered"),
    (714, "HARDWARE_STACK_ERROR", "hardware stack error"),
    (715, "ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"),
    (716, "MISALIGNED_ADDRESS", "misaligned address"),
    (717, "INVALID_ADDRESS_SPACE", "operation not supported on global/shared address space"),
    (718, "INVALID_PC", "invalid program counter"),
    (719, "LAUNCH_FAILED", "unspecified launch failure"),
    (801, "NOT_SUPPORTED", "operation not supported"),
    (900, "STREAM_CAPTURE_UNSUPPORTED", "operation not permitted when stream is capturing"),
    (901, "STREAM_CAPTURE_INVALIDATED", "operation failed due to a previous error during capture"),
    (906, "STREAM_CAPTURE_IMPLICIT", "operation would make the legacy stream depend"),
    (999, "UNKNOWN", "unknown error"),
)


def code_by_name(message: str) -> int | None:
    """For a message that holds a name such as CUDA_ERROR_ILLEGAL_ADDRESS."""
    if not (found := re.search(r"\bCUDA_ERROR_(\w+)", message)):
        return None
    results = getattr(sys.modules.get("cuda.bindings.driver"), "CUresult", None)
    if (result := getattr(results, found[0], None)) is not None:
        return int(result)
    return next((code for code, name, _ in _STATUSES if name == found[1]), None)


def code_by_words(message: str) -> int | None:
    """For a message that begins as PyTorch's do."""
    if not (found := re.match(r"CUDA (?:driver )?error: (.*)", message)):
        return None
    return next((code for code, _, words in _STATUSES if found[1].startswith(words)), None)


def hides_its_code(message: str) -> bool:
    """cuBLAS and its kin report a status of their own, also when the cause is a dead context."""
    kin = r"\bCU(?:(?:BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS|FFT)_[A-Z]|^CUDA (?:driver )?error: "
    return re.search(kin, message) is not None
