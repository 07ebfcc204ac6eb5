"""The streams in use, and what each is working on. Nothing here makes a CUDA call."""

from ..core.device import DeviceType
from ..marks import sources, stream_variables
from ..marks.sites import Site
from ..marks.stream_marks import StreamMarks, all_marks
from ..runtime import activity
from .records import StreamStatus

_MOST_NAMELESS = 8  # rows for nameless streams that are idle, and may well have been destroyed


def active_streams() -> tuple[StreamStatus, ...]:
    """Returns the status of each stream in use, the busy ones first."""
    known = all_marks()
    names = stream_variables.names_by_handle() if any(map(_is_nameless, known)) else {}
    rows = [_look_at(marks, names) for marks in known]
    spare = [row for row in rows if _is_nameless(row) and not row.busy][:-_MOST_NAMELESS]
    rows = [row for row in rows if row not in spare] + _isolated()
    rows.sort(key=lambda s: (not s.busy, s.device.type is DeviceType.CPU, s.device.index))
    return tuple(rows)


def _is_nameless(stream: StreamMarks | StreamStatus) -> bool:
    return stream.name.startswith("0x")


def _look_at(marks: StreamMarks, names: dict[int, str]) -> StreamStatus:
    name = names.get(marks.handle, marks.name) if _is_nameless(marks) else marks.name
    busy = marks.busy
    site = marks.unfinished() if busy else None
    waiting = site is not None and site.is_older and bool(site.file) and marks.queued() is site
    work = _work(site) if site else ""
    if site and not (waiting or site.call or site.coalesced) and (call := marks.next_call()):
        work = f"{work or 'work'}, before {_work(call)}"
    return StreamStatus(
        name, marks.device, marks.priority, busy, waiting, work or None, marks.handle
    )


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
