"""CUDA's error codes in an exception's text, for libraries that keep no number."""

from __future__ import annotations

import re

from ..core import codes

# What CUDA prints for each code.
_WORDS = {
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    9: "invalid configuration argument",
    35: "CUDA driver version is insufficient",
    46: "CUDA-capable device(s) is/are busy or unavailable",
    98: "invalid device function",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    201: "invalid device context",
    209: "no kernel image is available",
    214: "uncorrectable ECC error",
    220: "uncorrectable NVLink error",
    222: "the provided PTX was compiled with an unsupported",
    400: "invalid resource handle",
    700: "an illegal memory access was encountered",
    701: "too many resources requested for launch",
    702: "the launch timed out",
    710: "device-side assert triggered",
    714: "hardware stack error",
    715: "an illegal instruction was encountered",
    716: "misaligned address",
    717: "operation not supported on global/shared address space",
    718: "invalid program counter",
    719: "unspecified launch failure",
    801: "operation not supported",
    900: "operation not permitted when stream is capturing",
    901: "operation failed due to a previous error during capture",
    906: "operation would make the legacy stream depend",
    999: "unknown error",
}
# For cuBLAS and its kin, which report a status of their own also when the context is dead.
NO_CODE = 0
_OWN_STATUS = r"\bCU(?:(?:BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS|FFT)_[A-Z]|^CUDA (?:driver )?error: "


def _text(error: BaseException) -> str:
    return error.args[0] if error.args and isinstance(error.args[0], str) else ""


def code_by_name(error: BaseException) -> int | None:
    """For a message that holds a name such as CUDA_ERROR_ILLEGAL_ADDRESS."""
    if not (found := re.search(r"\bCUDA_ERROR_(\w+)", _text(error))):
        return own_status(error)
    return codes.number_of(found[0])


def code_by_words(error: BaseException, prefix: str) -> int | None:
    """For a message in which CUDA's own words follow the prefix."""
    found = re.match(f"{prefix}(.*)", _text(error))
    matches = (code for code, words in _WORDS.items() if found and found[1].startswith(words))
    return next(matches, None) or own_status(error)


def own_status(error: BaseException) -> int | None:
    return NO_CODE if re.search(_OWN_STATUS, _text(error)) else None
