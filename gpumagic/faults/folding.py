"""Shortens a deep stack, so that the user's own lines and each `forward` stay in sight."""

import re
from collections.abc import Sequence

from ..core.report import Line
from ..marks import stacks

_WRAPPER = re.compile(r"__call__|_*(wrap|decorat|inner$|call_impl|fn$)\w*|\w*_wrapper")
_WORTHLESS, _LIBRARY, _FORWARD, _OWN = range(4)


def _worth(line: Line) -> int:
    if not stacks.is_installed(line.file):
        return _OWN
    if _WRAPPER.fullmatch(line.function):
        return _WORTHLESS
    return _FORWARD if line.function == "forward" else _LIBRARY


def _with_gaps(lines: Sequence[Line], shown: set[int]) -> list[Line | int]:
    rows: list[Line | int] = []
    before = -1
    for at in [*sorted(shown), len(lines)]:
        gap = lines[before + 1 : at]
        worthwhile = [each for each in gap if _worth(each) > _WORTHLESS]
        if worthwhile:
            rows.append(worthwhile[0] if len(worthwhile) == 1 else len(gap))
        rows += lines[at : at + 1]
        before = at
    return rows


def folded(lines: Sequence[Line], most: int) -> list[Line | int]:
    """Returns at most that many rows. Each is a line, or the number of lines left out there.

    The first line always stays.
    """
    worth = [_OWN + 1, *map(_worth, lines[1:])][: len(lines)]
    for least in (_LIBRARY, _FORWARD):
        shown = {at for at, each in enumerate(worth) if each >= least}
        if len(rows := _with_gaps(lines, shown)) <= most:
            return rows
    # From the middle outward, and the user's own last.
    for at in sorted(shown - {0}, key=lambda at: (worth[at], abs(at + 0.5 - len(lines) / 2))):
        shown.remove(at)
        if len(rows := _with_gaps(lines, shown)) <= most:
            break
    return rows
