"""Cells and blocks as bars, in a row for each stream."""

from collections.abc import Sequence
from typing import NamedTuple

from ..runtime import activity
from .records import StreamStatus

MOST_BARS = 40


class Bar(NamedTuple):
    """A cell on a stream, in the host's time. From `queued` to `start` it waited."""

    row: int  # a position in the list of streams
    cell: int | None
    queued: float
    start: float | None  # None while it waits
    end: float | None
    outcome: str  # as `Run.outcome` gives it
    is_bound: bool  # its work died or ended at an unknown time, and `end` is when that was noticed


def _bar(row: int, run: activity.Run) -> Bar:
    start, end, outcome = run.start, run.end, run.outcome()
    if outcome == activity.NEVER_RAN:
        start = end
    is_bound = run.has_coalesced or bool(end and run.cut_short_on())
    return Bar(row, run.cell, run.queued, start, end, outcome, is_bound)


def bars(streams: Sequence[StreamStatus]) -> list[Bar]:
    """The newest bars, oldest first. One that is still running is the last to be left out."""
    row_of = {(stream.device, stream.handle): row for row, stream in enumerate(streams)}
    runs = list(activity.runs)
    runs = [run for run in runs[:-MOST_BARS] if run.end is None] + runs[-MOST_BARS:]
    # Newest first, so that a run which has started finds the one ahead of it ended.
    found = [
        _bar(row_of[stream], run)
        for run in reversed(runs)
        for stream in run.streams
        if stream in row_of
    ][::-1]
    kept = set(sorted(found, key=lambda bar: bar.end is None)[-MOST_BARS:])
    return [bar for bar in found if bar in kept]
