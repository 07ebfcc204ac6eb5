"""The live panel, as a widget."""

import dataclasses
import functools
import math
import os
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display, update_display

from ..faults import unreported
from ..monitor import reading, records, snapshot, timeline, views
from ..monitor.cluster import watcher_of
from ..monitor.wording import clock, describe, describe_cluster
from ..runtime import activity
from ..session import session
from . import actions, frames, poller, shell_thread
from .viewers import Viewers

_KEPT_OUTCOMES = 3
_NOT_REPLACED = (
    "Frozen at {} in this page only. The output could not be replaced, as after a reload or "
    "inside a layout, so the notebook will not keep it. %gpu gives a table that is saved."
)


def _joined(*names: str) -> str:
    return "\n".join((Path(__file__).parent / name).read_text(encoding="utf-8") for name in names)


def _synced(default: object = None, **metadata: Any) -> Any:
    return traitlets.Any(default).tag(sync=True, **metadata)


def _ends(bars: list[list[Any]]) -> list[float | None]:
    return [end for _row, _cell, _queued, _start, end, *_ in bars]


def _dated_text(status: snapshot.Status) -> str:
    return f"{status!r}\n\nAs of {views.date(status.time or time.time())}."


def _is_batch_run() -> bool:
    """Whether the cell is run by nbconvert or its kin, which take no input.

    Their exports would hide the table behind a blank. Voilà runs cells in the same way, but its
    widgets are live.
    """
    request = getattr(get_ipython(), "parent_header", None) or {}
    takes_input = request.get("content", {}).get("allow_stdin", True)
    return not takes_input and "VOILA_BASE_URL" not in os.environ


class Dashboard(anywidget.AnyWidget):
    """The GPUs, the streams, a timeline of cells and the errors, live while cells run.

    It nests in any ipywidgets layout, and starts no CUDA. `close()` ends its updates.
    With an ipyparallel client as `cluster`, it also shows each engine.
    """

    # As text, since anywidget would watch a path for edits, from a thread of its own.
    _esm = _joined(
        "dom.js", "cards.js", "timeline.js", "errors.js", "connection.js", "dashboard.js"
    )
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
    _newest = _synced()  # the time of the newest error
    _restart = _synced()
    _switches = _synced()
    _processes = _synced()  # the process rows of one GPU at a time
    _engines = _synced()
    # These never change, so they travel only when a page asks for the whole state, as on a reload.
    _all_processes = _synced(to_json=lambda value, widget: dict(frames.process_rows))
    _history = _synced(to_json=lambda value, widget: list(frames.samples))

    _comm_id = _synced()
    _cell_running = _synced(False)
    _acting = _synced("")  # the action that the shell's thread is busy with
    _outcomes = _synced(())  # of the last buttons pressed
    _paused = _synced("")
    _ended = _synced(False)

    def __init__(self, *, cluster: Any = None, **kwargs: Any) -> None:
        self._cluster = cluster  # held here, since the watcher does not keep it alive
        self._watcher = None if cluster is None else watcher_of(cluster)
        self._viewers = Viewers()
        self._sending = threading.RLock()
        self._display_id = uuid.uuid4().hex
        self._displayed = False
        self._frozen: dict[str, str] | None = None
        engines = reading.status(cluster).engines
        frames.read_processes()
        self._process_rows = dict(frames.process_rows)  # the rows that the page has been sent
        super().__init__(**frames.take(), _engines=describe_cluster(engines), **kwargs)
        self._comm_id = self.model_id
        self.on_msg(self._receive)
        shell = get_ipython()
        # A terminal's IPython shows the text once, and nothing there can be updated.
        if shell is None or hasattr(shell, "kernel"):
            shell_thread.attach(shell)
            self._set(_cell_running=shell_thread.cell_running)
            session.on_call = shell_thread.note_call
            poller.add(self)

    def watched(self) -> bool:
        is_acting = any(panel.is_acting() for panel in poller.panels())
        return self._viewers.present(shell_thread.cell_running or is_acting)

    def is_acting(self) -> bool:
        return bool(self._acting)

    def show(self, frame: frames.Frame) -> None:
        if _ends(frame["_bars"]) != _ends(self._bars) and not shell_thread.cell_running:
            shell_thread.between_cells(shell_thread.retire_ended_cells)
        if frame["_work"] and not shell_thread.cell_running:
            shell_thread.between_cells(unreported.look)
        rows, sent = dict(frames.process_rows), self._process_rows
        if key := next((key for key in rows if key not in sent or rows[key] != sent[key]), None):
            sent[key] = rows[key]
            frame = frame | {"_processes": {key: rows[key]}}
        self._set(**frame, _engines=describe_cluster(self._poll_engines()), _paused="")

    def pause(self, reason: str) -> None:
        self._set(_paused=reason)

    def stop(self, reason: str) -> None:
        poller.remove(self)
        self._set(_paused=reason, _ended=True)

    def cell_running(self, running: bool) -> None:
        if running and poller.panels()[-1:] != [self]:
            self._viewers.forget_unclaimed()
        if self._viewers.exist():
            self._set(_cell_running=running)

    def close(self) -> None:
        poller.remove(self)
        super().close()

    def _set(self, **values: Any) -> None:
        """Sets the traits, and sends those that have changed in one message."""
        with self._sending, self.hold_sync():
            for name, value in values.items() if not self._ended else ():
                if getattr(self, name) != value:
                    setattr(self, name, value)

    def _receive(self, widget: Any, message: Any, buffers: Any) -> None:
        match message:
            case {"view": str(view), "state": str(state)}:
                self._viewers.report(view, state)
                if state != "gone":
                    self._set(_cell_running=shell_thread.cell_running)
                poller.wake()
            case {"action": str(name), "press": str(press)}:
                if name == "freeze" or name in actions.ACTIONS:
                    shell_thread.between_cells(functools.partial(self._act, name, press, message))

    def _act(self, name: str, press: str, message: dict[str, Any]) -> None:
        if self._ended:
            return
        if name == "freeze":
            self._freeze(message.get("after") or ())
            return
        self._set(_acting=name)
        poller.wake()
        try:
            text, failed = actions.perform(name, message.get("newest") or math.inf)
        finally:
            self._set(_acting="")
        shell_thread.sample()
        outcomes = [*self._outcomes, {"press": press, "text": text, "failed": failed}]
        self._set(**frames.take(), _outcomes=outcomes[-_KEPT_OUTCOMES:])

    def _freeze(self, after: Sequence[str]) -> None:
        """Replaces the panel with a static view, and stops it."""
        # `after` are the presses whose outcome the page had yet to show.
        status, now = self._status(), time.time()
        bars, earlier = timeline.bars(status.streams), frames.earlier_errors()
        outcomes = [each["text"] for each in self._outcomes if each["press"] in after]
        html = views.frozen_html(describe(status), bars, earlier, now, outcomes)
        self._frozen = {"text/plain": _dated_text(status), "text/html": html}
        if self._displayed:
            update_display(self._frozen, display_id=self._display_id, raw=True)
        self._set(**frames.take())
        self.stop(_NOT_REPLACED.format(clock(now)))  # only a view that is left can show this
        if not poller.wanted():
            activity.pools = None

    def _poll_engines(self) -> tuple[records.EngineStatus, ...] | None:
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
        data: dict[str, Any] = {
            "text/plain": _dated_text(status),
            "text/html": status._repr_html_(),
        }
        if self.comm is None or _is_batch_run():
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
