"""Finds the origin of an error that a call has raised at once."""

import re
import traceback

from ..core.device import Device, DeviceType
from ..core.errors import Error
from ..core.report import Blame, Certainty, Line
from ..libraries.registry import LIBRARIES
from ..marks import sites, sources, stacks, stream_marks, tracker
from ..marks.sites import Call, Site
from ..session import session
from . import locating, suspects
from .locating import Verdict, at_site

HIDDEN = stacks.PLUMBING.union(*(library.packages for library in LIBRARIES))
_PRINTED_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+), in (\S+)$')


def origin_of(error: BaseException, alive: list[Device]) -> Verdict:
    """Returns the verdict for an error that is not fatal. `alive` are the GPUs in use."""
    if (raised := stream_marks.last_raised) and raised[0]() is error:
        return at_site(raised[1], Certainty.RAISED, raised[2])
    active, cell = tracker.current(), session.running.cell
    site = active.site if active else None
    if not isinstance(error, Error) and (found := stacks.of_traceback(error, HIDDEN)).stack:
        site = sites.of_call(found, site and site.kernel, Call(), around=site)
    verdict = at_site(site, Certainty.RAISED) if site else Verdict()
    if active is None:
        if site is None and cell is not None:
            verdict = Verdict(Blame(clues=[f"raised in In[{cell}]"]), Site(cell, ""))
        return verdict
    stream = active.streams[0]
    verdict.device, verdict.stream = stream.device, locating.stream_name(stream)
    if active.site is not None and stream.device.type is DeviceType.CUDA:
        # The statement may have left the guard's device or stream for the call that failed.
        others = suspects.beside([(stream.device, stream.handle)], alive)
        if others.gpus:
            verdict.device = None
        if others.gpus or others.streams:
            verdict.stream = None
    return verdict


def add_childs_frames(blame: Blame, error: BaseException) -> None:
    """Adds the user's frames in a child process, whose traceback has come back only as text."""
    frames = [
        Line(function, file, int(line), sources.text_of(file, int(line)), sources.cell_of(file))
        for file, line, function in _PRINTED_FRAME.findall(f"{error}\n{error.__cause__}")
        if not stacks.is_installed(file)
    ]
    if frames := [each for each in reversed(frames) if each.text]:
        blame.frames[:0] = frames
        blame.excerpt = locating.excerpt_of(frames[0])


def where_noticed(error: BaseException, site: Site | None) -> str | None:
    """Says which innocent call has noticed a fatal fault."""
    frames = [
        (frame.f_code, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if stacks.packages[frame.f_globals.get("__name__")] not in HIDDEN
    ]
    more = ". %tb shows that traceback" if session.shell and not session.isolated else ""
    if not frames:
        module = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
        is_displayed = module == "IPython.core.formatters"
        return f"noticed while a value was displayed{more}" if is_displayed else None
    if site and site.stack[:1] == (frames[-1],) and site.cell in (None, session.running.cell):
        return f"noticed there too{more}"
    outermost = frames[0][0]
    file = outermost.co_filename  # under %run it is a script's
    is_top_level = outermost.co_name.startswith("<") and (file[0] == "<" or sources.is_cell(file))
    in_cell = session.running.cell if is_top_level and not stacks.runs_a_file() else None
    return f"noticed later, {sources.describe(sources.locate(*frames[-1], in_cell, file))}{more}"
