"""The context managers that rewritten cells run in."""

from types import CodeType
from typing import Any

from IPython.display import display

from ..core.errors import LaunchError
from ..marks.sites import Site
from ..nan import switch as nan
from ..runtime import pending
from ..runtime.ordering import Ordering
from ..runtime.request import Request
from ..runtime.scope import Scope
from ..runtime.timing import Stopwatch
from ..session import session
from . import tracebacks


class CellGuard:
    """A scope whose errors look like a cell's."""

    def __init__(self, shell: Any, request: Request, code: CodeType) -> None:
        self._shell = shell
        self._scope = Scope(request, Site(session.running.cell, code.co_filename), Ordering(code))

    def __enter__(self) -> None:
        try:
            self._scope.__enter__()
        except BaseException as error:
            tracebacks.from_outside_the_body(error, self._shell)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope = self._scope
        try:
            scope.__exit__(kind, error, traceback)
        except BaseException as raised:
            tracebacks.from_outside_the_body(raised, self._shell)
            raise
        if (left := scope.left_running) is not None:
            if scope.stopwatch is not None:
                _show_time_later(self._shell, scope.stopwatch, left, scope.site.cell)
            pending.add(left)
        elif scope.stopwatch is not None and error is None:
            print(scope.stopwatch.text(just_waited=True))


def _show_time_later(shell: Any, watch: Stopwatch, left: pending.Pending, cell: int | None) -> None:
    def text() -> str:
        try:
            return watch.text()
        except (LaunchError, ValueError):
            return "No time: the work failed."

    if not hasattr(shell, "kernel"):  # a terminal cannot rewrite its output
        left.when_retired.append(lambda: print(f"In[{cell}]: {text()}"))
        return
    handle = display({"text/plain": "Running..."}, raw=True, display_id=True)
    # Twice, as some front ends take an update only while a cell runs.
    for callbacks in (left.when_ended, left.when_retired):
        callbacks.append(lambda: handle.update({"text/plain": text()}, raw=True))


class Unguarded:
    """The block around an unguarded cell, while --nan is on or an --async cell's work runs."""

    @staticmethod
    def is_needed() -> bool:
        return pending.exists() or bool(session.nan_users)

    def __init__(self, shell: Any, code: CodeType) -> None:
        self._shell = shell
        self._code = code

    def __enter__(self) -> None:
        if pending.exists():
            with tracebacks.plain_errors(self._shell):
                pending.check()
                Ordering(self._code).begin(())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            with tracebacks.plain_errors(self._shell):
                pending.check()
                nan.finish()
