"""CUDA's error codes in an exception's text, for libraries that keep no number."""

import re

from ..core import codes
from .library import Mistake

# For cuBLAS and its kin, which report a status of their own also when the context is dead.
NO_CODE = 0
_OWN_STATUS = r"\bCU(?:(?:BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS|FFT)_[A-Z]|^CUDA (?:driver )?error: "
_ABOUT_CUDA = re.compile(r"CUDA|RMM failure|\bcuda[A-Z ]|\bcu[A-Z]\w+ failed")
_NO_MEMORY = re.compile(r"cudaErrorMemoryAllocation|out_of_memory: (CUDA|RMM)")
# Those for which a report can say more than the words do.
_EXPLAINED = (codes.OUT_OF_MEMORY, codes.PTX_TOO_NEW, codes.NO_BINARY)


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


def code_in_any_words(error: BaseException) -> int | None:
    """Returns the code of CUDA's own words in an exception of any class.

    A message alone does not prove that CUDA has died. So a fatal fault's gives NO_CODE, which makes
    gpumagic query the GPU.
    """
    text = " ".join(each for each in error.args if isinstance(each, str))
    if isinstance(error, AssertionError) or not _ABOUT_CUDA.search(text):  # a test may quote them
        return None
    found = codes.mentioned_in(text) | ({codes.OUT_OF_MEMORY} if _NO_MEMORY.search(text) else set())
    if found & codes.FATAL or re.search(_OWN_STATUS, text):
        return NO_CODE
    return next((code for code in _EXPLAINED if code in found), None)


def own_status(error: BaseException) -> int | None:
    return NO_CODE if re.search(_OWN_STATUS, _text(error)) else None


def too_much_shared(error: BaseException) -> Mistake | None:
    """Returns the mistake if the assembler has refused a kernel's shared memory."""
    if isinstance(error, AssertionError) or "uses too much shared data" not in str(error):
        return None
    return Mistake.SHARED_MEMORY
