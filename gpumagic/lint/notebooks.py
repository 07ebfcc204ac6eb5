"""A notebook's CUDA cells, and where their text lies in its file."""

import json
import json.scanner
import re
from collections.abc import Iterator
from typing import Any

from ..core.errors import UsageError

_CUDA_HEADER = re.compile(
    r"""\s*+%%(?:
          (?:cu|cuda|cuda_group_save)(?!\S)
        | (?:writefile|file)[ \t][^\n]*?\.cuh?["']?(?!\S)
    )[^\n]*+""",
    re.VERBOSE | re.IGNORECASE,
)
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


class CudaCell:
    """A cell of CUDA. `number` counts all cells from 1. In `source`, the magic's line is blank."""

    def __init__(self, number: int, source: str, pieces: list[_PlacedString]) -> None:
        self.number = number
        self.source = source
        self._pieces = pieces

    def offsets_in(self, notebook: str) -> list[int]:
        """The offset in the notebook's text of each character of `source`."""
        return [
            match.start()
            for piece in self._pieces
            for match in _ONE_CHARACTER.finditer(notebook, *piece.span)
        ]


def cuda_cells(notebook: str) -> Iterator[CudaCell]:
    for number, cell in enumerate(_cells(notebook), 1):
        if not isinstance(cell, dict):
            raise UsageError(f"not a notebook: cell {number} is not a JSON object")
        if cell.get("cell_type") != "code":
            continue
        source = cell.get("source")
        pieces: list[Any] = source if isinstance(source, list) else [source]
        if not all(isinstance(piece, str) for piece in pieces):
            raise UsageError(f"not a notebook: the source of cell {number} is not text")
        text = "".join(pieces)
        if header := _CUDA_HEADER.match(text):
            blank = re.sub(r"[^\n]", " ", header[0])
            yield CudaCell(number, blank + text[header.end() :], pieces)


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
