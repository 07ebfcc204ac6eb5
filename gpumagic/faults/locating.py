"""Turns a site, which holds code objects, into the blame of a report."""

from dataclasses import dataclass, field

from ..core.device import Device
from ..core.report import Blame, Certainty, Excerpt, Line, Statement
from ..core.stream import Stream
from ..marks import sources, stream_variables
from ..marks.sites import CoalescedCalls, Site
from ..marks.stream_marks import StreamMarks
from .remedies import Gap

_MOST_PLACES = 6
_LONGEST_EXCERPT = 4


@dataclass
class Verdict:
    """What the evidence says of a failure's origin. `site` is set only if there is exactly one."""

    blame: Blame = field(default_factory=Blame)
    site: Site | None = None
    device: Device | None = None
    stream: str | None = None
    doubts: list[str] = field(default_factory=list)
    gaps: set[Gap] = field(default_factory=set)


def from_clues(*clues: str) -> Verdict:
    """Returns a verdict that names no site."""
    return Verdict(Blame(clues=list(clues)))


def at_site(site: Site, certainty: Certainty, on: Stream | StreamMarks | None = None) -> Verdict:
    """Returns the verdict that names a site, and its stream if that is known."""
    site = site.with_lines()
    verdict = Verdict(blame_of(site, certainty), site)
    if on is not None:
        verdict.device, verdict.stream = on.device, stream_name(on)
    if site.coalesced and site.coalesced.is_timed:
        verdict.gaps.add(Gap.TIMED_CALLS)
    elif site.coalesced and site.coalesced.first:
        verdict.gaps.add(Gap.COALESCED_CALLS)
    return verdict


def blame_of(site: Site, certainty: Certainty = Certainty.QUEUED) -> Blame:
    site = site.with_lines()
    blame = Blame(certainty, frames=site.inner_lines(), blocks=list(site.annotations))
    if site.kernel:
        blame.call = _called(site.kernel, site.call is None or site.call.is_kernel)
    if site.call:
        blame.operands, blame.count = site.call.bounds, site.call.number
    if site.coalesced:
        blame.clues = _coalesced(site.coalesced)
    for line, count, value in reversed(site.iterations):
        shown = f" ({value})" if value else ""
        blame.blocks.append(f"in iteration {count}{shown} of the loop at line {line}")
    if place := site.place():
        blame.statement = Statement(place, site.text())
    if blame.frames:
        blame.excerpt = excerpt_of(blame.frames[0])
    elif site.lines and (text := site.first_line()):
        first, last = site.lines
        # A call is known to be on the first line. Without one, any line of the statement may be it.
        last = first if site.call else last
        blame.excerpt = excerpt_of(Line("", site.file, first, text, site.cell), last)
    return blame


def excerpt_of(line: Line, last: int | None = None, is_cuda: bool = False) -> Excerpt | None:
    """Returns the source around a line, or around the lines from it to `last`."""
    if not line.text:
        return None
    marked = range(line.line, (last or line.line) + 1)
    source = [each.rstrip() for each in sources.lines_of(line.file)]
    if line.text not in "".join(source[line.line - 1 : line.line]):  # edited, or generated code
        return Excerpt(line.line, [sources.as_typed(line.text)], marked, is_cuda)
    first, last = line.line, min(marked[-1], len(source))
    if first > 1 and source[first - 2]:
        first -= 1
    if last < len(source) and _continues(source[last], source[line.line - 1]):
        last += 1
    lines = source[first - 1 : last][:_LONGEST_EXCERPT]
    return Excerpt(first, [sources.as_typed(each) for each in lines], marked, is_cuda)


def _continues(following: str, line: str) -> bool:
    """Whether the following line is in the same block as a line, or closes that block."""
    indent = line[: len(line) - len(line.lstrip())]
    return bool(following) and (following.startswith(indent) or following.lstrip()[0] in ")]}")


def stream_name(stream: Stream | StreamMarks) -> str:
    """Returns a stream's name, which for a library's stream is that of its variable."""
    names = stream_variables.names_by_handle() if stream.name.startswith("0x") else {}
    return names.get(stream.handle, stream.name)


def _called(name: str, is_kernel: bool) -> str:
    return f"kernel {name}" if is_kernel else name


def _coalesced(calls: CoalescedCalls) -> list[str]:
    """Lists the calls that have one mark between them."""
    if calls.first and calls.first == calls.last:
        lead = f"while running call {calls.first:,}, which has no mark of its own, or later work:"
    else:
        which = f"calls {calls.first:,}-{calls.last:,}" if calls.first else "several threads' calls"
        lead = f"while running one of {which}, whose marks were coalesced, or work after them:"
    places = []
    for name, is_kernel, stack in list(calls.places.values()):
        where = "".join(f", {sources.describe(sources.locate(*each))}" for each in stack)
        places.append(f"  {_called(name, is_kernel)}{where}")
    places = list(dict.fromkeys(places))
    if (spare := len(places) - _MOST_PLACES) > 1:
        places[_MOST_PLACES:] = [f"  and {spare} more places"]
    return [lead, *places]
