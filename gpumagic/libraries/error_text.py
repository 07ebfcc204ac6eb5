"""CUDA's error codes in an exception's text, for libraries that keep no number."""

import re

from ..core import codes

# For cuBLAS and its kin, which report a status of their own also when the context is dead.
NO_CODE = 0
_OWN_STATUS = r"\bCU(?:(?:BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS|FFT)_[A-Z]|^CUDA (?:driver )?error: "


def _text(error: BaseException) -> str:
    return error.args[0] if error.args and isinstance(error.args[0], str) else ""


def code_by_name(error: BaseException) -> int | None:
    """Returns the code of a message that holds a name such as CUDA_ERROR_ILLEGAL_ADDRESS."""
    if not (found := re.search(r"\bCUDA_ERROR_(\w+)", _text(error))):
        return own_status(error)
    return codes.number_of(found[0])


def code_by_words(error: BaseException, prefix: str) -> int | None:
    """Returns the code of a message in which CUDA's own words follow the prefix."""
    found = re.match(f"{prefix}(.*)", _text(error))
    return (codes.number_of(found[1]) if found else None) or own_status(error)


def own_status(error: BaseException) -> int | None:
    return NO_CODE if re.search(_OWN_STATUS, _text(error)) else None
