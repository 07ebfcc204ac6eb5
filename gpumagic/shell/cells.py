"""What a rewritten cell does at run time."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any

from ..core.errors import Error
from ..faults import notebook, trail
from ..faults.sites import Site
from ..libraries import recognise
from ..runtime import activity
from ..runtime.scope import Scope, open_scopes
from . import header, tracebacks


class CellGuard:
    """A scope that publishes its run, and whose errors look like a cell's."""

    def __init__(self, shell: Any, text: str, frame: FrameType) -> None:
        self._shell = shell
        self._text = text
        self._frame: FrameType | None = frame

    def __enter__(self) -> None:
        frame, self._frame = self._frame, None
        assert frame is not None
        site = Site(notebook.running.cell, frame.f_code.co_filename)
        try:
            request = header.parse(self._text, self._shell.user_ns, frame.f_locals)
            self._scope = Scope(request, site, whole_device=True)
            self._scope.__enter__()
        except Error as error:
            raise tracebacks.frameless(error, self._shell).with_traceback(None) from error.__cause__
        streams = self._scope.streams
        self._run = activity.Run(site.cell, tuple((s.device, s.name) for s in streams))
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


class Cells:
    def __init__(self, shell: Any, kept: threading.local) -> None:
        self._shell = shell
        self._kept = kept

    def guard(self, line: str) -> CellGuard:
        return CellGuard(self._shell, line.removeprefix("%%device"), sys._getframe(1))

    def at(self, first: int, last: int, callee: str | None) -> None:
        """A statement begins."""
        if (open_trail := trail.current()) is None:
            return
        called = notebook.namespace.get(callee) if callee else None
        kernel = recognise.kernel_name(called) if recognise.is_raw_kernel(called) else None
        file = sys._getframe(1).f_code.co_filename
        open_trail.advance(Site(notebook.running.cell, file, (first, last), kernel))

    def show(self, value: object) -> None:
        """Displays inside the guard, and only if the work that made the value succeeded."""
        # IPython publishes the execution only after it has transformed the tree.
        result = self._shell.displayhook.exec_result
        if value is None or (result is not None and result.info.silent):
            return
        open_trail = trail.current()
        if open_trail is not None and open_scopes():
            statement = open_trail.statement
            open_scopes()[-1].wait()
            open_trail.advance(statement)
        sys.displayhook(value)

    def keep(self, value: object) -> None:
        """For the real magic, which returns the value."""
        self._kept.value = value
