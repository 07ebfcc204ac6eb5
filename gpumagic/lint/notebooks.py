"""A notebook's code cells, and where their text lies in its file."""

import json
import json.scanner
import re
import shlex
from collections.abc import Iterator
from typing import Any, Literal

from ..core.errors import UsageError

_CELL_MAGIC = re.compile(r"\s*+%%(\S++)([^\n]*+)")
_CUDA_MAGICS = {"cu", "cuda", "cuda_group_save"}
_FOREIGN_MAGICS = {
    *("bash", "sh", "shell", "script", "sx", "system", "!", "perl", "ruby", "sql"),
    *("html", "javascript", "js", "latex", "markdown", "svg"),
}
_CPP_SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx", ".inl")
# Whatever JSON decodes to one character: a surrogate pair, another escape, or itself.
_ONE_CHARACTER = re.compile(r"(?i:\\ud[89ab]..\\ud[c-f]..)|\\u....|\\.|.", re.DOTALL)


class _PlacedString(str):
    """A JSON string, with the offsets of the text between its quotes."""

    span: tuple[int, int]


class _PlacingDecoder(json.JSONDecoder):
    def __init__(self) -> None:
        super().__init__()
        self._plain_string = vars(self)["parse_string"]
        self.parse_string = self._placed_string
        # The C scanner would not call parse_string.
        self.scan_once = vars(json.scanner)["py_make_scanner"](self)

    def _placed_string(self, text: str, start: int, strict: bool) -> tuple[str, int]:
        value, end = self._plain_string(text, start, strict)
        placed = _PlacedString(value)
        placed.span = (start, end - 1)
        return placed, end


class Cell:
    """A code cell. `number` counts all cells from 1. In `source`, the magic's line is blank.

    `file` is the name that the cell is written to, if any.
    """

    def __init__(self, number: int, pieces: list[_PlacedString]) -> None:
        self.number = number
        self.source = "".join(pieces)
        self.language: Literal["cuda", "python", "other"] = "python"
        self.file = ""
        self.appends = False
        self._pieces = pieces
        if magic := _CELL_MAGIC.match(self.source):
            self.source = re.sub(r"[^\n]", " ", magic[0]) + self.source[magic.end() :]
            self._obey(magic[1].lower(), _split(magic[2]))

    def _obey(self, magic: str, words: list[str]) -> None:
        if magic in ("writefile", "file"):
            self.file = next((word for word in words if not word.startswith("-")), "")
            self.appends = "-a" in words or "--append" in words
            if self.file.lower().endswith(_CPP_SUFFIXES):
                self.language = "cuda"
            elif not self.file.lower().endswith(".py"):
                self.language = "other"
        elif magic in _CUDA_MAGICS:
            self.language = "cuda"
        elif magic in _FOREIGN_MAGICS:
            self.language = "other"

    def offsets_in(self, notebook: str) -> list[int]:
        """The offset in the notebook's text of each character of `source`."""
        return [
            match.start()
            for piece in self._pieces
            for match in _ONE_CHARACTER.finditer(notebook, *piece.span)
        ]


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()


def code_cells(notebook: str) -> Iterator[Cell]:
    for number, cell in enumerate(_cells(notebook), 1):
        if not isinstance(cell, dict):
            raise UsageError(f"not a notebook: cell {number} is not a JSON object")
        if cell.get("cell_type") != "code":
            continue
        source = cell.get("source")
        pieces: list[Any] = source if isinstance(source, list) else [source]
        if not all(isinstance(piece, str) for piece in pieces):
            raise UsageError(f"not a notebook: the source of cell {number} is not text")
        yield Cell(number, pieces)


def _cells(notebook: str) -> list[object]:
    try:
        content = _PlacingDecoder().decode(notebook)
    except ValueError as error:
        raise UsageError(f"not a notebook: invalid JSON ({error})") from None
    except RecursionError:
        raise UsageError("not a notebook: its JSON is nested too deeply") from None
    cells = content.get("cells") if isinstance(content, dict) else None
    if not isinstance(cells, list):
        raise UsageError("not a notebook of format 4: it has no list of cells")
    return cells
