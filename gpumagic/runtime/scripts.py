"""`watch()`: what `%load_ext gpumagic` does about faults, for a script."""

import sys
import threading
from types import TracebackType

from ..core.errors import drop_own_frames
from ..faults import screens
from ..session import session
from ..watching import hooks


def watch(check: bool = False) -> None:
    """Watches every later GPU call, so that an uncaught fault prints the stack that queued it.

    Call it before making CuPy kernels. It starts no CUDA, imports no library, and never waits.
    With `check`, calls are checked as under --check, which does wait. Without it, checks that are
    on stay on.
    """
    hooks.turn(True)
    if check:
        hooks.check_everywhere(True)
    if session.shell is None:
        session.once(_report_uncaught)


def _report_uncaught() -> None:
    show, show_on_thread = sys.excepthook, threading.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if report := screens.in_place_of_traceback(error):
            print(report, file=sys.stderr)
        else:
            drop_own_frames(error)
            show(kind, error, error.__traceback__)

    def thread_hook(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value and (report := screens.in_place_of_traceback(failure.exc_value)):
            name = (failure.thread or threading.current_thread()).name
            print(f"Exception in thread {name}:\n{report}", file=sys.stderr)
        else:
            show_on_thread(failure)

    session.replace(sys, "excepthook", excepthook)
    session.replace(threading, "excepthook", thread_hook)
