"""Runs on the timeline for streams that no guard is on, from their watched calls' marks."""

import functools
import threading
import time
from dataclasses import dataclass

from ..core import resets
from ..core.health import health
from ..marks.stream_marks import StreamMarks
from ..session import session
from . import activity, pending
from .activity import Run

_MOST_RUNS = 6  # for one cell on one stream, so that a loop crowds out no other cell
_LONGEST_GAP = 0.5  # seconds of idleness that one run may span


@dataclass(eq=False)
class _MarkedRun:
    """One run, which ends when its stream has passed the last mark of its calls."""

    marks: StreamMarks
    run: Run
    count: int  # of its cell's runs on that stream, with this one
    last: int | None = None  # that mark's number, once the cell can add no more calls

    def has_passed(self, number: int) -> bool:
        marks = self.marks
        is_over = marks.device in health.dead or resets.since(marks.device.index, self.run.since)
        return is_over or marks.has_passed(number)

    def note_start(self) -> None:
        self.run.start = self.run.start or time.time()

    def end_if_idle(self) -> bool:
        """Ends the run if its marks have arrived, and returns whether it has ended."""
        marks, run = self.marks, self.run
        with _lock:
            is_open = self.last is None and (marks.calls or marks.coalesced)
            last = marks.last_number() if self.last is None else self.last
            if run.end is None and not is_open and self.has_passed(last):
                run.last_marks = {marks: last}
                run.finish()
            return run.end is not None


_newest: dict[StreamMarks, _MarkedRun] = {}  # of the running cell
# The streams of the running cell's latest call on any thread, and on the cell's own.
_latest: StreamMarks | None = None
_latest_own: StreamMarks | None = None
_lock = threading.RLock()


def note_call(marks: StreamMarks, is_cells_thread: bool) -> None:
    """Makes a call part of a run of its cell. Any mark before that call has been queued."""
    global _latest, _latest_own
    if session.cell is None:
        return
    with _lock:
        _latest = marks
        if is_cells_thread:
            _latest_own = marks
        if marks.writers:  # the guard has a run of its own
            return
        first, has_begun = marks.last_number(), _begin(marks)
        own = _newest[marks]
        own.run.has_coalesced |= marks.coalesced is not None
    if has_begun:
        if own.run.start is None:
            pending.when(functools.partial(own.has_passed, first), own.note_start)
        pending.when(own.end_if_idle, lambda: None)


def _begin(marks: StreamMarks) -> bool:
    """Starts or reopens the stream's run. Returns False if it was open already."""
    for other in _newest.values():  # so that work in turn is never drawn side by side
        if other.marks is not marks:
            other.end_if_idle()
    own, first = _newest.get(marks), marks.last_number()
    if own and own.run.end is None:
        return False
    if own and (own.count == _MOST_RUNS or _has_just_ended(own.run)):
        own.run.end, own.run.since = None, resets.now()
        return True
    run = activity.begin(session.cell, ((marks.device, marks.handle),))
    run.first_marks = {marks: first}
    own = _newest[marks] = _MarkedRun(marks, run, own.count + 1 if own else 1)
    run.start = run.start if own.has_passed(first) else None
    return True


def _has_just_ended(run: Run) -> bool:
    return activity.runs[-1] is run and time.time() - (run.end or 0) < _LONGEST_GAP


def end_all(error: BaseException | None = None) -> None:
    """Keeps later cells' marks out of this cell's runs. `error` has ended the cell."""
    global _latest, _latest_own
    with _lock:
        # An error belongs to the latest call. Only one with a report can be another thread's.
        latest = _latest if activity.is_failure(error) else _latest_own
        if latest is not None and latest in _newest:
            _newest[latest].run.note(error)
        _latest = _latest_own = None
        while _newest:
            marks, marked_run = _newest.popitem()
            marked_run.last = marks.last_number()
