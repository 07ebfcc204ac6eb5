"""The lines inside a kernel, in the cell or the file that holds them."""

import ast
import linecache
import os
import re
from collections.abc import Sequence
from types import FrameType

from ..core.report import Line
from ..core.symbols import demangled
from ..libraries.substitution import SOURCE_FILE, Program
from ..marks import embedded, sources, stacks
from ..ptx import Location

_TOOLKIT = re.compile(r"[/\\](cuda[^/\\]*|cupy|cccl|targets)[/\\](.*[/\\])?include[/\\]|^/usr/")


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
            if at is not None and (found := embedded.holder_of(string.split("\n"), at, frame)):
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
