"""Loading and unloading, and the bookkeeping around every cell."""

from __future__ import annotations

import builtins
import contextlib
import sys
from typing import Any

from ..faults import notebook
from .completion import Completion
from .magics import GPUMagic
from .runner import Runner
from .text import RUNNER, HeaderTransformer, inside_a_cell
from .tree import BlockTransformer

_FAILING_PACKAGES = ("gpumagic", "cupy", "cupy_backends")
_loaded: dict[Any, contextlib.ExitStack] = {}


def load(shell: Any) -> None:
    if shell in _loaded:
        return
    undo = _loaded[shell] = contextlib.ExitStack()
    runner = Runner(shell)
    setattr(builtins, RUNNER, runner)
    undo.callback(vars(builtins).pop, RUNNER, None)
    notebook.namespace = shell.user_ns
    undo.callback(setattr, notebook, "namespace", {})

    headers = HeaderTransformer(shell)
    _put_first(shell, "input_transformers_cleanup", headers, undo)
    _put_first(shell, "ast_transformers", BlockTransformer(shell), undo)
    magics = GPUMagic(shell, runner, headers)
    shell.register_magics(magics)
    undo.callback(magics.unregister)
    undo.callback(Completion(shell).remove)

    def before_cell(info: Any) -> None:
        if not inside_a_cell():
            notebook.running.cell = shell.displayhook.prompt_count

    for event, callback in (("pre_run_cell", before_cell), ("post_run_cell", _after_cell)):
        shell.events.register(event, callback)
        undo.callback(shell.events.unregister, event, callback)
    undo.callback(_stop_panels)


def unload(shell: Any) -> None:
    if shell in _loaded:
        _loaded.pop(shell).close()


def _put_first(shell: Any, attribute: str, transformer: Any, undo: contextlib.ExitStack) -> None:
    def remove() -> None:
        if transformer in getattr(shell, attribute):
            getattr(shell, attribute).remove(transformer)

    getattr(shell, attribute).insert(0, transformer)
    undo.callback(remove)


def _after_cell(result: Any) -> None:
    if inside_a_cell():
        return
    error = getattr(result, "error_in_exec", None)
    if error is not None and type(error).__module__.partition(".")[0] in _FAILING_PACKAGES:
        from ..faults import report

        report.explain(error)
    notebook.running.cell = None
    poller = sys.modules.get("gpumagic.panel.poller")
    if poller is not None and poller.wanted():
        from ..runtime import activity

        activity.publish()


def _stop_panels() -> None:
    if poller := sys.modules.get("gpumagic.panel.poller"):
        poller.stop()
