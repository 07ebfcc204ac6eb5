"""Undo stacks and temporary changes, which put state back whatever goes wrong on the way."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any

_ATTEMPTS = 3


def call_once(results: list[Any], function: Callable[..., object], *args: object) -> None:
    """Fills an empty list with a C function's result. No interrupt can come between the two."""
    if not results:
        results.extend(itertools.starmap(function, [args]))


class UndoStack:
    """Steps that put state back, to be run in reverse order."""

    def __init__(self) -> None:
        self._steps: list[tuple[str, Callable[[], object]]] = []

    def push(self, what: str, undo: Callable[[], object]) -> None:
        self._steps.append((what, undo))

    def unwind(self, in_flight: BaseException | None, keep: int = 0) -> None:
        """Runs all but the first `keep` steps.

        A step that is interrupted runs again, and the interrupt is raised at the end. A step
        that fails is added as a note to the earliest exception, which stays the one raised.
        """
        first, interrupt, attempts = in_flight, None, 0
        before = count_changes()
        while len(self._steps) > keep:
            what, undo = self._steps[-1]
            try:
                revert_changes(before)  # of an attempt that was interrupted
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


class _Changes(threading.local):
    def __init__(self) -> None:
        self.open: list[TemporaryChange] = []


_changes = _Changes()


class TemporaryChange:
    """A change of the thread's state for a few calls, with none of the user's code among them.

    If an interrupt keeps it from ending, the guard around it ends it.
    """

    def _make(self) -> None:
        raise NotImplementedError

    def _revert(self) -> None:
        """Undoes the change. It may run twice, and after a `_make` that was cut short."""
        raise NotImplementedError

    def __enter__(self) -> None:
        self._depth = len(_changes.open)
        try:
            _changes.open.append(self)
            self._make()
        except BaseException:
            revert_changes(self._depth)
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            revert_changes(self._depth)
        except KeyboardInterrupt:
            revert_changes(self._depth)
            raise


def count_changes() -> int:
    return len(_changes.open)


def revert_changes(keep: int) -> None:
    """Reverts all but the first `keep` of this thread's temporary changes, newest first."""
    # One that fails gets a second try, since callers that only poll would hide its error.
    changes = _changes.open
    while len(changes) > keep:
        try:
            changes[-1]._revert()
        except Exception:
            try:
                changes.pop()._revert()
            except Exception as error:
                error.add_note("gpumagic could not put back this thread's CUDA context or mode")
                raise
        else:
            changes.pop()
