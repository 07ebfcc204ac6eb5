"""Places in the user's code where work was queued."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

from ..core.report import Line
from ..session import session
from . import sources, stacks
from .stacks import Stack

_COMPOUND = re.compile(r"(async |for |while |if |with |try:|match )")

# The texts of the open `annotate` blocks, innermost first.
annotated: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("annotated", default=())


@dataclass(slots=True)
class Call:
    """What is known of a watched call, beside its name and its stack."""

    is_kernel: bool = True  # and no library's operation
    bounds: str = ""  # such as `on a table of 100 rows`
    number: int = 0  # how often its line has made it in this cell
    thread: str | None = None  # as in a Walk
    findings: Sequence[object] = ()  # that its checks have left for a report
    can_look_inside: bool = False  # --check would launch an instrumented copy
    not_kept: str = ""  # why there is no copy of its indices


@dataclass
class CoalescedCalls:
    """Watched calls with one mark behind them all, and whatever was queued among them."""

    first: int = 0  # among all the cell's calls; 0 if they were not counted
    last: int = 0
    can_look_inside: bool = False  # true of any of them
    is_timed: bool = False  # a timer is among the callers of one of them
    # Each one's name, whether it is a kernel, and its innermost frame.
    places: dict[object, tuple[str, bool, Stack]] = field(default_factory=dict)


class Site(NamedTuple):
    """A place that queued work. `lines` are those of a top-level statement, or fewer."""

    cell: int | None
    file: str
    lines: tuple[int, int] | None = None
    kernel: str | None = None
    annotations: tuple[str, ...] = ()
    stack: Stack = ()
    iterations: tuple[tuple[int, int, str], ...] = ()  # loop's line, count, `i = 3`
    blurred: bool = False  # other work than this site's may be behind the same mark
    call: Call | None = None
    coalesced: CoalescedCalls | None = None

    @property
    def is_older(self) -> bool:
        """Whether it stands for all the earlier work on its stream, as a guard's entry does."""
        return self.lines is None and self.call is None and self.coalesced is None

    def located(self) -> list[Line]:
        """Returns the lines of its stack, innermost first."""
        return [sources.locate(code, line, self.cell, self.file) for code, line in self.stack]

    def inner_lines(self) -> list[Line]:
        """Returns the lines between its call and its statement, innermost first."""
        inner, (first, last) = [e for e in self.located() if e.has_source], self.lines or (0, -1)
        own = [n for n, e in enumerate(inner) if e.file == self.file and first <= e.line <= last]
        # The statement's own frame says more only if it is past the first line.
        return inner[: own[-1] + (inner[own[-1]].line != first)] if own else inner

    def with_lines(self) -> Site:
        """Returns the site with its top-level statement, which a call finds only when asked."""
        if self.call is None or self.call.thread or not self.stack:
            return self
        found = self.located()
        if (own := next((each for each in found if sources.is_under_magic(each)), None)) is None:
            if self.lines is not None:
                return self
            users = [each for each in found if not stacks.is_installed(each.file)]
            own = found[-1] if self.file else (users or found)[-1]
        lines = own.line, own.line
        if own.function.startswith("<"):
            lines = sources.statement_around(own.file, own.line)
        return self._replace(cell=self.cell or own.cell, file=own.file, lines=lines)

    def place(self) -> str:
        """Returns a text such as `In[7], line 3`."""
        where = f"In[{self.cell}]" if self.cell is not None else stacks.short_path(self.file)
        if self.call and self.call.thread and self.lines is None:
            return self.call.thread + (f", during {where}" if where else "")
        if self.lines is None:
            return where
        first, last = self.lines
        return f"{where}, line {first}" if first == last else f"{where}, lines {first}-{last}"

    def first_line(self) -> str:
        """Returns the source of its first line, or an empty string."""
        if self.lines is None:
            return ""
        code = next((code for code, _ in self.stack[::-1] if code.co_filename == self.file), None)
        if code is None:
            return sources.text_of(self.file, self.lines[0])
        return sources.locate(code, self.lines[0]).text

    def text(self) -> str:
        """Returns its source as a report shows it."""
        first, last = self.lines or (0, 0)
        return sources.shown(self.first_line(), more=last > first)

    def describe(self) -> str:
        """Returns the place and its source text."""
        site = self.with_lines()
        return f"{site.place()}: {text}" if (text := site.text()) else site.place()

    def is_block(self) -> bool:
        """Whether it is a whole compound statement, whose inside has no marks."""
        if self.lines is None or self.lines[0] == self.lines[1]:
            return False
        return bool(_COMPOUND.match("".join(sources.lines_of(self.file)[self.lines[0] - 1 :])))

    def merged(self, later: Site) -> Site:
        """Returns one site for the work of two, which no mark tells apart."""
        if self.is_older:
            return later._replace(blurred=True)
        if self.coalesced or later.coalesced:
            return self if self.coalesced else later
        if not (self.lines and later.lines) or (self.cell, self.file) != (later.cell, later.file):
            return self._replace(blurred=True)
        same = (self.kernel, self.stack) == (later.kernel, later.stack)
        return Site(
            self.cell,
            self.file,
            (min(self.lines[0], later.lines[0]), max(self.lines[1], later.lines[1])),
            kernel=self.kernel if self.kernel == later.kernel else None,
            annotations=tuple(text for text in self.annotations if text in later.annotations),
            stack=self.stack if same else (),
            iterations=tuple(lap for lap in self.iterations if lap in later.iterations),
            blurred=self.blurred or later.blurred,
            call=dataclasses.replace(self.call, number=0) if same and self.call else None,
        )


