"""Calls beyond the budget, which share the next mark on their stream."""

from ..libraries import recognise
from ..marks.sites import CoalescedCalls, Site
from ..marks.stream_marks import StreamMarks
from ..session import session

_MOST_STREAMS = 16

# The streams with calls that await a mark, and the objects that keep those streams alive.
_open: dict[StreamMarks, object] = {}


def begin(marks: StreamMarks, stream: object, first: int) -> CoalescedCalls | None:
    """Starts a run of coalesced calls. Returns None if the stream takes no mark just now."""
    if not marks.mark_other_work():
        return None
    coalesced = CoalescedCalls(first=first)
    statement = marks.statement() or Site(session.running.cell or session.cell, "")
    marks.begin_coalesced(statement._replace(kernel=None, stack=(), call=None, coalesced=coalesced))
    _open[marks] = None if recognise.of(stream).borrows_handle(stream) else stream
    for oldest in list(_open)[:-_MOST_STREAMS]:  # a loop may make a stream for each launch
        _end(oldest)
    return coalesced


def _end(marks: StreamMarks) -> None:
    stream = _open.pop(marks, None)
    # Any other handle may have been destroyed by now.
    if marks.coalesced and (stream is not None or marks.kept or not marks.handle):
        marks.mark_other_work()
    marks.coalesced = None


def end_all() -> None:
    """Gives all coalesced calls their mark, so that no later work is taken for theirs."""
    for marks in list(_open):
        _end(marks)
