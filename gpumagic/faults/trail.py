"""Follows a guarded block from site to site, and leaves a mark behind each."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from ..core.errors import LaunchError, explained
from ..core.stream import Stream
from . import sites, waiting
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

    A stepping trail also waits after each site, and so do the trails inside it.
    """

    def __init__(self, streams: Sequence[Stream], stepping: bool = False) -> None:
        self.streams = streams
        self.stepping = stepping
        self.entry: Site | None = None
        self.statement: Site | None = None
        self.site: Site | None = None  # the statement, with the annotations that were open
        self._lanes: list[Lane] = []
        self._not_waited_for: Site | None = None
        self._first: Site | None = None  # since the last wait
        self._thread = threading.get_ident()
        self._paused: tuple[Trail, Site | None] | None = None

    def open(self, entry: Site) -> None:
        """Call it after the streams' waits are queued. The entry mark then shows a start."""
        if outer := current():
            self._paused = outer, outer.statement
            self.stepping |= outer.stepping
            outer.advance(None)
        _open.trails.append(self)
        self._lanes = [lane_of(stream) for stream in self.streams]
        for lane in self._lanes:
            lane.writers[self] = self._thread, None
            if len(lane.writers) > 1:
                threads = {thread for thread, _ in list(lane.writers.values())}
                lane.shared = lane.shared or len(threads) > 1
            lane.mark(entry)
        self.entry = self._not_waited_for = entry
        if self.stepping:
            self.step()

    def advance(self, statement: Site | None, step: bool = True) -> None:
        """Ends the open site, and opens the next. It raises only while stepping."""
        if (ended := self.site) is not None:
            for lane in self._lanes:
                lane.mark(ended)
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
        for lane in self._lanes:
            lane.writers[self] = self._thread, self.site

    def since_last_wait(self) -> Site | None:
        """The block's own statements, up to the open one, that no wait has seen to end well."""
        return self._first.merged(self.site) if self._first and self.site else None

    def since_last_step(self) -> Site | None:
        """All the work that has been queued since everything was seen to be well."""
        earlier = self._not_waited_for
        return earlier.merged(self.site) if earlier and self.site else earlier or self.site

    def step(self) -> None:
        try:
            if waiting.for_streams(self.streams, self.entry, all_gpus=True):
                self.settle()
        except LaunchError as error:
            explained(error)
            raise

    def settle(self) -> None:
        """Called when a wait for all its streams has succeeded."""
        self._not_waited_for, self._first = None, self.site
        for lane in self._lanes:
            lane.settle()

    def close(self) -> None:
        """May run twice, and after an `open` that was interrupted."""
        self.advance(None, step=False)
        for lane in self._lanes:
            lane.writers.pop(self, None)
        self._lanes = []
        if self in _open.trails:
            _open.trails.remove(self)
        if self._paused is not None:
            outer, statement = self._paused
            outer.advance(statement, step=False)
            self._paused = None
