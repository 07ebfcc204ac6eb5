"""Runs on the timeline for cells with no header, from the marks of their watched calls."""

import time
from typing import NamedTuple

from ..faults import history
from ..marks import stream_marks
from ..marks.stream_marks import StreamMarks
from ..session import session
from . import activity, pending
from .activity import Run

_open: dict[StreamMarks, Run] = {}  # of the running cell


class _Mark(NamedTuple):
    marks: StreamMarks
    number: int

    def done(self) -> bool:
        return self.marks.has_passed(self.number) or self.marks.device in stream_marks.dead


def begin(marks: StreamMarks) -> None:
    """Starts the cell's run on a stream, unless it has one. A call's first mark has been queued."""
    if marks not in _open and session.cell is not None:
        first = _Mark(marks, marks.next_number() - 1)
        run = _open[marks] = activity.begin(session.cell, ((marks.device, marks.handle),))
        if not first.done():
            run.start = None
            pending.when(first.done, lambda: setattr(run, "start", run.start or time.time()))


def end_all() -> None:
    """Makes each of the cell's runs end when its last mark arrives."""
    while _open:
        marks, run = _open.popitem()

        def finish(run: Run = run) -> None:
            if any(each.sticky and each.cell == run.cell for each in history.errors()):
                run.stopped_by = activity.FAILED
            run.finish()

        pending.when(_Mark(marks, marks.next_number() - 1).done, finish)
