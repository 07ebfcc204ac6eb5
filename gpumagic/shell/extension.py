"""Loading and unloading, and the bookkeeping around every cell."""

from __future__ import annotations

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from ..core.notices import say
from ..faults import notebook
from ..faults.notebook import inside_a_cell
from .completion import Completion
from .magics import GPUMagic
from .runner import Runner
from .text import RUNNER, HeaderTransformer
from .tree import BlockTransformer
from .visibility import VisibilityWatch

_loaded: dict[Any, Extension] = {}


def load(shell: Any) -> None:
    if shell not in _loaded:
        _loaded[shell] = Extension(shell)


def unload(shell: Any) -> None:
    if shell in _loaded:
        _loaded.pop(shell).undo.close()


class Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._runner = Runner(shell)
        self._quiet = False
        self._visibility = VisibilityWatch()
        self.undo = contextlib.ExitStack()
        setattr(builtins, RUNNER, self._runner)
        self.undo.callback(self._retire_runner)
        notebook.namespace = shell.user_ns
        self.undo.callback(setattr, notebook, "namespace", {})

        headers = HeaderTransformer(shell)
        self._put_first("input_transformers_cleanup", headers)
        self._put_first("ast_transformers", BlockTransformer(shell, self._held))
        magics = GPUMagic(shell, self._runner, headers)
        shell.register_magics(magics)
        self.undo.callback(magics.unregister)
        self.undo.callback(Completion(shell).remove)
        for event, callback in (("pre_run_cell", self._before), ("post_run_cell", self._after)):
            shell.events.register(event, callback)
            self.undo.callback(shell.events.unregister, event, callback)
        self.undo.callback(_stop_panels)

    def _put_first(self, attribute: str, transformer: Any) -> None:
        def remove() -> None:
            if transformer in getattr(self._shell, attribute):
                getattr(self._shell, attribute).remove(transformer)

        getattr(self._shell, attribute).insert(0, transformer)
        self.undo.callback(remove)

    def _held(self) -> str | None:
        return self._runner.cells.held() if self._runner.in_use else None

    def _before(self, info: Any) -> None:
        running = notebook.running
        if running.cell is None or not inside_a_cell():
            running.cell = self._shell.displayhook.prompt_count
            running.info, running.tree_is_due = info, True

    def _after(self, result: Any) -> None:
        if "gpumagic.core.guards" in sys.modules:
            self._close_leaked()
        running = notebook.running
        # Walking the stack is slow, and needless for the very cell that was announced.
        if getattr(result, "info", False) is not running.info and inside_a_cell():
            return
        if (error := getattr(result, "error_in_exec", None)) is not None:
            _report_if_unguarded(error)
        self._visibility.after_cell(running.cell)
        running.cell, running.info, running.tree_is_due = None, None, False
        self._quieten_after_fatal()
        if self._runner.in_use:
            self._runner.cells.after_cell()

    @functools.cached_property
    def _close_leaked(self) -> Callable[[], None]:
        """Imported once, since even a repeated import slows every cell."""
        from ..runtime.scope import close_leaked

        return close_leaked

    def _quieten_after_fatal(self) -> None:
        """IPython puts its own except hook in place for each cell."""
        echoes = sys.modules.get("gpumagic.faults.echoes")
        if echoes is not None and not self._quiet and echoes.history.fatal() is not None:
            self._quiet = True
            self._shell.excepthook = echoes.Quiet(self._shell.excepthook)
            sys.excepthook = echoes.Quiet(sys.excepthook)
            self.undo.callback(vars(self._shell).pop, "excepthook", None)

    def _retire_runner(self) -> None:
        """The cell that unloads the extension may itself call the runner until it ends."""
        if self._runner.in_use and self._runner.cells.hold.text is not None:
            say("%device is off now. Run it again after loading.")
            self._runner.cells.hold.stop()

        def retire() -> None:
            if self._runner.in_use:
                self._runner.cells.hold.apply()
            if vars(builtins).get(RUNNER) is self._runner:
                del vars(builtins)[RUNNER]

        def once(result: Any) -> None:
            self._shell.events.unregister("post_run_cell", once)
            retire()

        if inside_a_cell():
            self._shell.events.register("post_run_cell", once)
        else:
            retire()


def _report_if_unguarded(error: BaseException) -> None:
    """Its traceback is out already, if no guard saw it."""
    from ..libraries import recognise

    if recognise.is_failure(error):  # an ordinary exception must not load the reporting code
        from ..core import codes
        from ..faults import report

        record = report.explain(error)
        if record is not None and (record.sticky or record.code == codes.OUT_OF_MEMORY):
            say(str(record))


def _stop_panels() -> None:
    if poller := sys.modules.get("gpumagic.panel.poller"):
        poller.stop()
    if shell_thread := sys.modules.get("gpumagic.panel.shell_thread"):
        shell_thread.detach()
