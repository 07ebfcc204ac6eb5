"""The streams in use, and what each is working on. Nothing here makes a CUDA call."""

import collections
import dataclasses
import time
import weakref
from collections.abc import Collection

from ..core.device import Device, DeviceType
from ..core.health import health
from ..marks import sources, stream_variables
from ..marks.sites import UNWATCHED, Site
from ..marks.stream_marks import StreamMarks, all_marks
from ..runtime import activity
from .records import StreamStatus

_MOST_NAMELESS = 8  # rows for nameless streams that are idle, and may well have been destroyed
_SHORTEST_STALL = 3.0  # seconds. NVML's utilization can lag by a second.

# The newest mark that each stream had reached when its GPU was first seen idle, and that time.
_idle_since: weakref.WeakKeyDictionary[StreamMarks, tuple[int, float]] = weakref.WeakKeyDictionary()


def active_streams(idle_gpus: Collection[Device | None]) -> tuple[StreamStatus, ...]:
    """Returns the status of each stream in use, the busy ones first."""
    known = all_marks()
    rows = [
        _look_at(marks, name, known, marks.device in idle_gpus)
        for marks, name in zip(known, _names(known), strict=True)
    ]
    spare = [row for row in rows if _is_nameless(row) and not row.busy][:-_MOST_NAMELESS]
    rows = [row for row in rows if row not in spare] + _isolated()
    rows.sort(key=lambda s: (not s.busy, s.device.type is DeviceType.CPU, s.device.index))
    return tuple(rows)


def _is_nameless(stream: StreamMarks | StreamStatus) -> bool:
    return stream.name.startswith("0x")


def _names(known: list[StreamMarks]) -> list[str]:
    """Returns a name for each stream, which no other on its device has."""
    has_libraries = any(each.handle and not each.kept for each in known)
    variables = stream_variables.names_by_handle() if has_libraries else {}
    names = [variables.get(e.handle, e.name) if _is_nameless(e) else e.name for e in known]
    uses = collections.Counter((each.device, name) for each, name in zip(known, names, strict=True))
    for position, (marks, name) in enumerate(zip(known, names, strict=True)):
        if uses[marks.device, name] > 1 and marks.handle and not marks.kept:
            is_held = variables.get(marks.handle) == name
            names[position] = f"{name} (variable)" if is_held else f"{marks.handle:#x}"
    return names


def _look_at(
    marks: StreamMarks, name: str, known: list[StreamMarks], gpu_is_idle: bool
) -> StreamStatus:
    is_quiet = _has_been_quiet(marks, gpu_is_idle)
    # Coalesced calls get their mark later. Until then, only an idle GPU shows that they are over.
    awaits_mark = marks.coalesced is not None and marks.device not in health.dead
    is_busy = marks.busy or (awaits_mark and not is_quiet)
    row = StreamStatus(name, marks.device, marks.priority, is_busy, False, None, marks.handle)
    if not is_busy or (site := marks.unfinished()) is None:
        return row
    if site.is_older and site.file and marks.queued() is site:  # a guard's entry mark
        return dataclasses.replace(row, waiting=True, work=_work(site))
    work, call = _work(site), marks.next_call()
    # With no header, the mark before a call stands for the entry mark.
    if site is UNWATCHED and any(_is_at_work(each) for each in known if each is not marks):
        return dataclasses.replace(row, waiting=True, work=call and _work(call))
    if call and not (site.call or site.coalesced):
        work = f"{work or 'work'}, before {_work(call)}"
    return dataclasses.replace(row, work=work or None, stalled=is_quiet and bool(marks.queued()))


def _is_at_work(marks: StreamMarks) -> bool:
    site = marks.queued()
    return site is not None and not site.is_older


def _has_been_quiet(marks: StreamMarks, gpu_is_idle: bool) -> bool:
    """Whether its work has long shown no progress on an idle GPU. Only CUDA could tell why."""
    if not (gpu_is_idle and (marks.queued() or marks.coalesced)):
        _idle_since.pop(marks, None)
        return False
    reached, now = marks.newest_arrived(), time.monotonic()
    earlier, since = _idle_since.get(marks, (None, now))
    if earlier != reached:
        since = now
    _idle_since[marks] = reached, since
    return now - since >= _SHORTEST_STALL


def _work(site: Site) -> str:
    """A watched call's innermost line, or else the statement."""
    places = list(site.coalesced.places.values()) if site.coalesced else []
    stack = places[0][2] if places else site.stack if site.call else ()
    if not stack:
        return site.describe()
    line = sources.describe(sources.locate(*stack[0], site.cell, site.file)).removeprefix("at ")
    return f"{line}, and {len(places) - 1} more" if len(places) > 1 else line


def _isolated() -> list[StreamStatus]:
    """One row for each device on which the isolated worker has run a cell."""
    runs = [run for run in list(activity.runs) if run.streams[0][1] == activity.ISOLATED]
    newest = {device: run for run in runs for device, _ in run.streams}
    return [
        StreamStatus(
            "isolated",
            device,
            None,
            busy=run.end is None,
            waiting=False,
            work=None if run.end else f"In[{run.cell}]",
            handle=activity.ISOLATED,
        )
        for device, run in newest.items()
    ]
