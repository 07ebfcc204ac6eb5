"""The text of a line of the user's code, and the cell or the file that holds it."""

import __future__

import ast
import dis
import functools
import linecache
import os
import re
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType

from ..core.report import Line
from ..session import RUNNER, session
from . import cell_index, stacks

KERNEL_SOURCE = "<kernel source>"  # the file of CUDA C that no cell or file was found to hold
_WIDEST = 100
_EDITED = "<the file has been edited since it was loaded>"
_COMPILED_AS = {"time": ("<timed exec", "<timed eval"), "prun": ("<string>",)}  # by cell magic
_LAYOUT_ONLY = ("NOP", "EXTENDED_ARG")  # instructions that depend on how lines are broken
_BODY = "<body of In["  # begins the name that the lines under a cell magic have here
_HEADER = re.compile(r"(?:\s*\n)*%%(\w+).*\n(?:\s*\n)*")
_TRANSLATED_MAGIC = re.compile(r"get_ipython\(\)\.run_(line|cell)_magic\('(\w+)', '(.*?)'[,)\n].*")

_HEADER_MARKER = re.compile(rf"{RUNNER}\(.(.*).\)")

_bodies: dict[str, list[str]] = {}


def is_under_magic(line: Line) -> bool:
    """Whether it is a top-level line under a cell magic such as %%time."""
    return line.file.startswith(_BODY) and line.function == "<module>"


def remember(file: str, lines: list[str]) -> None:
    """Keeps the lines of a source that is no file, under a made-up name."""
    _bodies[file] = lines


def lines_of(file: str) -> list[str]:
    """Returns a file's or a cell's lines, as they are now."""
    linecache.checkcache(file)
    return _bodies.get(file) or linecache.getlines(file)


def text_of(file: str, line: int) -> str:
    return "".join(lines_of(file)[line - 1 : line]).strip()


def cell_of(file: str) -> int | None:
    """Returns the number of the newest cell with that file's text."""
    if file in session.cell_files or session.shell is None or session.isolated:
        return session.cell_files.get(file)
    text = "".join(linecache.getlines(file)).strip()
    return cell_index.cell_with_code(text) if text else None


def locate(code: CodeType, line: int, running: int | None = None, its_file: str = "") -> Line:
    """Finds a line of some code. `running` is the cell that ran it, whose file is `its_file`."""
    file = code.co_filename
    name = "<module>" if code.co_name.startswith("<cell") else code.co_name
    cell = cell_of(file)
    if cell is None and (found := _under_magic(code, running)):
        cell, file, above = found
        return Line(name, file, line + above, text_of(file, line + above), cell)
    moved = _line_now(code, line) if _is_edited(code) else line
    line, text = (moved, text_of(file, moved)) if moved else (line, _EDITED)
    return Line(name, file, line, text, running if running and file == its_file else cell)


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> frozenset[CodeType]:
    """Returns all the code objects that a text compiles to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            found = [compile(text, "", "exec", flags, dont_inherit=True)]
    except (SyntaxError, ValueError):
        return frozenset()
    for code in found:  # which grows as it is read
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(found)


def _comes_from(code: CodeType, text: str) -> bool:
    future = code.co_flags & __future__.annotations.compiler_flag  # it may be an earlier cell's
    return any(each.replace(co_flags=each.co_flags | future) == code for each in _compiled(text))


def _is_edited(code: CodeType) -> bool:
    """Whether the code's file on disk has changed, so that its lines may be others."""
    import psutil

    file = code.co_filename
    if stacks.is_installed(file) or not os.path.isfile(file) or is_cell(file):
        return False
    # An import hook may have rewritten the code, so a difference alone proves nothing.
    is_new = os.path.getmtime(file) > psutil.Process().create_time()
    return is_new and not _comes_from(code, "".join(lines_of(file)))


def _line_now(code: CodeType, line: int) -> int | None:
    """Returns where a line is in an edited file, if its function still does just the same there.

    `%autoreload` compiles a changed function apart, with line numbers of its own.
    """

    def essence(each: CodeType) -> tuple[object, ...]:
        constants = [c for c in each.co_consts[1:] if not isinstance(c, CodeType)]
        instructions = [(i.opname, i.arg) for i in steps(each) if i.opcode not in dis.hasjrel]
        return each.co_name, each.co_names, each.co_varnames, constants, instructions

    def steps(each: CodeType) -> list[dis.Instruction]:
        return [i for i in dis.get_instructions(each) if i.opname not in _LAYOUT_ONLY]

    text, own = "".join(lines_of(code.co_filename)), essence(code)
    matches = [each for each in _compiled(text) if each.co_name == own[0] and essence(each) == own]
    if len(matches) != 1:
        return None
    pairs = zip(steps(code), steps(matches[0]), strict=False)
    places = ((old.positions, new.positions) for old, new in pairs)
    return next((new.lineno for old, new in places if old and new and old.lineno == line), None)


