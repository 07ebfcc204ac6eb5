"""What launches, waits and annotations share: they interrupt a statement's marks."""

from __future__ import annotations

from collections.abc import Callable

from ..core.guards import Guard
from ..core.stream import Stream
from ..faults.sites import Site
from ..faults.trail import Trail


class Aside(Guard):
    """Takes the place of the statement that is running, which goes on afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._around: Trail | None = None
        self._statement: Site | None = None

    def run(self, body: Callable[[], object]) -> None:
        """Unlike a bare `with`, this survives an interrupt as `__exit__` starts."""
        try:
            with self:
                body()
        except KeyboardInterrupt as interrupt:
            self._abandon(interrupt)
            raise

    def _pause(self, around: Trail) -> None:
        self._around, self._statement = around, around.statement
        self._undo.push("the marks", self._resume)

    def _resume(self, step: bool = False) -> None:
        if self._around is not None:
            self._around.advance(self._statement, step)
            self._around = None

    def _open_own_trail(self, stream: Stream, site: Site) -> None:
        own = Trail([stream])
        self._undo.push("the marks", own.close)
        own.open(site._replace(lines=None))
        own.advance(site)
