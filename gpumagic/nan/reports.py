"""The NanError for a NaN or an infinity that has reached a place where it matters."""

from ..core.errors import NanError
from ..core.report import Certainty, Event, Kind, Report
from ..faults import attached, building, locating
from ..marks import sources, stacks
from .origins import Origin

_LEARNING_RATE = (
    "the loss had grown for many steps before this. Lower the learning rate, or clip the gradients"
)


_MASK = (
    "the program asked for that infinity, as for a mask, but it was never removed. Look for a "
    "label at a masked position, label smoothing, or a sum over masked values"
)


def error_of(headline: str, origin: Origin, has_grown: bool, outcome: str = "") -> NanError:
    """Returns the error, whose report leads with the infinity if the NaN came from one."""
    origins = [origin.cause, origin] if origin.cause else [origin]
    report = Report(Kind.NAN, headline, outcome=outcome)
    report.events = [_event(each, is_first=each is origins[0]) for each in origins]
    remedies = [each.remedy for each in origins if each.remedy]
    if origin.is_intended and not origin.is_nan:
        remedies.append(_MASK)
    report.remedies = [_LEARNING_RATE] if has_grown else remedies[:1]

    verdict = locating.at_site(origins[0].site, Certainty.CAUSED)
    # The events have shown the innermost line, and a module's path stands for a package's frames.
    callers = verdict.blame.frames[1:]
    verdict.blame.frames = [each for each in callers if not stacks.is_installed(each.file)]
    verdict.blame.excerpt = None
    error = NanError(headline)
    attached.set_report(error, building.complete(report, verdict))
    return error


def _event(origin: Origin, is_first: bool) -> Event:
    value = "NaN" if origin.is_nan else "inf"
    if not origin.operation:
        what = f"The {value} was already in {origin.tensor}, which was first read"
    else:
        what = f"It began as {value}" if is_first else "It became NaN"
        what += f" in {origin.operation}"
        if origin.is_backward:
            what += ", the backward pass of this line"
        what += ","
    line = next((each for each in origin.site.located() if each.has_source), None)
    places = [origin.module, sources.place_of(line) if line else ""]
    if place := ", ".join(filter(None, places)):
        what += f" in {place}"
    return Event(what.rstrip(","), line, origin.evidence)
