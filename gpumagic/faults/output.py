"""What kernels print: `printf` goes to the cell that launched it, and asserts to the report.

The driver writes both to the process's file descriptors. ipykernel forwards those from a thread
of its own, too late for the cell, and a failed assert comes once for each GPU thread.
"""

import codecs
import contextlib
import contextvars
import ctypes
import functools
import os
import select
import sys
import threading
from collections.abc import Callable
from typing import TextIO

from ..session import session
from . import failed_asserts

if sys.platform != "win32":
    import fcntl

_LONGEST_JOIN = 0.2  # seconds
_PIPE_SIZE = 1 << 20  # a writer that holds the GIL must not fill it

_lock = threading.RLock()


class _Tap:
    """A pipe in place of a file descriptor. It stays open for the children that inherited it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        self._original = os.dup(descriptor)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._partial = ""
        self._deliver: Callable[[str], object] = self._pass_on
        self.users: dict[object, Callable[[str], object]] = {}  # the newest gets the text
        self._thread = threading.Thread(target=self._pump, name="gpumagic-output", daemon=True)
        self._thread.start()
        session.undo.callback(self._close)

    def _close(self) -> None:
        """Removes the tap. Its thread ends with the last child that has the pipe."""
        if _taps.get(self._descriptor) is self:  # and not in a forked child
            for user in list(self.users):
                detach(user)
            del _taps[self._descriptor]
            os.close(self._writer)
            self._thread.join(_LONGEST_JOIN)

    def attach(self, user: object, deliver: Callable[[str], object] | None) -> None:
        first = not self.users
        if first and not os.path.sameopenfile(self._descriptor, self._writer):
            os.dup2(self._descriptor, self._original, inheritable=False)
        if deliver is None:  # passing the text on comes last, so a cell keeps getting its own
            self.users = {user: self._pass_on, **self.users}
        else:
            self.users[user] = deliver
        self._deliver = deliver or next(reversed(self.users.values()))
        if first:
            os.dup2(self._writer, self._descriptor)

    def detach(self, user: object) -> None:
        # A redirection that the user made in the meantime stays.
        if list(self.users) == [user] and os.path.sameopenfile(self._descriptor, self._writer):
            os.dup2(self._original, self._descriptor)
        self.finish()
        self.users.pop(user, None)
        self._deliver = next(reversed(self.users.values()), self._deliver)

    def _pass_on(self, text: str) -> None:
        os.write(self._original, text.encode())

    def _pump(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        while poller.poll()[0][1] & select.POLLIN:
            self.drain()
        os.close(self._reader)
        os.close(self._original)

    def drain(self) -> None:
        with _lock, contextlib.suppress(OSError, ValueError):
            text = self._decode(os.read(self._reader, _PIPE_SIZE))
            text, self._partial = failed_asserts.fold(self._descriptor, self._partial + text)
            if text:
                self._deliver(text)

    def finish(self) -> None:
        """Delivers all that has come, even an unfinished line that might have been an assert."""
        with _lock:
            self.drain()
            if self._partial:
                text, self._partial = self._partial, ""
                self._deliver(text)


_taps: dict[int, _Tap] = {}


@functools.cache
def _c_flush() -> Callable[[None], object]:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush


def flush() -> None:
    """Delivers all that C code has printed so far."""
    _c_flush()(None)
    for tap in list(_taps.values()):
        tap.drain()


def in_notebook() -> bool:
    """Whether `sys.stdout` goes to a notebook, and so never to the descriptors."""
    return session.isolated or getattr(sys.stdout, "_original_stdstream_copy", None) is not None


def attach(user: object) -> None:
    """Taps C code's output for a user. Outside a notebook only stderr is tapped, and passed on."""
    if sys.platform == "win32":
        return
    targets: dict[int, Callable[[str], object] | None] = {2: None}
    if in_notebook():
        # The context tells ipykernel which cell the pump's writes belong to.
        context, out, err = contextvars.copy_context(), sys.stdout, sys.stderr
        targets = {
            1: lambda text: context.run(out.write, text),
            2: lambda text: context.run(err.write, text),
        }
    _attach(user, targets)


def _attach(user: object, targets: dict[int, Callable[[str], object] | None]) -> None:
    with _lock, contextlib.suppress(OSError):
        for descriptor, deliver in targets.items():
            if descriptor not in _taps:
                _taps[descriptor] = _Tap(descriptor)
            _taps[descriptor].attach(user, deliver)


def detach(user: object) -> None:
    _c_flush()(None)
    with _lock:
        for tap in _taps.values():
            tap.detach(user)
    if not any(tap.users for tap in _taps.values()):
        _print_asserts()


def _print_asserts() -> None:
    """Prints the failed asserts that no report wanted."""
    for line in take_asserts() if failed_asserts.waiting() else ():
        print(line, file=sys.stderr)


def _end_cell() -> None:
    """Shows what the taps have kept back during an unguarded cell."""
    if failed_asserts.waiting():
        _c_flush()(None)  # C's buffer may hold the rest of their lines
    for tap in list(_taps.values()):
        tap.finish()
    _print_asserts()


def fold_asserts() -> None:
    """Takes failed asserts out of unguarded cells' output too. Give it to `session.once`."""
    if sys.platform == "win32" or session.shell is None or session.isolated:
        return
    session.after_cell.append(_end_cell)
    if in_notebook():  # ipykernel has pipes there anyway
        _attach(session, {1: None, 2: None})
        return
    # A terminal's stdout stays as it is, since pagers and editors need it to be a terminal.
    terminal = _Terminal()
    session.before_cell.append(terminal.tap)
    session.after_cell.append(terminal.restore)
    session.undo.callback(terminal.restore)
    if session.cell is not None:
        terminal.tap()


class _Terminal:
    """A terminal's stderr, tapped while a cell runs. Python's own text goes past the tap."""

    def __init__(self) -> None:
        self._direct: TextIO | None = None  # never closed, since a logger may keep it

    def tap(self) -> None:
        self.restore()  # an interrupt may have cut the last one short
        if sys.stderr is sys.__stderr__ and os.isatty(2):
            self._direct = sys.stderr = self._direct or os.fdopen(os.dup(2), "w", buffering=1)
        _attach(self, {2: None})

    def restore(self) -> None:
        detach(self)
        if sys.stderr is self._direct:
            sys.stderr = sys.__stderr__


def take_asserts() -> list[str]:
    """Returns a line for each assert that has failed since the last call."""
    with _lock:
        return failed_asserts.take()


def _forget_taps() -> None:
    global _lock
    _lock = threading.RLock()
    _taps.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_taps)
