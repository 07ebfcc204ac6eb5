"""What can be said of a fault in work that is not watched: where it lies, and what it may be."""

import sys
from collections.abc import Collection

from ..core.device import Device
from ..libraries.hook_points import Unwatched
from ..libraries.registry import LIBRARIES
from ..marks import captures, sources, stacks
from ..marks.sites import Site
from ..marks.stream_marks import all_marks
from ..session import session
from . import narration
from .aftermath import after_import

_MOST_STREAMS = 3


def call(site: Site) -> str:
    """Returns a call with the innermost line of the user's own that led to it."""
    if site.coalesced is not None:
        return "calls that share a mark" + (f", in In[{site.cell}]" if site.cell else "")
    lines = [each for each in site.located() if each.has_source]
    own = [each for each in lines if not stacks.is_installed(each.file)] or lines
    where = "".join(f", {sources.describe(each)}" for each in own[:1])
    return narration.headline(site, bounds=False) + where


def between(dead: Collection[Device]) -> list[str]:
    """Returns the watched calls on either side of the fault, for each stream that has had any."""
    sides = [(marks, marks.ended_call(), marks.next_call()) for marks in all_marks()]
    sides = [each for each in sides if each[0].device in dead and any(each[1:])]
    lines = []
    for marks, *calls in sides if len(sides) <= _MOST_STREAMS else ():
        on = f'on stream "{marks.name}", ' * (len(sides) > 1)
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


def _in_use() -> list[Unwatched]:
    loaded = ((each, sys.modules.get(each.module)) for each in LIBRARIES)
    return [found for each, module in loaded if module and (found := each.unwatched(module))]


def can_be_stepped() -> bool:
    return any(each.is_stepped for each in _in_use())


def helps() -> list[str]:
    return [f"help: {each.help}" for each in _in_use() if each.help]


def notes(is_annotated: bool = False) -> list[str]:
    """Returns the notes on what such work may be, for the libraries that are in use."""
    kinds = list(dict.fromkeys(kind for each in _in_use() for kind in each.kinds))
    kinds += ["a graph's replay"] * captures.possible(None)
    kinds += [] if can_be_stepped() else ["a C++ extension", "compiled code"]
    listed = f"{', '.join(kinds[:-1])} or {kinds[-1]}"
    lines = [f"note: no watched call was running. It may be {listed}", *helps()]
    wrap = (
        f"help: to tell such calls apart, {after_import()}wrap them in gpumagic.launch(), or, "
        'under a guard, in `with gpumagic.annotate("text"):`'
    )
    return lines if can_be_stepped() or is_annotated else [*lines, wrap]
