"""What can be said of a fault in work that is not watched: where it lies, and what it may be."""

from collections.abc import Collection

from ..core.device import Device
from ..marks import captures, sources, stacks
from ..marks.sites import Site
from ..marks.stream_marks import all_marks
from ..session import session
from . import locating, message_stack, remedies

_MOST_STREAMS = 3


def call(site: Site) -> str:
    """Returns a call with the innermost line of the user's own that led to it."""
    if site.coalesced is not None:
        return "calls with coalesced marks" + (f", in In[{site.cell}]" if site.cell else "")
    lines = [each for each in site.located() if each.has_source]
    own = [each for each in lines if not stacks.is_installed(each.file)] or lines
    where = "".join(f", {sources.describe(each)}" for each in own[:1])
    blame = locating.blame_of(site)
    blame.operands = ""
    return message_stack.call_of(blame) + where


def between(dead: Collection[Device]) -> list[str]:
    """Returns the watched calls on either side of the fault, for each stream that has had any."""
    sides = [(marks, marks.ended_call(), marks.next_call()) for marks in all_marks()]
    sides = [each for each in sides if each[0].device in dead and any(each[1:])]
    lines = []
    for marks, *calls in sides if len(sides) <= _MOST_STREAMS else ():
        on = f'on stream "{marks.name}", ' if len(sides) > 1 else ""
        lines += [
            f"{on}{word} {call(site)}"
            for word, site in zip(("after", "before"), calls, strict=True)
            if site
        ]
    return lines


def may_be_older(dead: Collection[Device]) -> bool:
    """Whether an earlier cell's work is a suspect. Not if each stream has got past this cell's."""
    used = [each for each in all_marks() if each.device in dead]
    calls = [each.ended_call() for each in used]
    return not (calls and all(each and each.cell == session.running.cell for each in calls))


def suspect(verdict: locating.Verdict) -> None:
    """Adds to a verdict that the cause is unwatched work, and what such work may be."""
    in_use = remedies.unwatched_in_use()
    kinds = list(dict.fromkeys(kind for each in in_use for kind in each.kinds))
    if captures.possible(None):
        kinds.append("a graph's replay")
    if not any(each.is_stepped for each in in_use):
        kinds += ["a C++ extension", "compiled code"]
    listed = " or ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))
    verdict.doubts.append(f"no watched call was running. It may be {listed}.")
    verdict.gaps.add(remedies.Gap.UNWATCHED_WORK)
