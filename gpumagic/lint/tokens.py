"""A tokenizer for CUDA C++. No pattern here backtracks."""

import re
from bisect import bisect_right
from typing import NamedTuple

SILENCER = "gpumagic: ignore"
OPENERS = {"(": ")", "[": "]", "{": "}", "#if": "#endif"}
CLOSERS = {closer: opener for opener, closer in OPENERS.items()}

_TOKEN = re.compile(
    r"""
      (?P<newline> \n )
    | (?P<space> (?: [^\S\n] | \\[ \t\r]*+\n )++ )
    | (?P<comment> //(?: \\\r?\n | [^\n] )*+ | /\*.*?(?: \*/ | \Z ) )
    | (?P<literal>
          (?:u8|[uUL])?R"(?P<fence> [^\s()\\]{0,16}+ )\(.*?(?: \)(?P=fence)" | \Z )
        | "(?: \\\r?. | [^"\\\n] )*+"?
        | '(?: \\\r?. | [^'\\\n] )*+'?
        | \d(?: '?[\w.] )*+ )
    | (?P<chevrons> <<[ \t]*+<(?!<) )  # Formatters write `<< <`, which nvcc accepts.
    | [\w$]++ | <{4,}+ | :: | -> | && | \|\| | [-+*/%&|^=!<>]= | .
    """,
    re.VERBOSE | re.DOTALL,
)
_SILENCER = re.compile(r"gpumagic:\s*+ignore\b")


class Token(NamedTuple):
    """A word, a literal or a sign of the source."""

    text: str
    offset: int


class Directive(NamedTuple):
    """A preprocessor line. `tokens` are those after the `#`."""

    tokens: list[Token]
    offset: int


class Silencer(NamedTuple):
    """A silencing comment. One that is alone on its line speaks of the next line."""

    offset: int
    alone: bool


class Lines:
    """A map from offsets to lines and columns, both counted from 1."""

    def __init__(self, text: str) -> None:
        self._starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def line(self, offset: int) -> int:
        return bisect_right(self._starts, offset)

    def column(self, offset: int) -> int:
        return offset - self._starts[self.line(offset) - 1] + 1


def tokenize(source: str) -> tuple[list[Token | Directive], list[Silencer]]:
    items: list[Token | Directive] = []
    silencers = []
    directive = None
    line_is_empty = True
    for match in _TOKEN.finditer(source):
        kind, offset = match.lastgroup, match.start()
        if kind == "newline":
            directive, line_is_empty = None, True
        elif kind == "comment":
            if _SILENCER.search(match[0]):
                line_start = offset
                while line_start and source[line_start - 1] in " \t":
                    line_start -= 1
                alone = not line_start or source[line_start - 1] == "\n"
                silencers.append(Silencer(match.end() - 1, alone))
        elif kind != "space":
            token = Token({"literal": '""', "chevrons": "<<<"}.get(kind or "", match[0]), offset)
            if match[0] in ("0", "1"):  # `#if 0` and `#if 1` need their value.
                token = Token(match[0], offset)
            if directive:
                if len(directive.tokens) == 1 and directive.tokens[0].text == "include":
                    token = Token(match[0], offset)  # The header's name.
                directive.tokens.append(token)
            elif token.text == "#" and line_is_empty:
                items.append(directive := Directive([], offset))
            else:
                items.append(token)
            line_is_empty = False
    return items, silencers


def pair_brackets(words: list[str]) -> dict[int, int]:
    """Maps each opening bracket's index to its closer's, or to the end if it has none."""
    closer_of = {}
    stack: list[int] = []
    open_count = dict.fromkeys(OPENERS, 0)
    for index, word in enumerate(words):
        if word in OPENERS:
            stack.append(index)
            open_count[word] += 1
        elif word in CLOSERS and open_count[CLOSERS[word]]:
            while True:
                opener = stack.pop()
                closer_of[opener] = index
                open_count[words[opener]] -= 1
                if words[opener] == CLOSERS[word]:
                    break
    return closer_of | dict.fromkeys(stack, len(words))
