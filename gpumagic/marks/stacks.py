"""Python stacks, kept as code and line numbers, and put into words only for a report."""

import ast
import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Collection
from types import CodeType, FrameType
from typing import NamedTuple

from ..libraries.registry import LIBRARIES
from ..session import session

Stack = tuple[tuple[CodeType, int], ...]  # code and line, innermost first

# The packages whose frames say nothing about the user's program.
PLUMBING = frozenset({"gpumagic", "IPython", "asyncio", "contextlib", "runpy", "threading"})
WAITS = {each.waits_in: PLUMBING.union(each.packages) for each in LIBRARIES if each.waits_in}
_TIMERS = {"cupyx.profiler._time", "triton.testing"}
_WIDEST_SOURCE = 100
_TRANSLATED_MAGIC = re.compile(r"get_ipython\(\)\.run_(line|cell)_magic\('(\w+)', '(.*?)'[,)\n].*")


class _Packages(dict[object, str]):
    """The top-level package of each module's name."""

    def __missing__(self, module: object) -> str:
        package = self[module] = str(module).partition(".")[0]
        return package


packages = _Packages()


class Walk(NamedTuple):
    """A stack as it was found."""

    stack: Stack
    in_cell: bool  # its last frame is the running cell's own
    timed: bool  # a timer such as timeit is among the callers
    thread: str | None = None  # its name, if it is neither the main thread nor working for another


def walk(frame: FrameType | None, hidden: Collection[str] = PLUMBING, follow: bool = True) -> Walk:
    """From the frame out to the cell, or to the thread's start, without the `hidden` packages."""
    stack, timed, module, namespace = [], False, None, session.namespace
    while frame is not None:
        code, scope = frame.f_code, frame.f_globals
        module = scope.get("__name__")
        if module in _TIMERS or code.co_name == "timeit":
            timed = True
        if packages[module] not in hidden:
            stack.append((code, frame.f_lineno))
            if scope is namespace and _is_cell(code):
                return Walk(tuple(stack), True, timed)
        elif module == "gpumagic.run" or (module == "asyncio.events" and namespace):
            break  # where a script's stack begins, or a task's in a notebook
        frame = frame.f_back
    if module == "threading":
        return Walk(tuple(stack), False, timed, threading.current_thread().name)
    if follow and threading.get_ident() != threading.main_thread().ident:
        # A library's own thread works for the one that waits for it, as autograd's does.
        waiting = [f for f in sys._current_frames().values() if f.f_code.co_name in WAITS]
        if len(waiting) == 1:
            outer = walk(waiting[0], WAITS[waiting[0].f_code.co_name], follow=False)
            return outer._replace(stack=(*stack, *outer.stack), thread=None)
    return Walk(tuple(stack), False, timed)


def _is_cell(code: CodeType) -> bool:
    # Not the body of %time, nor an exec.
    return code.co_name.startswith(("<module>", "<cell line")) and (
        code.co_filename in linecache.cache
    )


def cell_of(file: str) -> int | None:
    """The number of the newest cell with that file's text."""
    if file in session.cell_files or session.shell is None or session.isolated:
        return session.cell_files.get(file)
    text = "".join(linecache.getlines(file)).strip()
    cells = session.shell.history_manager.input_hist_parsed
    numbers = range(len(cells) - 1, 0, -1) if text else ()
    return next((number for number in numbers if cells[number].strip() == text), None)


def timed_line(code: CodeType, line: int, cell: int | None) -> tuple[int, int, str] | None:
    """The cell, line and text of a line under %%time, whose source IPython does not keep."""
    if session.shell is None or not code.co_filename.startswith(("<timed exec", "<timed eval")):
        return None
    cells, top_level = session.shell.history_manager.input_hist_raw, code.co_name == "<module>"
    definition = rf"def {code.co_name}\b" if code.co_name.isidentifier() else "lambda|for"
    for number in range(len(cells) - 1, 0, -1):
        head = re.search(r"(?m)^%%time\b.*\n(\s*\n)*", cells[number])
        body = cells[number][head.end() :].splitlines() if head else []
        start = " ".join(body[code.co_firstlineno - 1 : line])
        owns = number == cell if top_level else re.search(definition, start)
        if head and owns and line <= len(body):
            return number, cells[number].count("\n", 0, head.end()) + line, body[line - 1].strip()
    return None


def short_path(file: str) -> str:
    """From the working directory, or from the folder that it was imported from."""
    folders = [os.path.join(os.path.abspath(str(folder)), "") for folder in ("", *sys.path)]
    inside = [file.removeprefix(folder) for folder in folders if file.startswith(folder)]
    return min(inside, key=len, default=file)


@functools.cache
def _standard_library() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), "<frozen"


def is_installed(file: str) -> bool:
    """Whether it is a part of Python or of an installed package."""
    in_packages = "-packages" in file and re.search(r"[/\\](site|dist)-packages[/\\]", file)
    return bool(in_packages) or file.startswith(_standard_library())


def source(file: str, lines: tuple[int, int], text: str = "") -> str:
    """The first of the lines, cut to a report's width."""
    text = text or linecache.getline(file, lines[0]).strip()
    if magic := _TRANSLATED_MAGIC.fullmatch(text):
        text = f"{'%' if magic[1] == 'line' else '%%'}{magic[2]} {magic[3]}".strip()
    if len(text) > _WIDEST_SOURCE or (text and lines[1] > lines[0]):
        return f"{text[:_WIDEST_SOURCE]} ..."
    return text


@functools.lru_cache(maxsize=64)
def statement_around(file: str, line: int) -> tuple[int, int]:
    """The lines of the top-level statement that the line is in."""
    try:
        statements = ast.parse("".join(linecache.getlines(file))).body
    except (SyntaxError, ValueError):
        return line, line
    ranges = ((each.lineno, each.end_lineno or each.lineno) for each in statements)
    return next((lines for lines in ranges if lines[0] <= line <= lines[1]), (line, line))
