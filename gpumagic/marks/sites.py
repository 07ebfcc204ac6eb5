"""Places in the user's code where work was queued."""

from __future__ import annotations

import contextvars
import linecache
import re
from types import CodeType, FrameType
from typing import NamedTuple

from ..session import session

_WIDEST_SOURCE = 100
_COMPOUND = re.compile(r"(async |for |while |if |with |try:|match )")
_TRANSLATED_MAGIC = re.compile(r"get_ipython\(\)\.run_(line|cell)_magic\('(\w+)', '(.*?)'[,)\n].*")

Stack = tuple[tuple[CodeType, int], ...]  # code and line, innermost first

# The texts of the open `annotate` blocks, innermost first.
annotated: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("annotated", default=())


class Site(NamedTuple):
    """A place that queued work. One with no lines stands for all older work on its stream."""

    cell: int | None
    file: str
    lines: tuple[int, int] | None = None
    kernel: str | None = None
    annotations: tuple[str, ...] = ()
    stack: Stack = ()  # the calls inside the statement
    iterations: tuple[tuple[int, int, str], ...] = ()  # loop's line, count, `i = 3`
    blurred: bool = False  # other work than this site's may be behind the same mark

    def place(self) -> str:
        """Such as `In[7], line 3`."""
        where = f"In[{self.cell}]" if self.cell is not None else self.file
        if self.lines is None:
            return where
        first, last = self.lines
        return f"{where}, line {first}" if first == last else f"{where}, lines {first}-{last}"

    def describe(self) -> str:
        """The place and its source text."""
        text = _source(self.file, self.lines) if self.lines else ""
        return f"{self.place()}: {text}" if text else self.place()

    def is_block(self) -> bool:
        """Whether it is a whole compound statement, whose inside has no marks."""
        if self.lines is None or self.lines[0] == self.lines[1]:
            return False
        return bool(_COMPOUND.match(linecache.getline(self.file, self.lines[0])))

    def context(self) -> list[str]:
        """The lines of a message stack that lie inside the statement, innermost first."""
        lines = [
            f"in {code.co_name}(), line {line}: {_source(code.co_filename, (line, line))}"
            for code, line in self.stack
        ]
        lines += self.annotations
        for line, count, value in reversed(self.iterations):
            shown = f" ({value})" if value else ""
            lines.append(f"in iteration {count}{shown} of the loop at line {line}")
        return lines

    def merged(self, later: Site) -> Site:
        """One site for the work of two, which no mark tells apart."""
        if self.lines is None:
            return later._replace(blurred=True)
        if later.lines is None or (self.cell, self.file) != (later.cell, later.file):
            return self._replace(blurred=True)
        return Site(
            self.cell,
            self.file,
            (min(self.lines[0], later.lines[0]), max(self.lines[1], later.lines[1])),
            self.kernel if self.kernel == later.kernel else None,
            tuple(text for text in self.annotations if text in later.annotations),
            self.stack if self.stack == later.stack else (),
            tuple(lap for lap in self.iterations if lap in later.iterations),
            self.blurred or later.blurred,
        )


def site_of(frame: FrameType, kernel: str | None = None) -> Site:
    """The running cell's line that led to the frame, or else the frame's own line."""
    cell, stack = session.running.cell, []
    outer: FrameType | None = frame if cell is not None else None
    while outer is not None and not _is_cell(outer):
        if not outer.f_code.co_name.startswith("<"):
            stack.append((outer.f_code, outer.f_lineno))
        outer = outer.f_back
    if outer is None:
        return Site(None, frame.f_code.co_filename, (frame.f_lineno, frame.f_lineno), kernel)
    return Site(cell, outer.f_code.co_filename, (outer.f_lineno,) * 2, kernel, (), tuple(stack))


def block_at(frame: FrameType) -> Site:
    """Like `site_of`, for a `with` statement: its lines are the whole block's."""
    site = site_of(frame)
    if (site.file, site.lines) != (frame.f_code.co_filename, (frame.f_lineno, frame.f_lineno)):
        return site
    text = linecache.getlines(site.file)
    first = last = frame.f_lineno
    for number in range(first + 1, len(text) + 1):
        line = text[number - 1]
        if line.strip() and not line.lstrip().startswith("#"):
            if _indent(line) <= _indent(text[first - 1]) and not line.lstrip().startswith(")"):
                break
            last = number
    return site._replace(lines=(first, last))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_cell(frame: FrameType) -> bool:
    code = frame.f_code
    return (
        frame.f_globals is session.namespace
        and code.co_name.startswith(("<module>", "<cell line"))
        and code.co_filename in linecache.cache  # not the body of %time, nor an exec
    )


def _source(file: str, lines: tuple[int, int]) -> str:
    text = linecache.getline(file, lines[0]).strip()
    if magic := _TRANSLATED_MAGIC.fullmatch(text):
        text = f"{'%' if magic[1] == 'line' else '%%'}{magic[2]} {magic[3]}".strip()
    if len(text) > _WIDEST_SOURCE or (text and lines[1] > lines[0]):
        return f"{text[:_WIDEST_SOURCE]} ..."
    return text