UNWATCHED = Site(None, "")  # work outside any guard and any watched call


def of_call(found: stacks.Walk, name: str | None, call: Call, around: Site | None = None) -> Site:
    """Returns the site of a call with that stack. `around` is its statement, if that is known."""
    call.thread = found.thread
    if around is None:
        cell = (session.running.cell or session.cell) if found.in_cell or found.thread else None
        around = Site(cell, found.stack[-1][0].co_filename if found.in_cell else "")
    return Site(
        around.cell,
        around.file,
        around.lines,
        kernel=name,
        annotations=annotated.get(),
        stack=found.stack,
        iterations=around.iterations,
        call=call,
    )


def site_of(frame: FrameType) -> Site:
    """Returns the site of the running cell's line that led to the frame, or the frame's own."""
    stack, in_cell, *_ = stacks.walk(frame)
    code, line = stack[-1] if in_cell else (frame.f_code, frame.f_lineno)
    cell = session.running.cell if in_cell else None
    return Site(cell, code.co_filename, (line, line), stack=stack)


def block_at(frame: FrameType) -> Site:
    """Returns the site of a `with` statement, whose lines are the whole block's."""
    site = site_of(frame)
    if (site.file, site.lines) != (frame.f_code.co_filename, (frame.f_lineno, frame.f_lineno)):
        return site
    return site._replace(lines=_block(site.file, frame.f_lineno))


def function_at(code: CodeType, caller: FrameType) -> Site:
    """Returns a decorated function's site. In a cell, the lines stay those of the cell."""
    lines, site = _definition(code.co_filename, code.co_firstlineno), site_of(caller)
    if site.cell is not None:
        return site._replace(stack=((code, lines[0]), *site.stack))
    return Site(None, code.co_filename, lines)


@functools.lru_cache(maxsize=256)
def _definition(file: str, decorator: int) -> tuple[int, int]:
    text = linecache.getlines(file)[decorator - 1 :]
    heads = (n for n, line in enumerate(text) if re.search(r"^\s*(async )?def |\blambda\b", line))
    return _block(file, decorator + next(heads, 0))


def _block(file: str, first: int) -> tuple[int, int]:
    text, last = linecache.getlines(file), first
    for number in range(first + 1, len(text) + 1):
        line = text[number - 1]
        if line.strip() and not line.lstrip().startswith("#"):
            if _indent(line) <= _indent(text[first - 1]) and not line.lstrip().startswith(")"):
                break
            last = number
    return first, last


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
