"""The lines inside a kernel, in the cell or the file that holds them."""

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

from ..core.report import Line
from ..core.symbols import demangled
from ..libraries.substitution import SOURCE_FILE, Program
from ..marks import cell_index, sources, stacks
from ..ptx import Location
from ..session import session

_TOOLKIT = re.compile(r"[/\\](cuda[^/\\]*|cupy|cccl|targets)[/\\](.*[/\\])?include[/\\]|^/usr/")
_MOST_FILES = 200


def of(locations: Sequence[Location], program: Program, frame: FrameType | None) -> list[Line]:
    """Returns the user's lines among those of an instruction. `frame` has launched the kernel."""
    lines = (_line(each, program, frame) for each in locations if each.line)
    return list(dict.fromkeys(filter(None, lines)))


def _line(location: Location, program: Program, frame: FrameType | None) -> Line | None:
    function, name = demangled(location.function), os.path.basename(location.file)
    if name == SOURCE_FILE:
        text = "".join(program.source.split("\n")[location.line - 1 : location.line]).strip()
        for string in program.strings:
            at = location.line - 1 if string == program.source else _index_in(string, text)
            if at is not None and (found := _holder(string.split("\n"), at, frame)):
                return Line(function, found[0], found[2], string.split("\n")[at].strip(), found[1])
        sources.remember(sources.KERNEL_SOURCE, program.source.split("\n"))
        return Line(function, sources.KERNEL_SOURCE, location.line, text, None)
    # A compiler puts a folder before a cell's made-up name.
    file = name if name in linecache.cache else location.file
    text = sources.text_of(file, location.line)
    if (
        not text
        or stacks.is_installed(file)
        or (_TOOLKIT.search(file) and not file.endswith(".py"))
    ):
        return None
    return Line(
        _python_function(file, location.line) or function,
        file,
        location.line,
        text,
        sources.cell_of(file),
    )


def _index_in(string: str, text: str) -> int | None:
    """Returns which of a string's lines a line of generated code is. It may have gained a `;`."""
    lines = [each.strip().rstrip(";") for each in string.split("\n")]
    return lines.index(text.rstrip(";")) if text.rstrip(";") in lines and text != ";" else None


def _python_function(file: str, line: int) -> str | None:
    try:
        nodes = ast.walk(ast.parse("".join(sources.lines_of(file))))
    except (SyntaxError, ValueError):
        return None
    around = [
        node
        for node in nodes
        if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    return around[-1].name if around else None


def _texts(line: str, frame: FrameType | None) -> Iterator[tuple[str, int | None, list[str]]]:
    """Yields the cells that may hold a line, newest first, and then the user's files.

    Each comes as its name, its cell's number and its lines.
    """
    for number, text in cell_index.cells_that_may_hold(line) if session.shell else ():
        if not text.lstrip().startswith("%%writefile"):
            # IPython numbers a cell's lines from the first that is not blank.
            yield f"<In[{number}]>", number, re.sub(r"\A\s*\n", "", text).split("\n")
    files = [code.co_filename for code, _ in stacks.walk(frame).stack]
    files += [
        str(vars(each).get("__file__"))
        for each in list(sys.modules.values())
        if type(each) is type(sys) and stacks.packages[vars(each).get("__name__")] != "gpumagic"
    ]
    files = [
        each
        for each in dict.fromkeys(files)
        if each.endswith(".py") and not stacks.is_installed(each)
    ][:_MOST_FILES]
    folders = dict.fromkeys([Path.cwd(), *(Path(each).parent for each in files)])
    beside = [str(each) for folder in folders for each in sorted(folder.glob("*.cu"))]
    for file in files + beside[:_MOST_FILES]:
        if os.path.isfile(file):
            yield file, None, sources.lines_of(file)


def _holder(
    source: list[str], at: int, frame: FrameType | None
) -> tuple[str, int | None, int] | None:
    """Finds the file, cell and number of a source's line, where the most lines around it match."""
    wanted = {n - at: line.strip() for n, line in enumerate(source) if re.search(r"\w", line)}
    best, most = None, len(wanted) / 2  # an f-string's lines match only in part
    for file, cell, lines in _texts(source[at].strip(), frame):
        plain = [line.replace("{{", "{").replace("}}", "}") for line in lines]
        for number in (n for n, line in enumerate(plain) if wanted.get(0, "\0") in line):
            near = ((number + step, text) for step, text in wanted.items())
            matches = sum(
                0 <= n < len(lines) and (text in plain[n] or text in lines[n]) for n, text in near
            )
            if matches > most:
                best, most = (file, cell, number + 1), matches
                if cell is not None:
                    sources.remember(file, lines)
        if most == len(wanted):
            break
    return best
