"""The frame whose `with` statement enters a guard, and whether it is past leaving it."""

import gc
import opcode
import sys
from types import FrameType

_BEFORE_WITH = opcode.opmap.get("BEFORE_WITH")
_LOAD_SPECIAL = opcode.opmap.get("LOAD_SPECIAL")  # from Python 3.14, just before the call


def entering_frame(caller: FrameType | None) -> FrameType | None:
    """Returns the frame whose `with` statement is calling `__enter__`.

    It is None for a call by hand, as ExitStack makes: nobody knows when that block ends.
    """
    while caller is not None:
        code, at = caller.f_code.co_code, caller.f_lasti
        if code[at] == _BEFORE_WITH or code[at - 2] == _LOAD_SPECIAL:
            return caller
        own = caller.f_globals.get("__name__", "").startswith("gpumagic.")
        caller = caller.f_back if own and caller.f_code.co_name == "__enter__" else None
    return None


def has_ended(frame: FrameType | None) -> bool:
    """Whether the frame has ended, and so is neither running nor suspended."""
    # CPython hands a frame to the collector at its end.
    return frame is not None and gc.is_tracked(frame) and not gc.is_tracked(sys._getframe())
