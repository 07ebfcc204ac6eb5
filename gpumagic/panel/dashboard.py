"""The live panel, as a widget."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from ..monitor import snapshot
from ..monitor.cluster import watcher_of
from ..monitor.wording import describe
from . import poller

_HERE = Path(__file__).parent


class Dashboard(anywidget.AnyWidget):
    """The current device, the GPUs, the streams and the last error, live while cells run.

    It nests in any ipywidgets layout, and starts no CUDA. `close()` ends its updates.
    With an ipyparallel client as `cluster`, it also shows each engine.
    """

    # As text, since anywidget would watch a path for edits, from a thread of its own.
    _esm = (_HERE / "dashboard.js").read_text(encoding="utf-8")
    _css = (_HERE / "dashboard.css").read_text(encoding="utf-8")

    _words = traitlets.Dict().tag(sync=True)
    _paused = traitlets.Unicode().tag(sync=True)

    def __init__(self, *, cluster: Any = None, **kwargs: Any) -> None:
        self._cluster = cluster  # the watcher does not keep it alive
        self._watcher = None if cluster is None else watcher_of(cluster)
        super().__init__(_words=describe(snapshot.status(cluster)), **kwargs)
        if _has_front_end():
            poller.add(self)

    def show(self, status: snapshot.Status) -> None:
        """Sends nothing unless the words have changed."""
        self._words = dict(describe(self._with_engines(status)))
        self._paused = ""

    def _with_engines(self, status: snapshot.Status) -> snapshot.Status:
        if self._watcher is None:
            return status
        return dataclasses.replace(status, engines=self._watcher.poll())

    def pause(self, reason: str) -> None:
        self._paused = reason

    def close(self) -> None:
        poller.remove(self)
        super().close()

    def __repr__(self) -> str:
        return repr(self._with_engines(snapshot.take()))

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Adds a static table, for exports and for viewers that have no kernel."""
        status = self._with_engines(snapshot.take())
        data: dict[str, Any] = {"text/plain": repr(status), "text/html": status._repr_html_()}
        if self.comm is None:
            return data, {}
        live, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return live | data, metadata

    if hasattr(anywidget.AnyWidget, "_ipython_display_"):
        # ipywidgets 7 displays through this method, and would leave out the static table.
        def _ipython_display_(self, **kwargs: Any) -> None:
            from IPython.display import display

            data, metadata = self._repr_mimebundle_()
            display(data, metadata=metadata, raw=True)
            self._handle_displayed(**kwargs)


def _has_front_end() -> bool:
    """A terminal's IPython shows the text once, and nothing there can be updated."""
    from IPython import get_ipython

    shell = get_ipython()
    return shell is None or hasattr(shell, "kernel")
