"""Puts state back in reverse order, whatever goes wrong on the way."""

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
        lent = count_loans()
        while len(self._steps) > keep:
            what, undo = self._steps[-1]
            try:
                return_loans(lent)  # of an attempt that was interrupted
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


class _Loans(threading.local):
    def __init__(self) -> None:
        self.open: list[Loan] = []


_loans = _Loans()


class Loan:
    """Changes the thread's state for a few calls, with none of the user's code among them.

    If an interrupt keeps it from ending, the guard around it ends it.
    """

    def _take(self) -> None:
        raise NotImplementedError

    def _return(self) -> None:
        """May run twice, and after a `_take` that was cut short."""
        raise NotImplementedError

    def __enter__(self) -> None:
        self._depth = len(_loans.open)
        try:
            _loans.open.append(self)
            self._take()
        except BaseException:
            return_loans(self._depth)
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            return_loans(self._depth)
        except KeyboardInterrupt:
            return_loans(self._depth)
            raise


def count_loans() -> int:
    return len(_loans.open)


def return_loans(keep: int) -> None:
    """A loan that fails gets a second try, since callers that only poll would hide its error."""
    loans = _loans.open
    while len(loans) > keep:
        try:
            loans[-1]._return()
        except Exception:
            try:
                loans.pop()._return()
            except Exception as error:
                error.add_note("gpumagic could not put back this thread's CUDA context or mode")
                raise
        else:
            loans.pop()
