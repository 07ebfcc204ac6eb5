"""What the doctor found, and how it is printed."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.notices import encodable
from ..memory.kept_by_ipython import current_shell

_LABEL_WIDTH = 22


class Finding(NamedTuple):
    """A problem or a note, with its fix."""

    wrong: bool
    text: str
    advice: str
    commands: tuple[str, ...]


@dataclass
class Section:
    """A part of the doctor's output."""

    title: str
    rows: list[tuple[str, str]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def row(self, label: str, value: str) -> None:
        self.rows.append((label, value))

    def problem(self, text: str, advice: str, *commands: str) -> None:
        self.findings.append(Finding(True, text, advice, commands))

    def note(self, text: str, advice: str = "", *commands: str) -> None:
        self.findings.append(Finding(False, text, advice, commands))


def say(text: str) -> None:
    print(encodable(text, sys.stdout), flush=True)


def show_row(label: str, value: str) -> None:
    say(f"  {label:<{_LABEL_WIDTH}} {value}")


def show_rows(section: Section) -> None:
    say(section.title)
    for label, value in section.rows:
        show_row(label, value)


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in sorted(findings, key=lambda each: not each.wrong):
        say(f"\n{'problem' if finding.wrong else 'note'}: {finding.text}")
        if finding.advice:
            say(f"  {'fix' if finding.wrong else 'help'}: {finding.advice}")
        for command in finding.commands:
            say(f"      {'%' if command.startswith('pip ') and current_shell() else ''}{command}")
    count = sum(finding.wrong for finding in findings)
    say(f"\n{count or 'No'} problem{'' if count == 1 else 's'} found.")
    if count and current_shell():
        say("Restart the kernel after a fix.")
