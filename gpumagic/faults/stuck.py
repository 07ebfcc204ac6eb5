"""The notices for an interrupt that leaves GPU work running, or that a blocked call keeps out.

Python handles a signal only between bytecodes, but writes its number to the wake-up descriptor at
once. A thread reads it there.
"""

import contextlib
import contextvars
import os
import signal
import sys
import threading
import time
from types import FrameType

from ..core.device import DeviceType
from ..core.health import health
from ..core.notices import say
from ..marks import sources, stacks, stream_marks
from ..marks.sites import Site
from ..marks.stream_marks import StreamMarks
from ..session import session
from . import locating, message_stack, remedies

_PATIENCE = 0.5  # seconds


class _Listener:
    """The thread that reads the wake-up descriptor, and passes all on to the one before."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._earlier = -1
        self._cell = contextvars.copy_context()
        self._thread = threading.Thread(target=self._listen, name="gpumagic-signals", daemon=True)
        self._thread.start()

    def arm(self) -> None:
        self._cell = contextvars.copy_context()  # by which ipykernel places a thread's output
        with contextlib.suppress(ValueError):  # only the main thread may
            if (earlier := signal.set_wakeup_fd(self._writer)) != self._writer:
                self._earlier = earlier

    def close(self) -> None:
        with contextlib.suppress(ValueError, OSError):
            if (later := signal.set_wakeup_fd(self._earlier)) != self._writer:
                signal.set_wakeup_fd(later)
        with contextlib.suppress(OSError):
            os.write(self._writer, b"\0")  # a forked child may keep the pipe open
        self._thread.join(_PATIENCE)

    def _listen(self) -> None:
        while b"\0" not in (numbers := os.read(self._reader, 64)):
            if self._earlier != -1:
                with contextlib.suppress(OSError):
                    os.write(self._earlier, numbers)
            if signal.SIGINT in numbers and _unfinished():
                before = _position()
                time.sleep(_PATIENCE)
                if session.cell and before == _position() and (work := _unfinished()):
                    self._cell.run(say, _notice(work))
        os.close(self._reader)
        os.close(self._writer)


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _position() -> tuple[object, ...]:
    frame = _main_frame()
    return session.cell, frame and frame.f_code, frame and frame.f_lasti


def _unfinished() -> list[tuple[StreamMarks, Site]]:
    found = []
    for marks in stream_marks.all_marks():
        # A call that is still being made may block by itself, as Numba's does for a host array.
        site = marks.queued() or next(iter(marks.calls[:]), None) or marks.unfinished()
        if site and marks.device not in health.dead:
            found.append((marks, site))
    return found


def _notice(work: list[tuple[StreamMarks, Site]]) -> str:
    own = [
        each
        for each in stacks.walk(_main_frame(), follow=False).stack
        if not stacks.is_installed(each[0].co_filename)
    ]
    where = "".join(f" {sources.describe(sources.locate(*each))}" for each in own[:1])
    head = (
        f"{remedies.interrupt()} cannot break the call{where}\n"
        "It may be waiting for the GPU, which is still busy:"
    )
    return _about(head, work)


def say_what_goes_on() -> None:
    """Names the marked work that is still on a GPU, after Ctrl-C has broken a wait for it."""
    work = [each for each in _unfinished() if each[0].device.type is DeviceType.CUDA]
    if work := [(marks, site) for marks, site in work if marks.queued()]:
        say(_about("the wait has ended, but the GPU is still running:", work))


def _about(head: str, work: list[tuple[StreamMarks, Site]]) -> str:
    lines = []
    for marks, site in work:
        known = [] if site.is_older else message_stack.of_blame(locating.blame_of(site))
        lines += known or [f'earlier work on stream "{marks.name}" of {marks.device}']
    lines = [head, *(f"  {line}" for line in lines)]
    if session.namespace:
        calls = [site.call or site.coalesced for _, site in work]
        lines.append("If that work never ends, only a restart of the Jupyter kernel stops it.")
        lines.append(
            remedies.for_endless_work(all(each and each.can_look_inside for each in calls))
        )
    return "\n".join(lines)


def listen() -> None:
    """Starts the listener, in a notebook or a terminal. Give it to `session.once`."""
    if sys.platform != "win32" and session.shell is not None and not session.isolated:
        listener = _Listener()
        listener.arm()
        session.before_cell.append(listener.arm)
        session.undo.callback(listener.close)
