"""Loading and unloading, and the bookkeeping around every cell."""

import builtins
import sys
from typing import Any

from ..core import codes
from ..core.guards import close_abandoned
from ..core.health import health
from ..core.notices import say
from ..libraries import recognise
from ..session import RUNNER, inside_a_cell, session
from . import tracebacks
from .completion import Completion
from .magics import GPUMagic
from .runner import Runner
from .text import HeaderTransformer
from .tree import BlockTransformer
from .visibility import VisibilityWatch


def load(shell: Any) -> None:
    if session.shell is not shell:
        unload(session.shell)
        session.open(shell)
        Extension(shell)


def unload(shell: Any) -> None:
    if shell is not None and session.shell is shell:
        session.close()


class Extension:
    """The hooks in one shell. The session takes them out again."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._runner = Runner(shell)
        self._quiet: object = None
        self._capture_left_open = False
        self._visibility = VisibilityWatch()
        setattr(builtins, RUNNER, self._runner)
        session.undo.callback(self._retire)

        headers = HeaderTransformer(shell)
        self._put_first("input_transformers_cleanup", headers)
        self._blocks = BlockTransformer(shell, self._held)
        self._put_first("ast_transformers", self._blocks)
        magics = GPUMagic(shell, self._runner, headers)
        shell.register_magics(magics)
        session.undo.callback(magics.unregister)
        session.undo.callback(Completion(shell).remove)
        tracebacks.show_reports_first(shell)
        for event, callback in (("pre_run_cell", self._before), ("post_run_cell", self._after)):
            shell.events.register(event, callback)
            session.undo.callback(shell.events.unregister, event, callback)

    def _put_first(self, attribute: str, transformer: Any) -> None:
        def remove() -> None:
            if transformer in getattr(self._shell, attribute):
                getattr(self._shell, attribute).remove(transformer)

        getattr(self._shell, attribute).insert(0, transformer)
        session.undo.callback(remove)

    def _held(self) -> str | None:
        may_hold = self._runner.in_use or session.has_left_work or session.nan_users
        return self._runner.cells.held() if may_hold else None

    def _before(self, info: Any) -> None:
        running = session.running
        if running.cell is None or not inside_a_cell():
            session.cell = running.cell = self._shell.displayhook.prompt_count
            running.info, running.tree_is_due = info, True
            transformers = self._shell.ast_transformers
            if len(transformers) > 1 and self._blocks in transformers[:-1]:
                transformers.remove(self._blocks)  # the others must not see the calls that it adds
                transformers.append(self._blocks)
            for callback in session.before_cell:
                callback()

    def _after(self, result: Any) -> None:
        close_abandoned()
        running = session.running
        # Walking the stack is slow, and needless for the very cell that was announced.
        if getattr(result, "info", False) is not running.info and inside_a_cell():
            return
        if (error := getattr(result, "error_in_exec", None)) is not None:
            _report_if_unguarded(error)
        if self._visibility.after_cell(running.cell) and session.watch:
            from ..faults import output, stuck

            session.once(output.fold_asserts)
            session.once(stuck.listen)
        if self._capture_left_open or (error is not None and session.cuda_started):
            from ..marks import captures

            self._capture_left_open = captures.say_if_open()
        session.cell, running.cell, running.info, running.tree_is_due = None, None, None, False
        for callback in session.after_cell:
            callback()
        if self._quiet is None and session.cuda_started:
            self._quieten_if_dead()
        if self._runner.in_use:
            self._runner.cells.after_cell()
        # Last, since an --async cell takes its own fault, for the next cell to raise.
        if health.unreported is not None:
            from ..faults import unreported

            unreported.report()

    def _quieten_if_dead(self) -> None:
        """Hides the repeats of a fatal error, once there is one.

        IPython puts the except hook back after each cell, so this is done between cells.
        """
        if health.latest is not None:
            from ..faults import repeats

            session.once(repeats.silence_destructors)
            self._quiet = sys.excepthook = repeats.Quiet(sys.excepthook)

    def _retire(self) -> None:
        """Removes the runner, but not while the unloading cell, which may call it, still runs."""
        if self._runner.in_use and self._runner.cells.default_header.text is not None:
            say("%device is off now. Run it again after loading.")
            self._runner.cells.default_header.stop()

        def retire() -> None:
            if self._quiet and sys.excepthook is self._quiet:
                sys.excepthook = vars(self._quiet)["hook"]
            if self._runner.in_use:
                self._runner.cells.default_header.apply()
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
    """Reports an error that was shown by someone else's handler, as with `set_custom_exc`."""
    if recognise.may_be_failure(error):  # an ordinary exception must not load the reporting code
        from ..faults import attached, message_stack
        from ..faults.explain import explain

        if not attached.is_explained(error):
            explain(error)
            report = attached.report_of(error)
            if report is not None and (report.sticky or report.code == codes.OUT_OF_MEMORY):
                say(message_stack.text(report))
