"""When queued work takes effect. Its schedule is fixed on submission; only the effects wait."""

import _thread
import bisect
import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from . import status
from .status import Refusal

Action = Callable[[], object]

# Like a real launch queue, this bounds the work that nobody ever asks about.
_BACKLOG = 4096
_TICK_SECONDS = 0.001


@dataclass(order=True, slots=True)
class Step:
    due: float
    number: int
    after: list["Step"] = field(compare=False, repr=False)
    action: Action | None = field(compare=False, default=None)
    done: bool = field(compare=False, default=False)


class Timeline:
    """Callers hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.early = False
        self.sticky = 0
        self.printed: list[str] = []
        self.asserts = ""
        self._waiting: list[Step] = []
        self._numbers = itertools.count()
        self._ticking = False

    def add(self, after: Iterable[Step], seconds: float = 0.0) -> Step:
        unfinished = [step for step in after if not step.done]
        start = max([time.monotonic(), *(step.due for step in unfinished)])
        step = Step(start + seconds, next(self._numbers), unfinished)
        bisect.insort(self._waiting, step)
        return step

    def check(self) -> None:
        if self.sticky:
            raise Refusal(self.sticky)

    def notice(self) -> None:
        """Check as a query or a synchronize does, which is when device asserts get printed."""
        if self.asserts:
            text, self.asserts = self.asserts, ""
            os.write(2, text.encode())
        self.check()

    def query(self, steps: list[Step]) -> None:
        if not self._reach(steps):
            raise Refusal(status.NOT_READY)

    def wait(self, steps: list[Step]) -> None:
        try:
            while not self._reach(steps):
                self.lock.wait(_TICK_SECONDS)
        finally:
            while self.printed:
                ctypes.CDLL(None).printf(b"%s\n", self.printed.pop(0).encode())

    def _reach(self, goals: list[Step]) -> bool:
        """Finish what is due of `goals` and of the steps before them, and nothing else."""
        self.drift()
        needed: dict[int, Step] = {}
        frontier = list(goals)
        while frontier:
            step = frontier.pop()
            if not step.done and step.number not in needed:
                needed[step.number] = step
                frontier += step.after
        now = time.monotonic()
        for step in sorted(step for step in needed.values() if step.due <= now):
            self._finish(step)
        self.notice()
        return all(step.done for step in goals)

    def _finish(self, step: Step) -> None:
        if self.sticky or step.done:
            return
        del self._waiting[bisect.bisect_left(self._waiting, step)]
        action, step.action, step.after, step.done = step.action, None, [], True
        if action:
            action()

    def drift(self) -> None:
        """Make the progress that happens without being asked for."""
        keep = 0 if self.early else _BACKLOG
        now = time.monotonic()
        while not self.sticky and len(self._waiting) > keep and self._waiting[0].due <= now:
            self._finish(self._waiting[0])
        if self._moving and not self._ticking:
            self._ticking = True
            # Like a driver's own threads, this one stays out of `threading.enumerate()`.
            _thread.start_new_thread(self._tick, ())

    @property
    def _moving(self) -> bool:
        return self.early and bool(self._waiting) and not self.sticky

    def _tick(self) -> None:
        with self.lock:
            while self._moving:
                self.lock.wait(_TICK_SECONDS)
                self.drift()
            self._ticking = False

    def restart_after_fork(self) -> None:
        """No other thread survives a fork, and one of them may have held the lock."""
        self.lock = threading.Condition()
        self._waiting = []
        self._ticking = False
