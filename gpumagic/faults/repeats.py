"""Keeps the repeats of a fatal error off the screen, as from each CUDA object's destructor."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ..core import codes
from ..core.health import health
from ..libraries import recognise
from ..libraries.error_text import NO_CODE
from ..session import session
from . import history

ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], Any]


def is_repeat(error: BaseException | None) -> bool:
    """Whether it only repeats the fatal error, which has been reported."""
    if health.latest is None or error is None:
        return False
    code = recognise.cuda_code(error)
    return code is not None and (
        code in (health.latest.report.code, NO_CODE) or code in codes.FATAL
    )


def _is_silenced(error: BaseException | None) -> bool:
    """Whether a destructor's error is a repeat, or a fatal fault whose report is still to come."""
    if is_repeat(error):
        return True
    if error is None or recognise.cuda_code(error) not in codes.FATAL:
        return False
    health.is_in_doubt = True  # so that it is reported even if no call raises it
    return True


class Quiet:
    """An except hook that drops repeats. Cython passes a destructor's error to it too."""

    def __init__(self, hook: ExceptHook) -> None:
        self.hook: ExceptHook = hook.hook if isinstance(hook, Quiet) else hook

    def __call__(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        # A destructor at exit has no caller either, but its traceback begins in Cython.
        in_cython = traceback is not None and traceback.tb_frame.f_code.co_filename.endswith(".pyx")
        ends_the_program = sys._getframe().f_back is None and not (in_cython or sys.is_finalizing())
        if ends_the_program or not _is_silenced(error):
            self.hook(kind, error, traceback)


def silence_destructors() -> None:
    """Installs the hooks that do so. Give it to `session.once`."""
    previous = sys.unraisablehook

    def unraisablehook(unraisable: Any) -> None:
        if _is_silenced(unraisable.exc_value):
            history.count_repeat(again_in_sight=False)
        else:
            previous(unraisable)

    session.replace(sys, "unraisablehook", unraisablehook)
    session.replace(sys, "excepthook", Quiet(sys.excepthook))
    if session.shell is not None:  # it puts its own hook in place for each cell
        session.replace(session.shell, "excepthook", Quiet(session.shell.excepthook))
