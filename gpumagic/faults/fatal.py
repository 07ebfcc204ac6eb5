"""The reports of fatal faults, and of the later errors that repeat them."""

import dataclasses

from ..core import codes
from ..core.device import Device
from ..core.health import health
from ..core.report import Blame, Certainty, Evidence, Kind, Report
from ..marks.sites import Site
from ..session import session
from . import bad_values, blame, building, evidence, locating, raising, survival
from .building import optional
from .findings import NotChecked
from .locating import Verdict
from .survival import Gpus


def complete(report: Report, error: BaseException, gpus: Gpus, origin: Verdict | None) -> Report:
    """Completes the report of a new fatal fault. `origin` is given if a wait has proved it."""
    dead, log = gpus.newly_dead(), report.evidence
    report.kind, report.sticky, report.evidence = Kind.FATAL, True, []
    asserts = []
    with optional(report, "assert text"):
        asserts = evidence.asserts(report.code, dead)
    if origin is None and dead:
        origin = blame.after_fault(dead, report.code)
    verdict = origin or blame.without_a_guard(gpus.dead)
    if report.code == codes.ASSERT and dead:
        with optional(report, "bad value"):
            verdict = _with_bad_value(report, verdict, dead)
    if len(dead) == 1:
        verdict.device = verdict.device or dead[0]

    is_placed = verdict.blame.statement is not None
    if noticed := raising.where_noticed(error, verdict.site):
        report.evidence.append(Evidence(noticed, is_best=not is_placed))
    report.evidence += [Evidence(text, is_best=report.indices is None) for text in asserts]
    report.evidence += [each._replace(is_best=not (is_placed or asserts)) for each in log]
    for finding in verdict.site.call.findings if verdict.site and verdict.site.call else ():
        if isinstance(finding, NotChecked):
            report.notes.append(f"--check could not catch it: {finding.reason}.")
    _add_losses(report, gpus)
    return building.complete(report, verdict)


def _add_losses(report: Report, gpus: Gpus) -> None:
    if report.code is not None and not session.isolated:
        with optional(report, "list of lost variables"):
            report.outcome = survival.losses(gpus)


def _with_bad_value(report: Report, verdict: Verdict, dead: list[Device]) -> Verdict:
    """Adds a failed assert's bad value to the report. Returns the verdict that the value proves."""
    found = bad_values.find(dead)
    if found is None or (site := found[0].site) is None:
        verdict.doubts += bad_values.why_unknown(verdict.site)
        return verdict
    snapshot, bad = found
    report.indices, report.has_nan = bad.batch(), bad.is_nan
    report.details += bad.messages
    report.remedies = [bad.fix]
    if verdict.site is None or verdict.site.call is not site.call:
        verdict = locating.at_site(site, Certainty.QUEUED, snapshot.marks)
    verdict.blame.operands = ""
    verdict.doubts, verdict.gaps = [], set()  # no other work is a suspect
    return verdict


def raised_at_last(first: Report, error: BaseException) -> Report:
    """Returns the report of a fault that a query had found, now that a call has raised it."""
    report = dataclasses.replace(first, evidence=list(first.evidence), notes=list(first.notes))
    if noticed := raising.where_noticed(error, None):
        report.evidence.insert(0, Evidence(noticed, is_best=first.blame.statement is None))
    _add_losses(report, survival.probe())
    return report


def repeat(first: Report, gpus: Gpus, device: Device | None) -> Report:
    """Returns the report of an error on that device, which only repeats an earlier fault."""
    place = "an earlier fault"
    if first.cell is not None:
        relation = "of" if first.lines else "noticed in"
        place = f"the fault {relation} {Site(first.cell, '', first.lines).place()}"
    notes = []
    if device in health.born_dead:
        notes.append(
            f"{device} was never seen to work after that fault, so its error is taken for the "
            "same one."
        )
    return dataclasses.replace(
        first,
        kind=Kind.REPEAT,
        details=[f"this is no new error: it repeats {place}"],
        blame=Blame(),
        evidence=[],
        outcome=survival.unusable(gpus),
        notes=notes,
        remedies=[],
    )
