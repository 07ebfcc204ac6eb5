"""What a rewritten cell does at run time."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from ..core.errors import Error, UsageError
from ..faults import notebook, trail
from ..faults.sites import Site
from ..libraries import recognise
from ..runtime import activity
from ..runtime.request import Request
from ..runtime.scope import Scope, open_scopes
from . import header, tracebacks
from .hold import Hold

_WIDEST_VALUE = 40


class CellGuard:
    """A scope that publishes its run, and whose errors look like a cell's."""

    def __init__(self, shell: Any, request: Request, file: str) -> None:
        self._shell = shell
        self._scope = Scope(request, Site(notebook.running.cell, file), whole_device=True)

    def __enter__(self) -> None:
        try:
            self._scope.__enter__()
        except Error as error:
            tracebacks.frameless(error, self._shell).__traceback__ = None
            raise
        streams = tuple((stream.device, stream.name) for stream in self._scope.streams)
        self._run = activity.Run(self._scope.site.cell, streams)
        activity.runs.append(self._run)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = True
        try:
            self._scope.__exit__(kind, error, traceback)
            failed = error is not None
        except BaseException as raised:
            if isinstance(raised, Error):
                tracebacks.frameless(raised, self._shell)
            raised.__traceback__ = None
            raise
        finally:
            self._run.finish(failed)
        if error is not None:
            if isinstance(error, Error | KeyboardInterrupt):
                tracebacks.drop_own_frames(error)
            tracebacks.show_notes(error, self._shell)


class _Running(threading.local):
    def __init__(self) -> None:
        self.laps: dict[tuple[str, int], tuple[int, int, str]] = {}
        self.value: object = None


class Cells:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._running = _Running()
        self.hold = Hold()

    def guard(self, line: str, deep: bool) -> CellGuard:
        """`deep` says whether the statements inside blocks were marked too."""
        frame = sys._getframe(1)
        try:
            request = header.parse(line[len("%%device") :], self._shell.user_ns, frame.f_locals)
            if (request.trace or request.step) and not deep:
                raise UsageError("Write --trace or --step in the header itself, not in a variable.")
        except Error as error:
            tracebacks.frameless(error, self._shell).__traceback__ = None
            raise
        return CellGuard(self._shell, request, frame.f_code.co_filename)

    def implicit(self) -> contextlib.AbstractContextManager[None]:
        """The guard of a cell that has no header."""
        if self.hold.request is None:
            return contextlib.nullcontext()
        return CellGuard(self._shell, self.hold.request, sys._getframe(1).f_code.co_filename)

    def held(self) -> str | None:
        """The header of a cell that has none."""
        request = self.hold.request
        return request and ("--trace" if request.trace or request.step else "")

    def at(self, first: int, last: int, callee: str | None, loops: tuple[int, ...]) -> None:
        """A statement begins, inside the loops at those lines."""
        if (open_trail := trail.current()) is None:
            return
        called = notebook.namespace.get(callee) if callee else None
        kernel = recognise.kernel_name(called) if recognise.is_raw_kernel(called) else None
        file = sys._getframe(1).f_code.co_filename
        laps = tuple(self._running.laps[file, line] for line in loops) if loops else ()
        open_trail.advance(Site(notebook.running.cell, file, (first, last), kernel, (), None, laps))

    def loop(self, line: int) -> None:
        self._running.laps[sys._getframe(1).f_code.co_filename, line] = line, -1, ""

    def lap(self, line: int, name: str | None, value: object) -> None:
        key = sys._getframe(1).f_code.co_filename, line
        plain = type(value) in (float, str, bool) or (type(value) is int and abs(value) < 10**18)
        text = f"{name} = {value!r:.{_WIDEST_VALUE}}" if plain else ""
        self._running.laps[key] = line, self._running.laps[key][1] + 1, text

    def show(self, value: object) -> None:
        """Displays inside the guard, and only if the work that made the value succeeded."""
        # IPython publishes the execution only after it has transformed the tree.
        result = self._shell.displayhook.exec_result
        if value is None or (result is not None and result.info.silent):
            return
        open_trail = trail.current()
        if open_trail is not None and open_scopes():
            statement = open_trail.statement
            try:
                open_scopes()[-1].wait()
            except Error as error:
                tracebacks.frameless(error, self._shell)
                raise
            open_trail.advance(statement)
        sys.displayhook(value)

    def keep(self, value: object) -> None:
        """For the real magic, which returns the value."""
        self._running.value = value

    def take_kept(self) -> object:
        value, self._running.value = self._running.value, None
        return value

    def after_cell(self) -> None:
        self._running.laps.clear()
        self.hold.after_cell()
