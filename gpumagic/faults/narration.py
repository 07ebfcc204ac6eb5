"""A site in words: the lines of a message stack, and the frames behind them."""

from dataclasses import astuple

from ..marks import folding, sources
from ..marks.sites import CoalescedCalls, KernelStack, Site
from ..marks.sources import Line
from .history import ErrorRecord, Frame

_MOST_FRAMES = 12
_MOST_PLACES = 6


def frames(site: Site) -> list[Frame]:
    """Returns the site's stack, with the lines inside its kernel first if they are known."""
    findings = site.call.findings if site.call else ()
    inner = [line for each in findings if isinstance(each, KernelStack) for line in each.lines]
    return [Frame(*line) for line in [*inner, *site.located()] if line.has_source]


def called(name: str, is_kernel: bool) -> str:
    return f"kernel {name}" if is_kernel else name


def headline(site: Site, bounds: bool = True) -> str:
    """Returns a text such as `embedding, on a table of 100 rows (call 138 from here)`."""
    call = site.call
    text = called(site.kernel or "", call is None or call.is_kernel)
    if call and call.bounds and bounds:
        text += f", {call.bounds}"
    if call and call.number > 1:
        text += f" (call {call.number:,} from {'this line' if call.by_line else 'here'})"
    return text


def inside(site: Site) -> list[str]:
    """Returns what lies between the site's call and its statement, innermost first."""
    lines = folding.folded(site.inner_lines(), _MOST_FRAMES)
    lines += site.annotations
    for line, count, value in reversed(site.iterations):
        shown = f" ({value})" if value else ""
        lines.append(f"in iteration {count}{shown} of the loop at line {line}")
    return lines


def unfolded(record: ErrorRecord) -> list[str]:
    """Returns a record's messages, with the frames that a deep stack's report leaves out."""
    lines: list[str] = []
    left = [sources.describe(Line(*astuple(frame))) for frame in record.stack]
    for line in record.messages:
        if line.startswith("... ") and line.endswith(folding.FOLDED) and left:
            count = int(line.split()[1])
            lines, left = lines + left[:count], left[count:]
        else:
            lines.append(line)
            left = left[left.index(line) + 1 :] if line in left else left
    return lines


def coalesced(shared: CoalescedCalls) -> list[str]:
    which = f"calls {shared.first:,}-{shared.last:,}" if shared.first else "several threads' calls"
    lines = [f"while running one of {which}, which share a mark, or work among or after them:"]
    if shared.first and shared.first == shared.last:
        lines = [
            f"while running call {shared.first:,}, which has no mark of its own, or later work:"
        ]
    for name, is_kernel, stack in list(shared.places.values()):
        where = "".join(f", {sources.describe(sources.locate(*each))}" for each in stack)
        lines.append(f"  {called(name, is_kernel)}{where}")
    lines = list(dict.fromkeys(lines))
    if (spare := len(lines) - 1 - _MOST_PLACES) > 1:
        lines[1 + _MOST_PLACES :] = [f"  and {spare} more places"]
    return lines
