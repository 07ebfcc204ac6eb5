"""The one thread that feeds every open panel. It makes no CUDA call, and imports no widget."""

from __future__ import annotations

import threading
from typing import Protocol

from ..monitor import snapshot

INTERVAL = 0.25  # seconds
_LONGEST_JOIN = 2.0  # NVML can hang on a GPU that has fallen off the bus


class Panel(Protocol):
    def show(self, status: snapshot.Status) -> None:
        """Called on the poller's thread."""

    def pause(self, reason: str) -> None:
        """Says why the last status shown is no longer live."""


_lock = threading.Lock()
_panels: dict[int, Panel] = {}
_running: tuple[threading.Thread, threading.Event] | None = None


def add(panel: Panel) -> None:
    global _running
    with _lock:
        _panels[id(panel)] = panel
        if _running is None or not _running[0].is_alive():
            stopped = threading.Event()
            thread = threading.Thread(target=_run, args=[stopped], name="gpumagic-panel")
            thread.daemon = True
            _running = thread, stopped
            thread.start()


def remove(panel: Panel) -> None:
    """The thread ends once it has no panel left. Takes no lock, since destructors call it."""
    _panels.pop(id(panel), None)


def wanted() -> bool:
    """Whether any panel is open."""
    return bool(_panels)


def stop() -> None:
    """Ends the thread. The open panels keep their last status, and say that it is not live."""
    global _running
    with _lock:
        running, _running = _running, None
        panels = list(_panels.values())
        _panels.clear()
    if running is not None:
        thread, stopped = running
        stopped.set()
        thread.join(_LONGEST_JOIN)
    for panel in panels:
        panel.pause("Stopped. %gpu panel opens a live one.")


def _run(stopped: threading.Event) -> None:
    while not stopped.wait(INTERVAL) and _update(stopped):
        pass


def _update(stopped: threading.Event) -> bool:
    """Returns whether to go on."""
    global _running
    with _lock:
        panels = list(_panels.values())
        if not panels and not stopped.is_set():
            _running = None
            return False
    try:
        status = snapshot.take()
        for panel in panels:
            if id(panel) in _panels:
                panel.show(status)
    except Exception as error:  # a traceback from this thread would land in some unrelated cell
        for panel in panels:
            panel.pause(f"Not updating: {error!r}")
    return True
