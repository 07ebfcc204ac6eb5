"""The one thread that feeds every open panel. It makes no CUDA call, and imports no widget."""

from __future__ import annotations

import queue
import threading
import time
from typing import Protocol

from ..session import session
from . import frames

INTERVAL = 0.5  # seconds
_LONGEST_JOIN = 2.0  # NVML can hang on a GPU that has fallen off the bus


class Panel(Protocol):
    """What the poller needs of a panel."""

    def watched(self) -> bool:
        """Whether it may be in sight. Call `wake` when that becomes true."""

    def is_acting(self) -> bool:
        """Whether one of its buttons is keeping the shell's thread busy."""

    def show(self, frame: frames.Frame) -> None:
        """Shows a new frame. It is called on the poller's thread."""

    def pause(self, reason: str) -> None:
        """Says why the last frame shown is no longer live."""

    def stop(self, reason: str) -> None:
        """Says that no frame will follow."""

    def cell_running(self, running: bool) -> None:
        """Says whether a cell is running. It is called on the shell's thread."""


class _Poller(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="gpumagic-panel", daemon=True)
        self.stopped = False
        # Unlike an Event, this is safe in a destructor.
        self.wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        while self._has_panels():
            if not (watched := [panel for panel in panels() if panel.watched()]):
                self.wakes.get()
                continue
            _update(watched)
            due = time.monotonic() + INTERVAL
            while not self.stopped and (left := due - time.monotonic()) > 0:
                try:
                    self.wakes.get(timeout=left)
                except queue.Empty:
                    break

    def _has_panels(self) -> bool:
        with _lock:
            self.stopped = self.stopped or not _panels
            return not self.stopped


_lock = threading.Lock()
_panels: dict[int, Panel] = {}
_poller: _Poller | None = None


def add(panel: Panel) -> None:
    global _poller
    with _lock:
        _panels[id(panel)] = panel
        if _poller is None or _poller.stopped or not _poller.is_alive():
            _poller = _Poller()
            _poller.start()
            session.undo.callback(stop)
    wake()


def remove(panel: Panel) -> None:
    """Stops feeding the panel. The thread ends once it has none left."""
    # It takes no lock, since destructors call it.
    _panels.pop(id(panel), None)
    wake()


def wake() -> None:
    """Wakes the poller if it rests for lack of viewers. It never makes polls more frequent."""
    if (poller := _poller) is not None and not poller.stopped:
        poller.wakes.put(None)


def panels() -> list[Panel]:
    return list(_panels.values())


def wanted() -> bool:
    """Whether any panel is open."""
    return bool(_panels)


def stop() -> None:
    """Ends the thread. The open panels keep their last frame, and say that it is not live."""
    global _poller
    with _lock:
        poller, _poller = _poller, None
        left = panels()
        _panels.clear()
    if poller is not None:
        poller.stopped = True
        poller.wakes.put(None)
        poller.join(_LONGEST_JOIN)
    for panel in left:
        panel.stop("Stopped. For a live one, run %load_ext gpumagic and then %gpu panel.")


def _update(watched: list[Panel]) -> None:
    try:
        frames.read_processes(1)
        frame = frames.take()
        for panel in watched:
            if id(panel) in _panels:
                panel.show(frame)
    except Exception as error:  # a traceback from this thread would land in some unrelated cell
        for panel in watched:
            panel.pause(f"Not updating: {error!r}")
