"""The lines that an access may really belong to.

One that the optimiser has moved out of a loop loses its line, and seems to be of whichever came
before it. What uses the value that it loads, or makes the value that it stores, keeps the line.
"""

from collections.abc import Callable, Iterable, Iterator

from .syntax import NAME, Location, Statement

_MOST_STEPS = 4

RelatedLines = Callable[[], Iterable[tuple[Location, ...]]]


def _registers(operands: list[str]) -> set[str]:
    return set(NAME.findall(" ".join(operands)))


def related_lines(access: Statement, body: list[Statement]) -> Iterator[tuple[Location, ...]]:
    """Yields the lines of the instructions that the access's value links it to, nearest first."""
    given, taken = slice(1), slice(1, None)
    follows, leads_to = (given, taken) if access.opcode == "st" else (taken, given)
    wanted = _registers(access.operands[leads_to])
    for _ in range(_MOST_STEPS):
        found = [each for each in body if wanted & _registers(each.operands[follows])]
        yield from (each.lines for each in found)
        wanted = {
            name
            for each in found
            if each.opcode != "st"
            for name in _registers(each.operands[leads_to])
        }
