"""A preprocessor that separates macros from code, and keeps the `#if` branches.

Branches that hold whole statements stay between `#if`, `#else` and `#endif` tokens, to be read as
alternatives. Others are joined, since they are parts of one statement.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .tokens import Directive, Token

_DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
_STATEMENT_ENDS = {";", "}", ")", "#if", "#else", "#endif"}


class Macro(NamedTuple):
    """A `#define`."""

    name: str
    body: list[Token]
    parameters: list[str]


class Include(NamedTuple):
    """An `#include "name"`."""

    name: str


@dataclass
class Unit:
    """A run of code. `spares` are branches that repeat an earlier one's unclosed brackets."""

    code: list[Token] = field(default_factory=list)
    definitions: list[Macro | Include] = field(default_factory=list)
    spares: list[list[Token]] = field(default_factory=list)


@dataclass
class _Conditional:
    depth: int
    lowest_depth: int
    inside_dead_code: bool
    live: bool = False
    exhausted: bool = False
    whole_statements: bool = True
    branch_depth: int = 0
    markers: list[int] = field(default_factory=list)


class _Reader:
    def __init__(self) -> None:
        self.unit = Unit()
        self.open: list[_Conditional] = []
        self.depth = 0

    @property
    def live(self) -> bool:
        return not self.open or self.open[-1].live

    def add(self, token: Token) -> None:
        self.unit.code.append(token)
        self.depth += _DEPTH_CHANGE.get(token.text, 0)
        self._note_depth(self.depth)

    def obey(self, directive: Directive) -> None:
        name, *rest = [token.text for token in directive.tokens] or [""]
        if name in ("if", "ifdef", "ifndef"):
            self.open.append(_Conditional(self.depth, self.depth, not self.live))
            self._begin_branch(rest, directive.offset)
        elif name in ("else", "elif", "elifdef", "elifndef") and self.open:
            self._end_branch()
            self._begin_branch(["1"] if name == "else" else rest, directive.offset)
        elif name == "endif" and self.open:
            self.close(directive.offset)
        elif name == "define" and rest and self.live:
            self.unit.definitions.append(_macro(directive.tokens[1:]))
        elif name == "include" and rest and rest[0].startswith('"') and self.live:
            self.unit.definitions.append(Include(rest[0].strip('"')))

    def close(self, offset: int) -> None:
        self._end_branch()
        self._begin_branch(["1"], offset)  # Without an `#else`, the alternative is nothing.
        conditional, code = self.open.pop(), self.unit.code
        self._note_depth(conditional.lowest_depth)
        if conditional.whole_statements and len(conditional.markers) > 1:
            code.append(Token("#endif", offset))
        else:
            for index in conditional.markers:
                code[index] = Token("", offset)

    def _note_depth(self, depth: int) -> None:
        if self.open:
            self.open[-1].lowest_depth = min(self.open[-1].lowest_depth, depth)

    def _begin_branch(self, condition: list[str], offset: int) -> None:
        conditional = self.open[-1]
        never = conditional.inside_dead_code or condition in (["0"], ["false"])
        conditional.live = not (never or conditional.exhausted)
        conditional.exhausted |= condition in (["1"], ["true"])
        if conditional.live:
            conditional.branch_depth = self.depth
            conditional.markers.append(len(self.unit.code))
            self.unit.code.append(Token("#else" if conditional.markers[1:] else "#if", offset))

    def _end_branch(self) -> None:
        conditional, code = self.open[-1], self.unit.code
        if not conditional.live:
            return
        start = conditional.markers[-1] + 1
        unbalanced = self.depth != conditional.branch_depth
        if (
            unbalanced
            or conditional.lowest_depth < conditional.depth
            or (code[-1].text and code[-1].text not in _STATEMENT_ENDS)
            or (start < len(code) and code[start].text == "else")
        ):
            conditional.whole_statements = False
        if unbalanced and conditional.branch_depth != conditional.depth:
            self.unit.spares.append([token for token in code[start:] if token.text])
            del code[start:]
            self.depth = conditional.branch_depth


def _macro(tokens: list[Token]) -> Macro:
    name, *body = tokens
    parameters = []
    if body and body[0] == Token("(", name.offset + len(name.text)):
        last = next((index for index, token in enumerate(body) if token.text == ")"), len(body))
        parameters = "".join(token.text for token in body[1:last]).split(",")
        body = body[last + 1 :]
    return Macro(name.text, body, parameters)


def preprocess(items: list[Token | Directive]) -> Unit:
    reader = _Reader()
    for item in items:
        if isinstance(item, Directive):
            reader.obey(item)
        elif reader.live:
            reader.add(item)
    while reader.open:
        reader.close(items[-1].offset)
    reader.unit.code = [token for token in reader.unit.code if token.text]
    return reader.unit
