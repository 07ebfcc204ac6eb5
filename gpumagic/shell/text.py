"""The input transformer: `%%device` lines become markers, and the body stays Python.

IPython then sees the real body, so `await`, semicolons, history and line numbers are as in any
cell. The AST transformer turns each marker into a `with` block.
"""

import ast
import re
from typing import Any

from ..session import RUNNER, inside_a_cell

_DOCSTRING = r"""[rRuU]?("{3}|'{3}|"|').*?\1"""


def marker(header: str) -> str:
    """A call that raises, so that a cell whose marker was not replaced never runs unguarded."""
    return f"{RUNNER}({f'%%device {header}'.strip()!r})"


def _first_code(lines: list[str], start: int = 0) -> int:
    for index in range(start, len(lines)):
        if lines[index].strip() and not lines[index].lstrip().startswith("#"):
            return index
    return len(lines)


def _header_at(lines: list[str], index: int) -> str | None:
    words = lines[index].split(maxsplit=1) if index < len(lines) else []
    return "".join(words[1:]).rstrip() if words and words[0] == "%%device" else None


class HeaderTransformer:
    """The input transformer of one shell."""

    has_side_effects = True  # keeps it out of the terminal's test for complete input

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        if "%%device" not in "".join(lines):
            return lines
        index = _first_code(lines)
        header = _header_at(lines, index)
        if header is None:
            return lines
        if inside_a_cell():  # the real magic takes it, and looks for it on line 1
            return [f"%%device {header}\n", *["\n"] * index, *lines[index + 1 :]]
        return self.marked(lines)

    def marked(self, lines: list[str]) -> list[str]:
        """Replaces the cell's headers with markers, so that every line keeps its number."""
        first = index = _first_code(lines)
        head = [line.lstrip() or "\n" for line in lines[:index]]
        while (header := _header_at(lines, index)) is not None:
            following = _first_code(lines, index + 1)
            between = [line.lstrip() or "\n" for line in lines[index + 1 : following]]
            head += [f"{marker(header)}\n", *between]
            index = following
        if not head[0].strip():  # IPython would drop leading blank lines
            head[0], head[first], first = head[first], head[0], 0
        body = self._as_own_cell(lines[index:])
        if any("__future__" in line for line in body):
            head[first] = _take_future_imports(body) + head[first]
        return head + body

    def _as_own_cell(self, body: list[str]) -> list[str]:
        """Applies the rules that look at a cell's first line: magics, indents and prompts."""
        if (
            len(body) == 1
            and body[0][:1].isalpha()
            and body[0].split()[0] in self._shell.magics_manager.magics["line"]
        ):
            return [self._shell.prefilter_manager.prefilter_lines(body[0]).rstrip("\n") + "\n"]
        if not body or not body[0].startswith(("%%", " ", "\t", ">>>", "In [")):
            return body
        text: str = self._shell.input_transformer_manager.transform_cell("".join(body))
        return text.splitlines(keepends=True)


def _take_future_imports(body: list[str]) -> str:
    """Removes the `__future__` imports from the body, and returns them as one line's start."""
    # They must come first, so they go before the marker.
    names: list[str] = []
    pattern = r"^from\s+__future__\s+import\s+(?:\([^)]*\)|[^\n;#]*)"
    text = "".join(body)
    position = len(match[0]) if (match := re.match(_DOCSTRING, text, re.DOTALL)) else 0
    while found := re.compile(rf"(?:\s|#[^\n]*\n)*?({pattern})", re.M).match(text, position):
        try:
            names.append(ast.unparse(ast.parse(found[1])))
        except SyntaxError:
            break
        filler = "pass" + "\n" * found[1].count("\n")
        text = text[: found.start(1)] + filler + text[found.end(1) :]
        position = found.start(1) + len(filler)
    body[:] = text.splitlines(keepends=True)
    return "".join(f"{name}; " for name in names)
