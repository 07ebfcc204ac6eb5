"""The doctor: the machine, the installed packages, and the fix for what is wrong."""

from . import installs, machine, trial
from .findings import Section, show_findings, show_rows

__all__ = ["run"]


def run(check: bool, device: int | None = None) -> bool:
    """Prints the report, and returns False if something is wrong. Starts no CUDA here.

    With `check`, child processes try one GPU: the ordinal `device`, or else the current one.
    """
    sections: list[Section] = []
    for examine in (machine.hardware, machine.settings, installs.libraries):
        sections.append(examine())
        show_rows(sections[-1])
    if check:
        sections.append(trial.attempt(device))
    findings = [finding for section in sections for finding in section.findings]
    show_findings(findings)
    return not any(finding.wrong for finding in findings)
