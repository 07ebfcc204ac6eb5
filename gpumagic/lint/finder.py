"""The unchecked launches in one piece of CUDA source."""

import re
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from .expressions import TORCH_CHECKS, Code, Launch, Names
from .flow import UNCHECKED, Flow
from .preprocessor import Macro, preprocess
from .tokens import Lines, Silencer, tokenize

_MAY_LAUNCH = re.compile(r"<<[ \t]*+<|cudaLaunch")
_EARLIER_LAUNCH = Launch(-1, 0, "")


class Finding(NamedTuple):
    """An unchecked launch."""

    offset: int
    message: str


def find_unchecked(source: str, checks: Iterable[str] = ()) -> list[Finding]:
    """The findings, in order. `checks` are more names that count as a launch check."""
    if not _MAY_LAUNCH.search(source):
        return []
    items, silencers = tokenize(source)
    unit = preprocess(items)
    names = Names({*TORCH_CHECKS, *checks})
    findings, left_to_users = _read_macros(unit.macros, names)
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


def _read_macros(
    macros: list[Macro], names: Names
) -> tuple[dict[Launch, str], dict[str, list[Launch]]]:
    """Learns which macros check and which launch.

    Returns the findings inside macros, and the launches that each leaves for its user to check.
    """
    findings: dict[Launch, str] = {}
    left_to_users: dict[str, list[Launch]] = {}
    given, not_checks = set(names.checks), set()
    for name, body in macros:
        flow = Flow(Code(body, names))
        waiting = flow.run({_EARLIER_LAUNCH})
        if flow.findings.pop(_EARLIER_LAUNCH, None) or _EARLIER_LAUNCH in waiting:
            not_checks.add(name)
        # A macro that checks in one build and not in another is a conditional check.
        if name in given or name not in not_checks:
            names.checks.add(name)
        else:
            names.checks.discard(name)
        findings |= flow.findings
        if launches := waiting - {_EARLIER_LAUNCH}:
            names.launchers.add(name)
            left_to_users.setdefault(name, []).extend(launches)
    return findings, left_to_users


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
