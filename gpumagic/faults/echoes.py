"""After a fatal fault, each CUDA object's destructor fails too. Those errors are only counted."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ..core import codes
from ..libraries import recognise
from . import history

ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], Any]


def is_echo(error: BaseException | None) -> bool:
    """Whether it only repeats the fatal error, which has been reported."""
    first = history.fatal()
    if first is None or error is None:
        return False
    code = recognise.cuda_code(error)
    return code is not None and (code == first.code or code in codes.FATAL)


class Quiet:
    """Cython passes a destructor's error to the except hook as well as to the unraisable one."""

    def __init__(self, hook: ExceptHook) -> None:
        self._hook: ExceptHook = hook._hook if isinstance(hook, Quiet) else hook

    def __call__(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        ends_the_program = sys._getframe().f_back is None and not sys.is_finalizing()
        if ends_the_program or not is_echo(error):
            self._hook(kind, error, traceback)


def silence_destructors() -> None:
    previous = sys.unraisablehook

    def unraisablehook(unraisable: Any) -> None:
        if is_echo(unraisable.exc_value):
            history.count_echo(again_in_sight=False)
        else:
            previous(unraisable)

    sys.unraisablehook = unraisablehook
    sys.excepthook = Quiet(sys.excepthook)
