"""A deep stack in few lines, with the user's own lines and each `forward` in sight."""

import re
from collections.abc import Sequence

from . import sources, stacks
from .sources import Line

FOLDED = " more frames, in gpumagic.last_error().stack"
_WRAPPER = re.compile(r"__call__|_*(wrap|decorat|inner$|call_impl|fn$)\w*|\w*_wrapper")


def _worth(line: Line) -> int:
    if not stacks.is_installed(line.file):
        return 3
    return 0 if _WRAPPER.fullmatch(line.function) else 2 if line.function == "forward" else 1


def _with_gaps(lines: Sequence[Line], shown: set[int]) -> list[str]:
    texts: list[str] = []
    before = -1
    for at in [*sorted(shown), len(lines)]:
        gap = lines[before + 1 : at]
        if len(told := [each for each in gap if _worth(each)]) == 1:
            texts.append(sources.describe(told[0]))
        elif told:
            texts.append(f"... {len(gap)}{FOLDED}")
        texts += map(sources.describe, lines[at : at + 1])
        before = at
    return texts


def folded(lines: Sequence[Line], most: int) -> list[str]:
    """Describes the lines, innermost first, in about `most` texts. Packages' wrappers go first."""
    worth = [3 if not at else _worth(each) for at, each in enumerate(lines)]
    for least in (1, 2):
        shown = {at for at, each in enumerate(worth) if each >= least}
        if len(texts := _with_gaps(lines, shown)) <= most + 1:
            return texts
    # From the middle outward, and the user's own last.
    for at in sorted(shown, key=lambda at: (worth[at], abs(at + 0.5 - len(lines) / 2))):
        shown.remove(at)
        if len(texts := _with_gaps(lines, shown)) <= most + 1:
            break
    return texts
