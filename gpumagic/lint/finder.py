"""The unchecked launches in one piece of CUDA source."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .expressions import Code, Launch
from .flow import UNCHECKED, Flow
from .macros import Macros
from .preprocessor import Include, Macro, preprocess
from .tokens import Lines, Silencer, tokenize

_MAY_LAUNCH = re.compile(r"<<[ \t]*+<|cudaLaunch|include[ \t]*+\"")


class Finding(NamedTuple):
    """An unchecked launch."""

    offset: int
    message: str


def find_unchecked(
    source: str,
    checks: Iterable[str] = (),
    included: Callable[[str], Iterable[Macro]] = lambda name: (),
) -> list[Finding]:
    """The findings, in order.

    `checks` are more names that count as a launch check. `included` gives a header's macros.
    """
    if not _MAY_LAUNCH.search(source):
        return []
    items, silencers = tokenize(source)
    unit = preprocess(items)
    macros = Macros(checks)
    names = macros.names
    findings: dict[Launch, str] = {}
    left_to_users: dict[str, list[Launch]] = {}
    for item in unit.definitions:
        if isinstance(item, Include):
            for macro in included(item.name):
                macros.learn(macro)  # What is wrong in a header is found by linting that.
        else:
            inside, left = macros.learn(item)
            findings |= inside
            left_to_users.setdefault(item.name, []).extend(left)
    for tokens in (unit.code, *unit.spares):
        flow = Flow(Code(tokens, names))
        waiting = flow.run(set())
        findings |= flow.findings
        if tokens is unit.code:  # A spare branch stops short of whatever follows it.
            findings |= dict.fromkeys(waiting, UNCHECKED)
    lines = Lines(source)
    for name, launches in left_to_users.items():
        if name not in names.used_launchers:
            findings |= dict.fromkeys(launches, UNCHECKED)
    return [
        Finding(launch.start, f"{launch.description} {findings[launch]}")
        for launch in _not_silenced(sorted(findings), silencers, lines)
    ]


def _not_silenced(launches: list[Launch], silencers: list[Silencer], lines: Lines) -> list[Launch]:
    unused = deque(sorted(lines.line(offset) + alone for offset, alone in silencers))
    kept = []
    for launch in launches:
        while unused and unused[0] < lines.line(launch.start):
            unused.popleft()
        if unused and unused[0] <= lines.line(launch.end):
            unused.popleft()
        else:
            kept.append(launch)
    return kept
