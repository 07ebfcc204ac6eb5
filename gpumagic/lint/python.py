"""The strings of Python source that hold a launch. The source need not parse."""

import io
import re
import tokenize
import warnings
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from .literals import characters

# Merge markers, here-strings and <<<placeholders>>> are not called as a launch is.
_LAUNCH = re.compile(
    r"[\w>})]\s*+<<<(?!<)(?P<configuration>(?:(?!<<<)[^;]){1,1000}?)>>>(?P<gap>[\s\\]*+)\("
)
_PYTHON_MAGIC = re.compile(r"\s*+%(?:time|timeit|prun)\b")
_OTHER_MAGIC = re.compile(r"\s*+(?:[\w., ]++=\s*+)?[%!].*+")


class CudaString(NamedTuple):
    """A string's value, and the offset in the Python source of each of its characters."""

    source: str
    offsets: list[int]


class _Token(NamedTuple):
    kind: int
    start: int
    end: int


def cuda_strings(python: str) -> Iterator[CudaString]:
    if "<<<" not in python:
        return
    for literals, alone in _strings(python):
        if not any("<" in python[start:end] for _, start, end in literals):
            continue
        placed = [
            (character, start + at)
            for _, start, end in literals
            for character, at in characters(python[start:end])
        ]
        source = "".join(character for character, _ in placed)
        is_prose = alone and ";" not in source
        launches = _LAUNCH.finditer(source)
        if not is_prose and any(
            "," in each["configuration"] or not each["gap"] for each in launches
        ):
            yield CudaString(source, [at for _, at in placed])


def _strings(python: str) -> Iterator[tuple[list[_Token], bool]]:
    """Each run of adjacent literals, and whether it is a whole statement, as a docstring is."""
    run: list[_Token] = []
    before = tokenize.NEWLINE
    with warnings.catch_warnings(action="ignore"):  # Of odd escapes in f-strings.
        tokens = list(_Reader(python).tokens())
    for token in tokens:
        if token.kind == tokenize.STRING:
            run.append(token)
        elif token.kind not in (tokenize.NL, tokenize.COMMENT):
            if run:
                yield run, before == token.kind == tokenize.NEWLINE
            run, before = [], token.kind


class _Reader:
    """Python's tokenizer, kept from IPython's syntax and started again after each error."""

    def __init__(self, python: str) -> None:
        self._lines = io.StringIO(python).readlines()
        self._starts = [0, *accumulate(map(len, self._lines))]
        self._next = 0
        self._between_statements = True

    def tokens(self) -> Iterator[_Token]:
        while self._next < len(self._lines):
            first, self._between_statements = self._next, True
            try:
                yield from self._until_error(first)
            except (tokenize.TokenError, SyntaxError, ValueError, SystemError):
                self._next = max(self._next, first + 1)
            yield _Token(tokenize.NEWLINE, 0, 0)

    def _until_error(self, first: int) -> Iterator[_Token]:
        brackets, open_strings = 0, []
        for token in tokenize.generate_tokens(self._readline):
            row = min(first + token.start[0] - 1, len(self._lines))
            start = self._starts[row] + token.start[1]
            end, name = start + len(token.string), tokenize.tok_name[token.type]
            # From Python 3.12, an f-string comes in parts.
            if name.endswith("STRING_START"):
                open_strings.append(start)
            elif name.endswith("STRING_END"):
                start = open_strings.pop()
                if not open_strings:
                    yield _Token(tokenize.STRING, start, end)
            elif not open_strings:
                if name == "OP":
                    brackets += (token.string in "([{") - (token.string in ")]}")
                if name in ("NEWLINE", "NL") and brackets <= 0:
                    self._between_statements = True
                yield _Token(token.type, start, end)

    def _readline(self) -> str:
        if self._next == len(self._lines):
            return ""
        line = self._lines[self._next]
        self._next += 1
        if self._between_statements:
            if magic := _PYTHON_MAGIC.match(line) or _OTHER_MAGIC.match(line):
                line = line[magic.end() :]
                self._starts[self._next - 1] += magic.end()
            # Without indentation there is none to get wrong.
            indent = len(line) - len(line.lstrip(" \t"))
            self._starts[self._next - 1] += indent
            line = line[indent:] or "\n"
        self._between_statements = False
        return line
