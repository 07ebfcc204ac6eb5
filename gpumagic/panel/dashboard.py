"""The live panel, as a widget."""

import dataclasses
import functools
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display, update_display

from ..monitor import reading, snapshot, timeline, views
from ..monitor.cluster import watcher_of
from ..monitor.wording import clock, describe, describe_cluster
from ..runtime import activity
from . import actions, frames, poller, shell_thread
from .viewers import Viewers


def _joined(*names: str) -> str:
    return "\n".join((Path(__file__).parent / name).read_text(encoding="utf-8") for name in names)


def _synced(default: object = None, **metadata: Any) -> Any:
    return traitlets.Any(default).tag(sync=True, **metadata)


def _ends(bars: list[list[Any]]) -> list[float | None]:
    return [end for *_, end, _failed in bars]


class Dashboard(anywidget.AnyWidget):
    """The GPUs, the streams, a timeline of cells and the errors, live while cells run.

    It nests in any ipywidgets layout, and starts no CUDA. `close()` ends its updates.
    With an ipyparallel client as `cluster`, it also shows each engine.
    """

    # As text, since anywidget would watch a path for edits, from a thread of its own.
    _esm = _joined("dom.js", "cards.js", "timeline.js", "dashboard.js")
    _css = _joined("dashboard.css", "cards.css", "timeline.css")

    # The parts of a frame. Each is sent only when it changes.
    _device = _synced()
    _gpus = _synced()
    _gpu_note = _synced()
    _sample = _synced()
    _streams = _synced()
    _work = _synced()
    _bars = _synced()
    _now = _synced()
    _error = _synced()
    _earlier = _synced()
    _dead = _synced()
    _engines = _synced()
    # It never changes, so it travels only when a page asks for the whole state, as on a reload.
    _history = _synced(to_json=lambda value, widget: list(frames.samples))

    _cell_running = _synced(False)
    _outcome = _synced()  # of the last button pressed
    _paused = _synced("")
    _ended = _synced(False)

    def __init__(self, *, cluster: Any = None, **kwargs: Any) -> None:
        self._cluster = cluster  # the watcher does not keep it alive
        self._watcher = None if cluster is None else watcher_of(cluster)
        self._viewers = Viewers()
        self._sending = threading.RLock()
        self._display_id = uuid.uuid4().hex
        self._displayed = False
        self._frozen: dict[str, str] | None = None
        engines = reading.status(cluster).engines
        super().__init__(**frames.take(), _engines=describe_cluster(engines), **kwargs)
        self.on_msg(self._receive)
        shell = get_ipython()
        # A terminal's IPython shows the text once, and nothing there can be updated.
        if shell is None or hasattr(shell, "kernel"):
            shell_thread.attach(shell)
            self.cell_running(shell_thread.cell_running)
            poller.add(self)

    def watched(self) -> bool:
        return self._viewers.present(shell_thread.cell_running)

    def show(self, frame: frames.Frame) -> None:
        if _ends(frame["_bars"]) != _ends(self._bars) and not shell_thread.cell_running:
            shell_thread.between_cells(shell_thread.retire_ended_cells)
        self._set(**frame, _engines=describe_cluster(self._poll_engines()), _paused="")

    def pause(self, reason: str) -> None:
        self._set(_paused=reason)

    def stop(self, reason: str) -> None:
        poller.remove(self)
        self._set(_paused=reason, _ended=True)

    def cell_running(self, running: bool) -> None:
        self._set(_cell_running=running)

    def close(self) -> None:
        poller.remove(self)
        super().close()

    def _set(self, **values: Any) -> None:
        """Sends those that have changed, in one message."""
        with self._sending, self.hold_sync():
            for name, value in values.items() if not self._ended else ():
                if getattr(self, name) != value:
                    setattr(self, name, value)

    def _receive(self, widget: Any, message: Any, buffers: Any) -> None:
        match message:
            case {"view": str(view), "state": str(state)}:
                self._viewers.report(view, state)
                poller.wake()
            case {"action": str(name), "press": str(press)}:
                if name == "freeze" or name in actions.ACTIONS:
                    shell_thread.between_cells(functools.partial(self._act, name, press))

    def _act(self, name: str, press: str) -> None:
        if self._ended:
            return
        if name == "freeze":
            self._freeze()
            return
        text, failed = actions.perform(name)
        shell_thread.sample()
        self._set(**frames.take(), _outcome={"press": press, "text": text, "failed": failed})

    def _freeze(self) -> None:
        """Inside a layout there is no output to replace, so the widget itself stops too."""
        status, now = self._status(), time.time()
        bars, earlier = timeline.bars(status.streams, now), frames.earlier_errors()
        html = views.frozen_html(describe(status), bars, earlier, now)
        self._frozen = {"text/plain": repr(status), "text/html": html}
        self._set(**frames.take())
        self.stop(f"Frozen at {clock(now)}")
        if not poller.wanted():
            activity.pools = None
        if self._displayed:
            update_display(self._frozen, display_id=self._display_id, raw=True)

    def _poll_engines(self) -> tuple[snapshot.EngineStatus, ...] | None:
        return None if self._watcher is None else self._watcher.poll()

    def _status(self) -> snapshot.Status:
        return dataclasses.replace(snapshot.take(), engines=self._poll_engines())

    def __repr__(self) -> str:
        return repr(self._status())

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Adds a static table, for exports and for viewers that have no kernel."""
        if self._frozen is not None:
            return self._frozen, {}
        status = self._status()
        data: dict[str, Any] = {"text/plain": repr(status), "text/html": status._repr_html_()}
        if self.comm is None:
            return data, {}
        live, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return live | data, metadata

    def _ipython_display_(self, **kwargs: Any) -> None:
        """Displays under an id, through which Freeze replaces the output."""
        # Closing a widget hides the method behind an attribute that is None.
        data, metadata = Dashboard._repr_mimebundle_(self)
        display(data, metadata=metadata, raw=True, display_id=self._display_id)
        self._displayed = True
        if hasattr(self, "_handle_displayed"):  # ipywidgets 7
            self._handle_displayed(**kwargs)
