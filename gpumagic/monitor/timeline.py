"""The guarded cells as bars, in a row for each stream."""

from collections.abc import Sequence
from typing import NamedTuple

from ..marks.stream_marks import all_marks
from ..runtime import activity
from .records import StreamStatus

MOST_BARS = 40
_LONGEST_UNSEEN_WAIT = 0.75  # seconds: a little over the time between two looks


class Bar(NamedTuple):
    """A cell on a stream, in the host's time. From `queued` to `start` it waited."""

    row: int  # a position in the list of streams
    cell: int | None
    queued: float
    start: float
    end: float | None
    failed: bool


def note_waiting(now: float) -> None:
    """Stamps the cells whose first mark has not arrived, since their work cannot have begun."""
    if not (unfinished := [run for run in list(activity.runs) if run.end is None]):
        return
    sites = {(marks.device, marks.name): marks.queued() for marks in all_marks()}
    for run in unfinished:
        own = [sites.get(stream) for stream in run.streams]
        if all(site and site.is_older and site.cell == run.cell for site in own):
            run.last_seen_waiting = now


def bars(streams: Sequence[StreamStatus], now: float) -> list[Bar]:
    """The newest bars, oldest first. One that is still running is the last to be left out."""
    row_of = {(stream.device, stream.name): row for row, stream in enumerate(streams)}
    runs = list(activity.runs)
    runs = [run for run in runs[:-MOST_BARS] if run.end is None] + runs[-MOST_BARS:]
    found: list[Bar] = []
    latest: dict[int, Bar] = {}
    for run in runs:
        begun = _begun(run, runs)
        for row in (row_of[stream] for stream in run.streams if stream in row_of):
            ahead = latest.get(row)
            free = (ahead.end or now) if ahead and ahead.cell != run.cell else begun
            start = min(max(begun, free), run.end or now)
            latest[row] = Bar(row, run.cell, run.start, start, run.end, run.failed)
            found.append(latest[row])
    kept = set(sorted(found, key=lambda bar: bar.end is None)[-MOST_BARS:])
    return [bar for bar in found if bar in kept]


def _begun(run: activity.Run, runs: Sequence[activity.Run]) -> float:
    """A cell that was seen waiting began when the cell that it waited for ended."""
    if (seen := run.last_seen_waiting) is None:
        return run.start
    ends = (other.end for other in runs if other is not run and other.end is not None)
    return max((end for end in ends if 0 < end - seen < _LONGEST_UNSEEN_WAIT), default=seen)
