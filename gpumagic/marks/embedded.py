"""Finds the cell or the file in which a line of a kernel's source was written, inside a string."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from ..session import session
from . import cell_index, sources, stacks

_MOST_FILES = 200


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


def holder_of(
    source: list[str], at: int, frame: FrameType | None
) -> tuple[str, int | None, int] | None:
    """Finds the file, cell and number of a source's line, where the most lines around it match."""
    wanted = {n - at: line.strip() for n, line in enumerate(source) if re.search(r"\w", line)}
    # An f-string's lines match only in part, and a source may be joined from several cells.
    best, most = None, min(len(wanted) / 2, 2)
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
