"""`watch()`: what `%load_ext gpumagic` does about faults, for a script."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from types import TracebackType
from typing import Any

from ..backends.cuda import detect
from ..core import bugs, ranks
from ..core.errors import drop_own_frames
from ..core.health import health
from ..core.notices import say
from ..faults import message_stack, screen, uncaught, unreported
from ..libraries.imports import when_imported
from ..nan import switch
from ..session import session
from ..watching import hooks

# The classes in which pools send a task's exception back.
_SENT_ERRORS = {
    "multiprocessing.pool": "ExceptionWithTraceback",
    "concurrent.futures.process": "_ExceptionWithTraceback",
}


def watch(check: bool = False, nan: bool = False, races: bool = False) -> None:
    """Watches every later GPU call, so that an uncaught fault prints the stack that queued it.

    Call it before making CuPy kernels. It starts no CUDA, imports no library, and never waits.
    With `check`, calls are checked as under --check, which does wait, and with `races`, as under
    --races. With `nan`, this thread's PyTorch operations are followed as under --nan.
    Whatever is on already stays on.
    """
    hooks.turn(True)
    if check:
        hooks.check_everywhere(True)
    if races:
        hooks.races_everywhere(True)
    if nan:
        switch.turn(session, True)
    if session.shell is None:
        ranks.in_a_script = True
        session.once(_report_uncaught)
        session.once(_report_at_exit)


def report_when_threads_end() -> None:
    """Makes a forked child report a fault. multiprocessing runs only its threads' exit handlers."""
    with contextlib.suppress(RuntimeError):  # the parent had begun to exit
        threading._register_atexit(_report_caught)  # type: ignore[attr-defined]


def _at_exit() -> None:
    _report_caught()
    # Dynamo complains if its code is freed only after its own modules have been.
    if calls := sys.modules.get("gpumagic.watching.calls"):
        calls.forget_stacks()


def _report_at_exit() -> None:
    atexit.register(_at_exit)
    session.undo.callback(atexit.unregister, _at_exit)
    for module, name in _SENT_ERRORS.items():
        when_imported(module, functools.partial(_report_before_sending, name))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=detect.cuda_started, after_in_child=report_when_threads_end)


def _report_before_sending(name: str, module: Any) -> None:
    """Makes a pool's worker report as its task fails, since the pool may kill it later."""
    if (wrapper := getattr(module, name, None)) is None:
        return
    original = wrapper.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _report_caught()
        original(self, *args, **kwargs)

    session.replace(wrapper, "__init__", __init__)


def _report_caught() -> None:
    """Reports a fatal fault that the program has caught, or that no call has raised."""
    if session.shell is None and detect.started_here():
        with bugs.contained("a fault may have gone unreported"):
            unreported.query_gpus()
            health.take_unreported()
            if (death := health.latest) and not death.is_shown:
                death.is_shown = True
                say(f"this process had a fatal GPU fault: {message_stack.text(death.report)}")


def _screen_text(error: BaseException | None) -> str | None:
    found = None if error is None else uncaught.screen_for(error)
    return None if found is None else screen.render(found, screen.style_of(None))


def _report_uncaught() -> None:
    show, show_on_thread = sys.excepthook, threading.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if text := _screen_text(error):
            print(text, file=sys.stderr)
        else:
            drop_own_frames(error)
            show(kind, error, error.__traceback__)

    def thread_hook(failure: threading.ExceptHookArgs) -> None:
        if text := _screen_text(failure.exc_value):
            name = (failure.thread or threading.current_thread()).name
            print(f"Exception in thread {name}:\n{text}", file=sys.stderr)
        else:
            show_on_thread(failure)

    session.replace(sys, "excepthook", excepthook)
    session.replace(threading, "excepthook", thread_hook)