def is_cell(file: str) -> bool:
    return linecache.cache.get(file, ())[1:2] == (None,)  # IPython gives it no time of change


def _magic_cells() -> Iterator[tuple[int, str, int, str]]:
    """Yields each cell magic, newest first: its cell, name, body's offset and body."""
    cells = session.shell.history_manager.input_hist_raw
    for number in range(len(cells) - 1, 0, -1):
        raw, start = cells[number], 0
        while header := _HEADER.match(raw, start):
            start = header.end()
            yield number, header[1], raw.count("\n", 0, start), raw[start:]


def _under_magic(code: CodeType, running: int | None) -> tuple[int, str, int] | None:
    """Finds code that a cell magic ran: its cell, a name for that, and its lines' offset."""
    timed = next((m for m, names in _COMPILED_AS.items() if code.co_filename.startswith(names)), "")
    if session.shell is None or session.isolated or not (timed or is_cell(code.co_filename)):
        return None
    own = "".join(linecache.getlines(code.co_filename)).strip()
    for number, magic, above, body in _magic_cells():
        compiles_it = timed == magic if magic in _COMPILED_AS else not timed
        text = session.shell.transform_cell(body) if compiles_it else ""
        if not timed:
            is_it = text.strip() == own
        elif code.co_name == "<module>":  # %%time compiles its last line apart from the others
            names = {name for each in _compiled(text) for name in each.co_names}
            is_it = number == running and bool(text) and names >= set(code.co_names)
        else:
            is_it = _comes_from(code, text)
        if is_it:
            file = f"{_BODY}{number}], from {above}>"
            remember(file, ["\n"] * above + text.splitlines(True))
            return number, file, above
    return None


def as_typed(text: str) -> str:
    """Returns a line of a cell with its magic or its header, which IPython has made into a call."""
    if magic := _TRANSLATED_MAGIC.fullmatch(text.lstrip()):
        indent = text[: len(text) - len(text.lstrip())]
        return f"{indent}{'%' if magic[1] == 'line' else '%%'}{magic[2]} {magic[3]}".rstrip()
    return _HEADER_MARKER.sub(r"\1", text)


def shown(text: str, more: bool = False) -> str:
    """Returns a line as a report shows it. `more` says that its statement goes on."""
    text = as_typed(text)
    return f"{text[:_WIDEST]} ..." if len(text) > _WIDEST or (text and more) else text


def place_of(line: Line) -> str:
    """Returns a text such as `In[3], line 8`."""
    if line.file == KERNEL_SOURCE:
        return f"line {line.line} of its source"
    where = stacks.short_path(line.file) if line.cell is None else f"In[{line.cell}]"
    return f"{where}, line {line.line}"


def frame_of(line: Line) -> str:
    """Returns a text such as `in train, In[3], line 8`."""
    lead = "at" if line.function == "<module>" else f"in {line.function},"
    return f"{lead} {place_of(line)}"


def describe(line: Line) -> str:
    """Returns a text such as `in train, In[3], line 8: net(ids)`."""
    return f"{frame_of(line)}: {shown(line.text)}" if line.text else frame_of(line)


def failed_expressions(error: BaseException) -> Iterator[tuple[FrameType, ast.AST | None]]:
    """Yields each frame of a traceback, with the expression that it was evaluating, if known."""
    frames = traceback.walk_tb(error.__traceback__)
    for (frame, line), at in zip(frames, traceback.extract_tb(error.__traceback__), strict=False):
        lines = [each.encode() for each in lines_of(at.filename)[line - 1 : at.end_lineno or line]]
        if lines and at.colno is not None:  # the columns count bytes
            lines[-1] = lines[-1][: at.end_colno]
            lines[0] = lines[0][at.colno :]
        text = b"".join(lines).decode(errors="replace")
        yield frame, _parsed(f"({text}\n)") or _parsed(textwrap.dedent(text))


def _parsed(text: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=64)
def _statements(text: str) -> list[tuple[int, int]]:
    try:
        return [(each.lineno, each.end_lineno or each.lineno) for each in ast.parse(text).body]
    except (SyntaxError, ValueError):
        return []


def statement_around(file: str, line: int) -> tuple[int, int]:
    """Returns the first and last line of the top-level statement that a line is in."""
    ranges = _statements("".join(lines_of(file)))
    return next((lines for lines in ranges if lines[0] <= line <= lines[1]), (line, line))
