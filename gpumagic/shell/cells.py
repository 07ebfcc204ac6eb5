"""What a rewritten cell does at run time."""

import ast
import contextlib
import linecache
import sys
import threading
from types import FrameType
from typing import Any

from ..core.errors import Error, UsageError, is_rendered
from ..faults.explain import explain
from ..libraries import recognise
from ..libraries.cupy import is_raw_kernel
from ..libraries.cupy.kernels import is_watched
from ..marks import sources, tracker
from ..marks.sites import Site
from ..runtime import pending
from ..runtime.request import Request
from ..runtime.scope import close_leaked, open_scopes
from ..session import session
from ..watching import hooks
from . import header, tracebacks
from .cell_guard import CellGuard, Unguarded
from .default_header import DefaultHeader
from .statements import ONLY_LAUNCHES

_WIDEST_VALUE = 40
_MOST_HEADERS = 100


def _as_written(file: str, first: int, last: int, code: str) -> str:
    """Returns the lines with their numbers and comments if they are that code, and else the code.

    A form feed shifts them.
    """
    lines = linecache.getlines(file)
    above = [sources.as_typed(line).removeprefix("# ") for line in lines[: first - 1]]
    text = "".join([*(f"# {line}" for line in above), *lines[first - 1 : last]])
    with contextlib.suppress(SyntaxError):
        if ast.unparse(ast.parse(text)) == code:
            return text
    semicolon = ";" if "".join(lines).rstrip().endswith(";") else ""
    return "#\n" * (first - 1) + code + semicolon


def _note_header(text: str) -> None:
    session.headers[session.running.cell] = text
    if len(session.headers) > _MOST_HEADERS:
        session.headers.pop(next(iter(session.headers)), None)


class _Running(threading.local):
    def __init__(self) -> None:
        self.laps: dict[tuple[str, int], tuple[int, int, str]] = {}
        self.value: object = None


class Cells:
    """The functions that rewritten cells call."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._running = _Running()
        self.default_header = DefaultHeader()

    def guard(self, given: tuple[str, bool]) -> CellGuard:
        """Returns a cell's guard, given its header and whether statements in blocks are marked."""
        line, deep = given
        frame = sys._getframe(1)
        try:
            request = self._parse(line, frame)
            if request.isolate or ((request.trace or request.step) and not deep):
                raise UsageError(
                    "Write --trace, --step or --isolate in the header, not in a variable."
                )
        except Error as error:
            tracebacks.from_outside_the_body(error, self._shell)
            raise
        if not request.races:  # a cell's own header wins
            hooks.turn_checks(self.default_header, False)
        _note_header(line)
        return CellGuard(self._shell, request, frame.f_code)

    def implicit(self) -> contextlib.AbstractContextManager[None]:
        """Returns the guard of a cell that has no header."""
        code = sys._getframe(1).f_code
        if self.default_header.request is not None:
            _note_header(self.default_header.describe())
            return CellGuard(self._shell, self.default_header.request, code)
        return Unguarded(self._shell, code) if Unguarded.is_needed() else contextlib.nullcontext()

    def held(self) -> str | None:
        """Returns the flags that shape a headerless cell's rewriting, or None if it needs none."""
        request = self.default_header.request
        if request is None:
            return "" if Unguarded.is_needed() else None
        flags = {"--isolate": request.isolate, "--trace": request.trace or request.step}
        return " ".join(flag for flag, given in flags.items() if given)

    def isolating(self) -> bool:
        return self.default_header.request is not None and self.default_header.request.isolate

    def isolate(self, line: str | None, first: int, last: int, code: str, later: bool) -> object:
        """Runs those lines in the worker. `line` is the header: None if held, "" if several."""
        from ..isolate import transaction

        frame = sys._getframe(1)
        site = Site(session.running.cell, frame.f_code.co_filename)
        text = _as_written(site.file, first, last, code)
        try:
            if line == "":
                raise UsageError("An isolated cell takes one header. Put all the flags in it.")
            request = self.default_header.request if line is None else self._parse(line, frame)
            assert request is not None
            return transaction.run(self._shell, request, text, site, first if later else None)
        except BaseException as error:
            if not is_rendered(error):
                explain(error)
                tracebacks.from_outside_the_body(error, self._shell)
            else:
                error.__traceback__ = None
            raise

    def _parse(self, line: str, frame: FrameType) -> Request:
        return header.parse(line[len("%%device") :], self._shell.user_ns, frame.f_locals)

    def at(self, place: tuple[int, int, str | None, tuple[int, ...]]) -> None:
        """Marks a statement's start, given its lines, what it calls, and its loops' lines."""
        first, last, callee, loops = place
        if (active := tracker.current()) is None:
            return
        if (scopes := open_scopes()) and scopes[0].ordering.owed and callee != ONLY_LAUNCHES:
            scopes[0].ordering.catch_up()
        called = session.namespace.get(callee) if callee else None
        # Only for a kernel that cannot be watched is the name taken from the statement.
        guessed = callee and is_raw_kernel(called) and not is_watched(called)
        kernel = recognise.kernel_name(called) if guessed else None
        file = sys._getframe(1).f_code.co_filename
        laps = tuple(self._running.laps[file, line] for line in loops) if loops else ()
        active.advance(Site(session.running.cell, file, (first, last), kernel, iterations=laps))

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
        active = tracker.current()
        if active is not None and open_scopes() and not open_scopes()[-1].request.asynchronous:
            statement = active.statement
            with tracebacks.plain_errors(self._shell):
                open_scopes()[-1].wait()
            active.advance(statement)
        sys.displayhook(value)

    def keep(self, value: object) -> None:
        """Keeps the cell's value for the real magic, which returns it."""
        self._running.value = value

    def take_kept(self) -> object:
        value, self._running.value = self._running.value, None
        return value

    def after_cell(self) -> None:
        close_leaked()
        self._running.laps.clear()
        self._running.value = None
        if pending.exists():
            pending.retire()
        self.default_header.after_cell()
