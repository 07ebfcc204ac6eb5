"""The shape of a `__shared__`, `__constant__` or `__device__` array, from its declaration."""

import math
import re

_MOST_SUBSTITUTIONS = 4


def shape_of(name: str, source: str, items: int) -> tuple[int, ...]:
    """Returns the shape, or () if the source does not tell. The array holds `items` numbers."""
    declared = (
        rf"__(?:shared|constant|device)__[^;(]*\b{re.escape(name)}((?:\s*\[[^\[\]]+\])+)\s*[;,=]"
    )
    shapes = {_shape(each, source, items) for each in re.findall(declared, source)}
    return shapes.pop() if len(shapes) == 1 else ()


def _shape(brackets: str, source: str, items: int) -> tuple[int, ...]:
    texts = re.findall(r"\[([^\]]+)\]", brackets)
    shape = [_length(each, source) for each in texts]
    if 0 in shape and len(texts) > 1 and len(set(texts)) == 1:  # as in [TILE][TILE], of a template
        shape = [round(items ** (1 / len(texts)))] * len(texts)
        return tuple(shape) if math.prod(shape) == items else ()
    return tuple(shape) if 0 not in shape and items and not items % math.prod(shape) else ()


def _length(text: str, source: str) -> int:
    """Returns the value of a sum of products of numbers and named constants, or else 0."""

    def value(name: re.Match[str]) -> str:
        macro, constant = rf"#\s*define\s+{name[0]}\s", rf"\bconst[\w ]*\b{name[0]}\s*="
        definition = rf"(?m)(?:{macro}|{constant})([\w +*]+)(?=;|\r?$|//|/\*)"
        values = {each.strip() for each in re.findall(definition, source)}
        return values.pop() if len(values) == 1 else "?"

    for _ in range(_MOST_SUBSTITUTIONS):
        text = re.sub(r"\b[A-Za-z_]\w*", value, text)
    if not re.fullmatch(r"\s*\d+\s*([+*]\s*\d+\s*)*", text):
        return 0
    return sum(math.prod(map(int, term.split("*"))) for term in text.split("+"))
