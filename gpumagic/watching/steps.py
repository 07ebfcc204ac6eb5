"""--step for the operations that are not watched: a wait before each, and a wait after it."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..backends.cuda import contexts, driver
from ..core import bugs, codes
from ..core.errors import LaunchError, drop_own_frames
from ..core.polling import poll
from ..core.undo import UndoStack
from ..faults import attached, blame
from ..faults.explain import explain
from ..libraries import recognise
from ..libraries.hook_points import Step
from ..libraries.imports import when_imported
from ..libraries.library import Library, Watching
from ..libraries.registry import LIBRARIES
from ..marks import sites, stacks, stream_marks
from ..marks.sites import Call, Site


class Steps:
    """Steps through this thread's operations, and their backward passes, until `undo` unwinds."""

    def __init__(self, undo: UndoStack) -> None:
        self._thread: int | None = threading.get_ident()
        self._modes: list[Any] = []
        self._last: Site | None = None
        undo.push("the stepping", self._end)
        for library in LIBRARIES:
            if type(library.watching).stepping is not Watching.stepping:
                when_imported(library.module, functools.partial(self._begin, library))

    def _begin(self, library: Library, module: Any) -> None:
        if self._thread == threading.get_ident():
            with bugs.contained(f"--step does not wait after each of {library.name}'s operations"):
                hidden = stacks.PLUMBING.union(library.packages)
                mode = library.watching.stepping(module, functools.partial(self._step, hidden))
                mode.__enter__()
                self._modes.append(mode)

    def _end(self) -> None:
        self._thread = None
        while self._modes:
            self._modes.pop().__exit__(None, None, None)

    def _step(self, hidden: frozenset[str], step: Step, call: Callable[[], Any]) -> Any:
        found = stacks.walk(sys._getframe(1), hidden)
        site = sites.of_call(found, step.name, Call(is_kernel=False, bounds=step.detail))
        if step.origin:
            site = site._replace(stack=(step.origin, *site.stack))
        has_begun = False
        try:
            _wait(step)
            has_begun = True
            result = call()
            _wait(step)
        except Exception as error:
            if recognise.cuda_code(error) in codes.FATAL and not attached.is_explained(error):
                marks = stream_marks.on_gpu(step.gpu, step.stream)
                if has_begun:
                    attached.set_origin(error, blame.of_step(site, marks))
                else:
                    attached.set_origin(error, blame.between(self._last, site))
                explain(error)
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
