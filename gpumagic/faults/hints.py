"""What the user's source text suggests that a block may do behind its guard's back.

A hint only ever adds a wait, or a doubt to a report.
"""

from __future__ import annotations

import enum
import linecache
import re

from . import notebook
from .sites import Site


class Hint(enum.Flag):
    NONE = 0
    STREAMS = enum.auto()
    THREADS = enum.auto()
    GPUS = enum.auto()
    CAPTURE = enum.auto()


_PATTERNS = {
    Hint.STREAMS: re.compile(r"Stream\w*\(|\bstream\("),
    Hint.THREADS: re.compile(r"Thread|Executor|to_thread"),
    Hint.GPUS: re.compile(
        r"Device\w*\(|se(?:t|lect)_?[dD]evice|cuda:|\.device\(|\.cuda\(\w|gpus\["
    ),
    Hint.CAPTURE: re.compile(r"begin_capture|capture_begin|\.graph\("),
}
# Guards of ours leave marks, and wait for their own work.
_GUARD_OR_COMMENT = re.compile(
    r"__gpumagic__\(.*|run_line_magic\('device'.*|#.*|\bwith (?:gpumagic\.|gm\.)?device\(.*"
)
_DEFINITION = re.compile(r"^[ \t]*(?:async def|def|class) .*\n(?:[ \t].*\n|\n)*|\blambda\b.*", re.M)

_cells_read = 0
_from_history = Hint.NONE
_last_read: tuple[list[str], Hint] = [], Hint.NONE


def _in_text(text: str) -> Hint:
    text, found = _GUARD_OR_COMMENT.sub("", text), Hint.NONE
    for hint, pattern in _PATTERNS.items():
        if pattern.search(text):
            found |= hint
    return found


def _in_lines(lines: list[str]) -> Hint:
    """Under --step, the same cell is asked about after each of its statements."""
    global _last_read
    read, found = _last_read
    if read is not lines:
        _last_read = lines, (found := _in_text("".join(lines)))
    return found


def _earlier() -> Hint:
    """Any definition may be called again, and a capture may be left open."""
    global _cells_read, _from_history
    cells = notebook.namespace.get("_ih")
    if isinstance(cells, list):
        for text in cells[min(_cells_read, len(cells)) :]:
            if found := _in_text(text):
                _from_history |= found & Hint.CAPTURE
                _from_history |= _in_text("".join(_DEFINITION.findall(text + "\n")))
        _cells_read = len(cells)
    return _from_history


def about(site: Site | None, whole_cell: bool = True) -> Hint:
    """Of a script, only the site's own lines are read."""
    if site is None:
        return _earlier()
    lines = linecache.getlines(site.file)
    if site.lines is not None and (site.cell is None or not whole_cell):
        lines = lines[site.lines[0] - 1 : site.lines[1]]
    elif site.cell is None and not notebook.namespace:
        lines = []
    return _in_lines(lines) | _earlier()
