"""The tracker, which follows a block from site to site, and leaves a mark behind each."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from ..core.stream import Stream
from . import sites, waiting
from .sites import Site
from .stream_marks import StreamMarks, marks_of


class _Open(threading.local):
    def __init__(self) -> None:
        self.trackers: list[Tracker] = []


_open = _Open()


def current() -> Tracker | None:
    """Returns this thread's innermost tracker."""
    return _open.trackers[-1] if _open.trackers else None


class Tracker:
    """The place that a block has reached, on its streams. It sets no device and no stream.

    While it is open, the tracker around it has no site: the work is this one's. A stepping
    tracker also waits after each site, and so do the trackers inside it.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        report: Callable[[BaseException], object],
        stepping: bool = False,
    ) -> None:
        self._report = report  # gets the failure of a wait, while the site is still known
        self.streams = streams
        self.stepping = stepping
        self.entry: Site | None = None
        self.statement: Site | None = None
        self.site: Site | None = None  # the statement, with the annotations that were open
        self.call_stream: Stream | None = None  # of the last watched call, while stepping
        self._marks: list[StreamMarks] = []
        self._not_waited_for: Site | None = None
        self._first: Site | None = None  # since the last wait
        self._thread = threading.get_ident()
        self._paused: tuple[Tracker, Site | None] | None = None

    def open(self, entry: Site) -> None:
        """Becomes this thread's tracker, and queues the entry mark on each stream.

        Call it after the streams' waits are queued. The entry mark then shows a start.
        """
        if outer := current():
            self._paused = outer, outer.statement
            self.stepping |= outer.stepping
            outer.advance(None)
        _open.trackers.append(self)
        self._marks = [marks_of(stream) for stream in self.streams]
        for marks in self._marks:
            marks.writers[self] = self._thread, None
            if len(marks.writers) > 1:
                threads = {thread for thread, _ in list(marks.writers.values())}
                marks.has_several_threads = marks.has_several_threads or len(threads) > 1
            marks.mark(entry)
        self.entry = self._not_waited_for = entry
        if self.stepping:
            self.step()

    def advance(self, statement: Site | None, step: bool = True) -> None:
        """Ends the open site, and opens the next. It raises only while stepping."""
        if (ended := self.site) is not None:
            for marks in self._marks:
                marks.mark(ended)
            if self.stepping:
                self._not_waited_for = self.since_last_step()
                self._begin(None)
                if step:
                    self.step()
        self._begin(statement)

    def _begin(self, statement: Site | None) -> None:
        texts = sites.annotated.get()
        self.statement = statement
        self.site = statement._replace(annotations=texts) if statement and texts else statement
        self._first = self._first or self.site
        for marks in self._marks:
            marks.writers[self] = self._thread, self.site

    def begin_call(self, site: Site, stream: Stream) -> None:
        """Waits for earlier work while stepping, and makes a watched call the open site."""
        self.advance(None, step=False)
        self.step()
        self.call_stream = stream
        self.site = site

    def end_call(self, statement: Site | None, step: bool) -> None:
        """Reopens the statement after a call. It adds no mark: the call's own stream has them."""
        self._not_waited_for, self.site = self.site if step else None, None
        if step:
            self.step()
        self._begin(statement)

    def since_last_wait(self) -> Site | None:
        """Returns the block's own statements that no wait has seen end well, up to the open one."""
        return self._first.merged(self.site) if self._first and self.site else None

    def since_last_step(self) -> Site | None:
        """Returns one site for all the work queued since everything was seen to be well."""
        earlier = self._not_waited_for
        return earlier.merged(self.site) if earlier and self.site else earlier or self.site

    def step(self) -> None:
        try:
            if waiting.for_streams(self.streams, self.entry, all_gpus=True):
                self.settle()
        except Exception as error:
            self._report(error)
            raise

    def settle(self) -> None:
        """Forgets the finished work, after a wait for all its streams has succeeded."""
        self._not_waited_for, self._first = None, self.site
        for marks in self._marks:
            marks.settle()

    def close(self) -> None:
        """Ends the open site, and resumes the outer tracker.

        It may run twice, and after an `open` that was interrupted.
        """
        self.advance(None, step=False)
        for marks in self._marks:
            marks.writers.pop(self, None)
        self._marks = []
        if self in _open.trackers:
            _open.trackers.remove(self)
        if self._paused is not None:
            outer, statement = self._paused
            outer.advance(statement, step=False)
            self._paused = None
