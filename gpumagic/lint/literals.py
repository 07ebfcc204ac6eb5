"""The value of a Python string literal, with the place of each character.

`ast` gives values but not places, so the escapes are found here and decoded one at a time.
"""

import codecs
import re
from collections.abc import Iterator

_OPENING = re.compile(r"""(\w*)('{3}|"{3}|'|")""")
_ESCAPE = r"""\\(?:\r?\n|[\\'"abfnrtv]|[0-3]?[0-7]{1,2}|x\w\w|u\w{4}|U\w{8}|N\{[\w -]*+\})"""
_FIELD = r"\{\{|\}\}|\{"
_TEMPLATE_FIELD = r"\{\w++\}"  # To be filled in by str.format.
_IN_FIELD = re.compile(r"""[{}]|'[^'\n]*+'|"[^"\n]*+\"""")


def characters(literal: str) -> Iterator[tuple[str, int]]:
    """Each character of the value, and its offset in `literal`. A field reads as one name."""
    opening = _OPENING.match(literal)
    if not opening:
        return
    prefix, at, end = opening[1].lower(), opening.end(), len(literal) - len(opening[2])
    fields = _FIELD if "f" in prefix or "t" in prefix else _TEMPLATE_FIELD
    special = re.compile(fields if "r" in prefix else f"{_ESCAPE}|{fields}")
    while match := special.search(literal, at, end):
        start = match.start()
        yield from zip(literal[at:start], range(at, start), strict=True)
        at = match.end()
        if match[0] in ("{{", "}}"):
            value = match[0][0]
        elif match[0].startswith("{"):
            at = _field_end(literal, start, end)
            value = re.sub(r"\W+", "_", literal[start:at]).strip("_") or "_"
        else:
            value = _unescape(match[0])
        yield from ((character, start) for character in value)
    yield from zip(literal[at:end], range(at, end), strict=True)


def _field_end(literal: str, start: int, end: int) -> int:
    depth = 0
    for match in _IN_FIELD.finditer(literal, start, end):
        depth += (match[0] == "{") - (match[0] == "}")
        if not depth:
            return match.end()
    return end


def _unescape(escape: str) -> str:
    try:
        return codecs.decode(escape.replace("\r", ""), "unicode_escape")
    except UnicodeError:
        return escape
