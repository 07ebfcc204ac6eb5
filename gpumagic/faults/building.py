"""The steps that every kind of report has in common."""

import contextlib
from collections.abc import Iterator

from ..backends.cuda import inventory
from ..core import ranks
from ..core.device import DeviceType
from ..core.report import Report
from ..marks import sites, tracker
from . import remedies
from .locating import Verdict


def lacking(part: str, failure: Exception) -> str:
    """Says why a part of a report could not be made."""
    reason = str(failure).partition("\n")[0]
    return f"gpumagic has no {part} for this error ({type(failure).__name__}: {reason})"


@contextlib.contextmanager
def optional(report: Report, part: str) -> Iterator[None]:
    """A block that gathers a part that the report can do without. Its failure becomes a note."""
    try:
        yield
    except Exception as failure:
        report.notes.append(lacking(part, failure))


def complete(report: Report, verdict: Verdict) -> Report:
    """Gives a report its origin and its remedies, and returns it."""
    report.blame, site = verdict.blame, verdict.site
    report.notes += verdict.doubts
    report.device = report.device or verdict.device
    report.stream = report.stream or verdict.stream
    report.process = ranks.host_and_rank()
    if report.device and report.device.type is DeviceType.CUDA and report.device.index is not None:
        report.device_name = inventory.name_of(report.device.ordinal)
    if site is not None:
        report.kernel, report.cell, report.lines = site.kernel, site.cell, site.lines
        if site.call is not None:
            frames = [*verdict.blame.kernel_frames, *site.located()]
            report.stack = [each for each in frames if each.has_source]

    # Annotations around a wait are not known to have been open at the launch.
    active = tracker.current()
    if not (site and site.lines and active and active.site):
        known = site.annotations if site else ()
        others = [text for text in sites.annotated.get() if text not in known]
        report.blame.noticed += [f"noticed during: {text}" for text in others]
    report.remedies = remedies.choose(report, site, verdict.gaps)
    return report
