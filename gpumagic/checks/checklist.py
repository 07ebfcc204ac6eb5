"""The checks that there are, and the way of one call's checks from `prepare` to `verify`."""

import functools
import time
from collections.abc import Callable
from typing import Any

from ..backends.cuda import driver
from ..core.errors import LaunchError
from ..core.polling import poll
from ..libraries.hook_points import Kind
from .check import Check, Description, Trigger
from .limits import Limits
from .redzones import Redzones
from .values import Values


@functools.cache
def wanted(kind: Kind, trigger: Trigger) -> list[type[Check[Any]]]:
    checks: list[type[Check[Any]]] = [Values, Limits, Redzones]
    if trigger is Trigger.CHECK:  # the rewriter's import would slow a launch that is only watched
        from .inside import Inside

        checks.append(Inside)
    return [each for each in checks if each.kind is kind and trigger in each.triggers]


class Checklist:
    """One call's checks. `bug` is the first of their errors that is not meant for the user."""

    def __init__(self, call: Description[Any]) -> None:
        self.call = call
        self.bug: Exception | None = None
        self._active: list[Check[Any]] = []
        self._launched = self._verified = False

    def _attempt(self, step: Callable[[], object]) -> object:
        try:
            return step()
        except Exception as error:
            # Before the launch, a dead context is left for the library to detect.
            if isinstance(error, LaunchError) and (
                error.code is None or (error.sticky and self._launched)
            ):
                raise
            self.bug = self.bug or error
            return None

    def prepare(self) -> None:
        for kind in wanted(self.call.kind, self.call.trigger):
            self._active.append(check := kind(self.call))
            if not self._attempt(check.prepare):
                self._active.pop()

    def launch(self, original: Callable[[], object]) -> object:
        def once() -> object:
            self._launched = True
            return original()

        launch: Callable[[], object] = once
        for check in self._active:
            launch = functools.partial(check.launch, launch, self.verify)
        try:
            return launch()
        except Exception as error:
            if self._launched:
                raise
            self.bug = self.bug or error
            self.raised(error)
        return original()

    def verify(self) -> None:
        """Waits for the call once, which Ctrl-C can break, and lets each check see the result."""
        self._launched = True
        if self._verified or not (waiting := [check for check in self._active if check.waits]):
            return
        start = time.monotonic()

        def has_ended() -> bool:
            for check in waiting:
                check.waiting(time.monotonic() - start)
            return driver.finished("cuStreamQuery", self.call.stream.handle)

        with driver.relaxed():  # another stream may be in a graph capture
            poll(has_ended)
            self._verified = True
            for check in waiting:
                self._attempt(check.verify)

    def raised(self, error: BaseException) -> None:
        while self._active:
            self._attempt(functools.partial(self._active[-1].raised, error))
            self._active.pop()
