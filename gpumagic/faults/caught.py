"""The errors of what --check has caught. CUDA is still usable after each of them."""

from ..core.device import Device
from ..core.errors import BoundsError, LaunchError, RaceError
from ..core.report import Certainty, Kind, Report
from ..libraries.arrays import REDZONE
from ..libraries.hook_points import BadValue
from ..marks.sites import Site
from ..marks.stream_marks import StreamMarks
from . import attached, building, kernel_faults, locating, races
from .findings import Finding, KernelFault, RaceFinding, RedzoneWrite, RefusedLaunch


def error_of(finding: Finding, device: Device) -> LaunchError:
    """Returns the error for a check's finding. Its Python stack is added by `locate`."""
    kind: type[LaunchError] = BoundsError
    match finding:
        case BadValue():
            report = _bad_value(finding)
        case RedzoneWrite():
            report = _redzone_write(finding)
        case RefusedLaunch(kernel, problem):
            headline = f"{kernel} was not launched: {problem.what}"
            kind, report = LaunchError, Report(Kind.CAUGHT, headline, remedies=[problem.fix])
        case KernelFault():
            kind, report = kernel_faults.report_of(finding)
        case RaceFinding():
            kind, report = RaceError, races.report_of(finding)
    report.device = device
    error = kind(report.headline)
    attached.set_report(error, report)
    return error


def describe_interrupt(
    interrupt: BaseException, fault: KernelFault | RaceFinding, device: Device
) -> None:
    """Gives the interrupt that has stopped a kernel the report of that kernel's loop."""
    report = attached.report_of(error_of(fault, device))
    assert report is not None
    attached.set_report(interrupt, report)


def locate(error: BaseException, site: Site, marks: StreamMarks) -> None:
    """Adds the call's Python stack to the report of an error that one of its checks has raised."""
    report = attached.report_of(error)
    if report is None or report.kind is not Kind.CAUGHT or report.blame.statement is not None:
        return
    inside = report.blame
    verdict = locating.at_site(site, inside.certainty, marks)
    verdict.blame.call = verdict.blame.operands = ""  # the headline has them
    if inside.gpu_thread:
        verdict.blame.kernel_frames, verdict.blame.gpu_thread = (
            inside.kernel_frames,
            inside.gpu_thread,
        )
        verdict.blame.clues, verdict.blame.count = inside.clues, 0
    elif report.events:  # which show the kernel's lines
        verdict.blame.excerpt, verdict.blame.count = None, 0
    else:
        verdict.blame.certainty = Certainty.RAISED
    if inside.kernel_frames:
        verdict.blame.excerpt = inside.excerpt
    building.complete(report, verdict)
    report.stack[:0] = [each.line for each in report.events[:1] if each.line]
    attached.set_report(error, report)


def _bad_value(bad: BadValue) -> Report:
    headline, *details = bad.messages
    report = Report(Kind.CAUGHT, headline, details, remedies=[bad.fix], indices=bad.batch())
    report.has_nan = bad.is_nan
    report.outcome = "nothing was launched, and CUDA is still usable."
    return report


def _redzone_write(write: RedzoneWrite) -> Report:
    extent, size = write.extent, write.extent.itemsize
    allocated = len(extent.between_redzones or ())
    side = "past the end" if write.is_past_the_end else "before the start"
    more = " or more" if max(write.distances) >= (REDZONE - 1) // size else ""
    argument = f"argument {write.position + 1}"
    if write.name:
        argument += f" (`{write.name}`)"
    if extent.size * size != allocated:
        argument = f"the array behind {argument}"
    fix = "an index went below 0, as x[i - 1] does for the first thread"
    if write.is_past_the_end:
        fix = (
            "the grid may have more threads than there are elements. Test the index first, as in "
            "`if (i < n)`"
        )
    return Report(
        Kind.CAUGHT,
        f"{write.kernel} wrote {len(write.distances) * size} bytes{more} {side} of {argument}",
        details=[
            f"which has {allocated // size:,} elements of {extent.dtype}; "
            f"the farthest write was {max(write.distances) + 1}{more} {side}"
        ],
        outcome="CUDA is still usable, and those bytes were no other array's.",
        remedies=[fix],
    )
