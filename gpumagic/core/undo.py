"""Puts state back in reverse order, whatever goes wrong on the way."""

from .backend import Undo

_ATTEMPTS = 3


class UndoStack:
    def __init__(self) -> None:
        self._steps: list[tuple[str, Undo]] = []

    def push(self, what: str, undo: Undo) -> None:
        self._steps.append((what, undo))

    def unwind(self, in_flight: BaseException | None, keep: int = 0) -> None:
        """Runs all but the first `keep` steps.

        A step that is interrupted runs again, and the interrupt is raised at the end. A step
        that fails becomes a note on the first exception, and never replaces it.
        """
        first, interrupt, attempts = in_flight, None, 0
        while len(self._steps) > keep:
            what, undo = self._steps[-1]
            try:
                undo()
            except KeyboardInterrupt as error:
                interrupt, attempts = error, attempts + 1
                if attempts < _ATTEMPTS:
                    continue
                error.add_note(f"gpumagic could not put back {what}: interrupted")
            except Exception as error:
                reason = "" if first is None else f": {error}"
                first = error if first is None else first
                first.add_note(f"gpumagic could not put back {what}{reason}")
            attempts = 0
            self._steps.pop()
        if interrupt is not None:
            raise interrupt
        if first is not None and first is not in_flight:
            raise first
