"""The errors so far, as plain records that hold no frame and no array."""

import collections
import dataclasses
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from ..core.device import Device
from ..core.errors import render

KEPT = 100


@dataclass(frozen=True)
class Frame:
    """One line of the stack that queued a fault. `cell` is its number, if it is in a cell."""

    function: str
    file: str
    line: int
    text: str
    cell: int | None = None


@dataclass(frozen=True)
class ErrorRecord:
    """One error. `messages` is its stack, innermost first, and `notes` the lines beneath that.

    `repeats` counts the later errors that only repeated a fatal one.
    """

    messages: list[str]
    notes: list[str] = field(default_factory=list)
    code: int | None = None
    sticky: bool = False
    device: Device | None = None
    stream: str | None = None
    kernel: str | None = None
    cell: int | None = None
    lines: tuple[int, int] | None = None
    repeats: int = 0
    time: float = field(default_factory=time.time)
    stack: tuple[Frame, ...] = ()  # innermost first; empty unless a watched call is to blame
    # The NumPy array that holds a failed assert's bad value, if a copy of it was kept.
    indices: Any = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return render(self.messages, self.notes)


_lock = threading.RLock()  # a destructor's repeat may come in the middle of anything
_records: collections.deque[ErrorRecord] = collections.deque(maxlen=KEPT)
_fatal: ErrorRecord | None = None
_fatal_cleared = False


def add(record: ErrorRecord) -> None:
    """Records an error, and pins a fatal one."""
    global _fatal, _fatal_cleared
    with _lock:
        if not record.sticky:
            _records.append(record)
            return
        if _fatal is not None and not _fatal_cleared:
            _records.append(_fatal)
        _fatal, _fatal_cleared = record, False


def amend_fatal(record: ErrorRecord) -> None:
    """Replaces the pinned record with a fuller one of the same fault."""
    global _fatal, _fatal_cleared
    with _lock:
        _fatal, _fatal_cleared = record, False


def count_repeat(again_in_sight: bool) -> None:
    """Counts a repeat of the fatal error. `again_in_sight` lists it again if it was cleared."""
    global _fatal, _fatal_cleared
    with _lock:
        if _fatal is not None:
            _fatal = dataclasses.replace(_fatal, repeats=_fatal.repeats + 1)
            _fatal_cleared = _fatal_cleared and not again_in_sight


def errors() -> list[ErrorRecord]:
    """Returns the fatal error if there is one, then the others, newest first."""
    with _lock:
        pinned = [] if _fatal is None or _fatal_cleared else [_fatal]
        return [*pinned, *reversed(_records)][:KEPT]


def last_error() -> ErrorRecord | None:
    """Returns the pinned fatal error, or else the latest that was recorded, or None."""
    return next(iter(errors()), None)


def clear(until: float) -> None:
    """Forgets the errors that were recorded up to that time."""
    global _fatal_cleared
    with _lock:
        later = [record for record in _records if record.time > until]
        _records.clear()
        _records.extend(later)
        _fatal_cleared = _fatal is not None and (_fatal_cleared or _fatal.time <= until)
