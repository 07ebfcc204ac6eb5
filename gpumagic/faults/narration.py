"""A site in words: the lines of a message stack, and the frames behind them."""

from dataclasses import astuple

from ..marks import sources
from ..marks.sites import SharedCalls, Site
from ..marks.sources import Line
from .history import ErrorRecord, Frame

_MOST_FRAMES = 12
_MOST_PLACES = 6
_FOLDED = " more frames, in gpumagic.last_error().stack"


def _lines(site: Site) -> list[Line]:
    """Returns the site's stack, without the top level of %time or exec, which has no source."""
    found = site.located()
    return [each for each in found if each.text or "<" not in each.file or "<" not in each.function]


def frames(site: Site) -> list[Frame]:
    return [Frame(*line) for line in _lines(site)]


def called(name: str, is_kernel: bool) -> str:
    return f"kernel {name}" if is_kernel else name


def headline(site: Site) -> str:
    """Returns a text such as `embedding, on a table of 100 rows (call 138 from here)`."""
    call = site.call
    text = called(site.kernel or "", call is None or call.is_kernel)
    if call and call.bounds:
        text += f", {call.bounds}"
    if call and call.number > 1:
        text += f" (call {call.number:,} from {'this line' if call.by_line else 'here'})"
    return text


def inside(site: Site) -> list[str]:
    """Returns the lines for what lies between a site's call and its statement, innermost first."""
    inner, (first, last) = _lines(site), site.lines or (0, -1)
    own = [n for n, f in enumerate(inner) if f.file == site.file and first <= f.line <= last]
    if own:  # the statement's own frame says more only if it is past the first line
        inner = inner[: own[-1] + (inner[own[-1]].line != first)]
    lines = [sources.describe(frame) for frame in inner]
    if (spare := len(lines) - _MOST_FRAMES) > 1:
        half = _MOST_FRAMES // 2
        lines[half:-half] = [f"... {spare}{_FOLDED}"]
    lines += site.annotations
    for line, count, value in reversed(site.iterations):
        shown = f" ({value})" if value else ""
        lines.append(f"in iteration {count}{shown} of the loop at line {line}")
    return lines


def unfolded(record: ErrorRecord) -> list[str]:
    """Returns a record's messages, with the frames that a deep stack's report leaves out."""
    lines: list[str] = []
    for line in record.messages:
        if line.startswith("... ") and line.endswith(_FOLDED) and record.stack:
            folded = record.stack[_MOST_FRAMES // 2 :][: int(line.split()[1])]
            lines += [sources.describe(Line(*astuple(frame))) for frame in folded]
        else:
            lines.append(line)
    return lines


def shared_calls(shared: SharedCalls) -> list[str]:
    which = f"calls {shared.first:,}-{shared.last:,}" if shared.first else "several threads' calls"
    lines = [f"while running one of {which}, which share a mark, or work among or after them:"]
    for name, is_kernel, stack in list(shared.places.values()):
        where = "".join(f", {sources.describe(sources.locate(*each))}" for each in stack)
        lines.append(f"  {called(name, is_kernel)}{where}")
    lines = list(dict.fromkeys(lines))
    if (spare := len(lines) - 1 - _MOST_PLACES) > 1:
        lines[1 + _MOST_PLACES :] = [f"  and {spare} more places"]
    return lines
