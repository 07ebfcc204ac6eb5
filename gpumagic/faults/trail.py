"""Follows a guarded block from site to site, and leaves a mark behind each."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from ..core.stream import Stream
from . import sites
from .lanes import Lane, lane_of
from .sites import Site


class _Open(threading.local):
    def __init__(self) -> None:
        self.trails: list[Trail] = []


_open = _Open()


def current() -> Trail | None:
    """This thread's innermost trail."""
    return _open.trails[-1] if _open.trails else None


class Trail:
    """While it is open, the trail around it has no site: the work is this one's.

    `step` is called with each site that ends, to wait for its work.
    """

    def __init__(self, streams: Sequence[Stream], step: Callable[[Site], None] | None = None):
        self.streams = streams
        self.step = step
        self.lanes: list[Lane] = []
        self.statement: Site | None = None
        self.site: Site | None = None  # the statement, with the annotations that were open
        self._thread = threading.get_ident()
        self._paused: tuple[Trail, Site | None] | None = None

    def open(self, entry: Site) -> None:
        """Call it after the streams' waits are queued. The entry mark then shows a start."""
        if outer := current():
            self._paused = outer, outer.statement
            outer.advance(None)
        _open.trails.append(self)
        self.lanes = [lane_of(stream) for stream in self.streams]
        for lane in self.lanes:
            lane.writers[self] = self._thread, None
            if len(lane.writers) > 1:
                threads = {thread for thread, _ in list(lane.writers.values())}
                lane.shared = lane.shared or len(threads) > 1
            lane.mark(entry)

    def advance(self, statement: Site | None, step: bool = True) -> None:
        """Ends the open site, and opens the next. It raises only while stepping."""
        ended = self.site
        texts = sites.annotated.get()
        site = statement._replace(annotations=texts) if statement and texts else statement
        stepping = step and self.step is not None and ended is not None
        for lane in self.lanes:
            if ended is not None:
                lane.mark(ended)
            lane.writers[self] = self._thread, None if stepping else site
        if stepping:
            assert self.step is not None and ended is not None
            self.statement = self.site = None
            self.step(ended)
            self.advance(statement)
        else:
            self.statement, self.site = statement, site

    def settle(self) -> None:
        for lane in self.lanes:
            lane.settle()

    def close(self) -> None:
        """May run twice, and after an `open` that was interrupted."""
        self.advance(None, step=False)
        for lane in self.lanes:
            lane.writers.pop(self, None)
        self.lanes = []
        if self in _open.trails:
            _open.trails.remove(self)
        if self._paused is not None:
            outer, statement = self._paused
            outer.advance(statement, step=False)
            self._paused = None
