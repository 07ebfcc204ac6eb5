"""--step for the operations that are not watched: a wait before each, and a wait after it."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..backends.cuda import contexts, driver
from ..core import bugs, codes
from ..core.errors import LaunchError, drop_own_frames, reporting
from ..core.polling import poll
from ..core.undo import UndoStack
from ..faults import blame, report
from ..libraries import recognise
from ..libraries.hook_points import Step
from ..libraries.imports import when_imported
from ..libraries.library import Library
from ..libraries.registry import LIBRARIES
from ..marks import sites, stacks, stream_marks
from ..marks.sites import Call, Site
from ..session import session


class Steps:
    """Steps through this thread's operations, and their backward passes, until `undo` unwinds."""

    def __init__(self, undo: UndoStack) -> None:
        self._thread: int | None = threading.get_ident()
        self._modes: list[Any] = []
        self._last: Site | None = None
        undo.push("the stepping", self._end)
        for library in LIBRARIES:
            if type(library).stepping is not Library.stepping:
                when_imported(library.module, functools.partial(self._begin, library))

    def _begin(self, library: Library, module: Any) -> None:
        if self._thread == threading.get_ident():
            with bugs.contained(f"--step does not wait after each of {library.name}'s operations"):
                hidden = stacks.PLUMBING.union(library.packages)
                mode = library.stepping(module, functools.partial(self._step, hidden))
                mode.__enter__()
                self._modes.append(mode)

    def _end(self) -> None:
        self._thread = None
        while self._modes:
            self._modes.pop().__exit__(None, None, None)

    def _step(self, hidden: frozenset[str], step: Step, call: Callable[[], Any]) -> Any:
        stack, in_cell, _, thread = stacks.walk(sys._getframe(1), hidden)
        site = Site(
            cell=(session.running.cell or session.cell) if in_cell or thread else None,
            file=stack[-1][0].co_filename if in_cell else "",
            kernel=step.name,
            annotations=sites.annotated.get(),
            stack=(step.origin, *stack) if step.origin else stack,
            call=Call(is_kernel=False, bounds=step.detail, thread=thread),
        )
        has_begun = False
        try:
            _wait(step)
            has_begun = True
            result = call()
            _wait(step)
        except Exception as error:
            if recognise.cuda_code(error) in codes.FATAL and not report.is_explained(error):
                marks = stream_marks.on_gpu(step.gpu, step.stream)
                found = blame.of_step(site, marks) if has_begun else blame.between(self._last, site)
                report.set_origin(error, found)
                reporting(error)
            drop_own_frames(error)
            raise
        self._last = site
        return result


def _wait(step: Step) -> None:
    try:
        with contexts.bound(step.gpu), driver.relaxed():
            if not driver.capturing(step.stream):
                poll(lambda: driver.finished("cuStreamQuery", step.stream))
    except LaunchError as error:
        if error.sticky:
            raise
