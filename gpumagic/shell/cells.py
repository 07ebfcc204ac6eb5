"""What a rewritten cell does at run time."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import sys
import threading
from types import FrameType
from typing import Any

from ..core.errors import Error, UsageError, is_rendered
from ..faults import notebook, report, trail
from ..faults.sites import Site
from ..libraries import recognise
from ..runtime import pending
from ..runtime.request import Request
from ..runtime.scope import open_scopes
from . import header, tracebacks
from .guards import BehindPending, CellGuard
from .hold import Hold
from .marks import ONLY_LAUNCHES
from .text import RUNNER

_WIDEST_VALUE = 40
_MARKER = re.compile(rf"{RUNNER}\(.(.*).\)")


def _as_written(file: str, first: int, last: int, code: str) -> str:
    """The lines with their numbers and comments, if they are that code. A form feed shifts them."""
    lines = linecache.getlines(file)
    above = [_MARKER.sub(r"\1", line).removeprefix("# ") for line in lines[: first - 1]]
    text = "".join([*(f"# {line}" for line in above), *lines[first - 1 : last]])
    with contextlib.suppress(SyntaxError):
        if ast.unparse(ast.parse(text)) == code:
            return text
    semicolon = ";" if "".join(lines).rstrip().endswith(";") else ""
    return "#\n" * (first - 1) + code + semicolon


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
            request = self._parse(line, frame)
            if request.isolate or ((request.trace or request.step) and not deep):
                raise UsageError(
                    "Write --trace, --step or --isolate in the header, not in a variable."
                )
        except Error as error:
            tracebacks.from_outside_the_body(error, self._shell)
            raise
        return CellGuard(self._shell, request, frame.f_code)

    def implicit(self) -> contextlib.AbstractContextManager[None]:
        """The guard of a cell that has no header."""
        code = sys._getframe(1).f_code
        if self.hold.request is not None:
            return CellGuard(self._shell, self.hold.request, code)
        return BehindPending(self._shell, code) if pending.exists() else contextlib.nullcontext()

    def held(self) -> str | None:
        """The flags that shape the rewriting of a cell with no header. None if it needs none."""
        request = self.hold.request
        if request is None:
            return "" if pending.exists() else None
        flags = {"--isolate": request.isolate, "--trace": request.trace or request.step}
        return " ".join(flag for flag, given in flags.items() if given)

    def isolating(self) -> bool:
        return self.hold.request is not None and self.hold.request.isolate

    def isolate(self, line: str | None, first: int, last: int, code: str) -> object:
        """Runs those lines in the worker. `line` is the header: None if held, "" if several."""
        from ..isolate import transaction

        frame = sys._getframe(1)
        site = Site(notebook.running.cell, frame.f_code.co_filename)
        text = _as_written(site.file, first, last, code)
        try:
            if line == "":
                raise UsageError("An isolated cell takes one header. Put all the flags in it.")
            request = self.hold.request if line is None else self._parse(line, frame)
            assert request is not None
            return transaction.run(self._shell, request, text, site)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                error.add_note(report.ISOLATED)
            if not is_rendered(error):
                report.explain(error, waited=True)
                tracebacks.from_outside_the_body(error, self._shell)
            else:
                error.__traceback__ = None
            raise

    def _parse(self, line: str, frame: FrameType) -> Request:
        return header.parse(line[len("%%device") :], self._shell.user_ns, frame.f_locals)

    def at(self, first: int, last: int, callee: str | None, loops: tuple[int, ...]) -> None:
        """A statement begins, inside the loops at those lines."""
        if (open_trail := trail.current()) is None:
            return
        if (scopes := open_scopes()) and scopes[0].ordering.owed and callee != ONLY_LAUNCHES:
            scopes[0].ordering.catch_up()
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
        if open_trail is not None and open_scopes() and not open_scopes()[-1].request.asynchronous:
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
        self._running.value = None
        if pending.exists():
            pending.retire()
        self.hold.after_cell()
