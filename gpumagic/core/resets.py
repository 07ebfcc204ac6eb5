"""Resets of a GPU's context, which destroy its streams, its events and its pinned memory.

A driver may crash on such a handle, or give it to a new object, so none may be used again.
"""

import threading
from collections.abc import Callable

Listener = Callable[[int], object]

# Each listener gets the GPU's ordinal. `before` is called only for a reset that is seen coming.
before: list[Listener] = []
forget: list[Listener] = []  # they drop what the GPU held, and make no driver call
after: list[Listener] = []  # they may use the GPU again
# Held through a reset that is seen coming, and by gpumagic's own thread while it uses an event.
lock = threading.RLock()

_count = 0
_latest: dict[int | None, int] = {}  # the count after each GPU's last reset


def now() -> int:
    """Returns a moment to give to `since`."""
    return _count


def since(index: int | None, moment: int) -> bool:
    """Whether that GPU has been reset since the moment. 0 stands for the start of the process."""
    return _latest.get(index, 0) > moment


def announce(index: int) -> None:
    """Tells the listeners that a GPU has been reset."""
    global _count
    with lock:
        _latest[index] = _count = _count + 1
        for listener in (*forget, *after):
            listener(index)


def around(index: int, reset: Callable[[], object]) -> object:
    """Makes a library's call that resets a GPU, and tells the listeners on either side of it."""
    with lock:
        for listener in before:
            listener(index)
        try:
            return reset()
        finally:
            announce(index)
