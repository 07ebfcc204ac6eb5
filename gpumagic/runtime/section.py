"""Sections: launches, waits and annotations, whose work has a site of its own."""

from collections.abc import Callable

from ..core.guards import Guard
from ..core.stream import Stream
from ..faults.explain import explain
from ..marks.sites import Site
from ..marks.tracker import Tracker


class Section(Guard):
    """A part of the running statement, marked apart from the rest of it."""

    def __init__(self) -> None:
        super().__init__()
        self._around: Tracker | None = None
        self._statement: Site | None = None

    def run(self, body: Callable[[], object]) -> None:
        """Runs the body in the section.

        Unlike a bare `with`, this survives an interrupt as `__exit__` starts.
        """
        try:
            with self:
                body()
        except KeyboardInterrupt as interrupt:
            self.abandon(interrupt)
            raise

    def _report(self, error: BaseException | None) -> None:
        explain(error)

    def _pause(self, around: Tracker) -> None:
        self._around, self._statement = around, around.statement
        self._undo.push("the marks", self._resume)

    def _resume(self, step: bool = False) -> None:
        if self._around is not None:
            self._around.advance(self._statement, step)
            self._around = None

    def _open_own_tracker(self, stream: Stream, site: Site) -> None:
        own = Tracker([stream], explain)
        self._undo.push("the marks", own.close)
        own.open(Site(site.cell, site.file))
        own.advance(site)
