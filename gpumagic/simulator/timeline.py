"""When queued work takes effect. It is scheduled on submission, and running kernels delay it."""

import _thread
import bisect
import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from . import status
from .devices import Devices
from .quirks import Quirks
from .status import Refusal

Action = Callable[[], object]

# Like a real launch queue, this bounds the work that nobody ever asks about.
_BACKLOG = 4096
_TICK_SECONDS = 0.001


class Job(Protocol):
    """A kernel's run, which may outlast the call that starts it."""

    seconds: float  # how long it ran

    def advance(self) -> bool:
        """Starts the run if need be, and returns whether it is over."""

    def stop(self) -> None:
        """Ends the run early, as when its context dies."""

    def end(self) -> None:
        """Gives the finished run its effects: its output and its fault."""


@dataclass(order=True, slots=True)
class Step:
    due: float  # the earliest time for it, and the true one once it is done
    number: int
    after: list["Step"] = field(compare=False, repr=False)
    device: int = field(compare=False)
    seconds: float = field(compare=False, default=0.0)
    job: Job | None = field(compare=False, default=None)
    action: Action | None = field(compare=False, default=None)
    done: bool = field(compare=False, default=False)


class Timeline:
    """Callers hold `lock`."""

    def __init__(self, devices: Devices, quirks: Quirks, mps: str | None) -> None:
        self.lock = threading.Condition()
        self.early = False
        self.printed: list[str] = []
        self.asserts = ""
        self._devices = devices
        self._quirks = quirks
        self._mps = Path(mps) if mps else None
        self._errors: dict[int, int] = {}  # sticky, by device
        self._unnoticed: set[int] = set()  # the devices with an assert that nobody has asked about
        self._stopped: set[int] = set()
        self._waiting: list[Step] = []
        self._numbers = itertools.count()
        self._ticking = False

    def add(self, after: Iterable[Step], device: int, seconds: float = 0.0) -> Step:
        unfinished = [step for step in after if not step.done]
        start = max([time.monotonic(), *(step.due for step in unfinished)])
        step = Step(start + seconds, next(self._numbers), unfinished, device, seconds)
        bisect.insort(self._waiting, step)
        return step

    def fail(self, device: int, code: int) -> None:
        """A kernel dies with a sticky error."""
        hit = {device} if self._quirks.others_survive else set(range(self._devices.count()))
        if self._mps:
            self._mps.write_text(str(code))
        if code == status.ASSERT and self._quirks.marks_after_assert:
            self._unnoticed |= hit
            return
        self._errors = dict.fromkeys(hit, code) | self._errors
        self._stopped |= hit
        self._drop(hit)

    def _drop(self, devices: set[int]) -> list[Step]:
        """Stops those GPUs' running kernels, and returns their steps, which leave the queue."""
        dropped = [step for step in self._waiting if step.device in devices]
        for step in dropped:
            if step.job:
                step.job.stop()
        self._waiting = [step for step in self._waiting if step.device not in devices]
        return dropped

    def reset(self, device: int) -> None:
        """Ends a GPU's queued work with no effect, so that nothing waits for it any longer."""
        for step in self._drop({device}):
            step.due = min(step.due, time.monotonic())
            step.action, step.job, step.after, step.done = None, None, [], True
        # The other GPUs' steps were due no sooner than the dropped ones that they wait for.
        now = time.monotonic()
        for step in sorted(self._waiting, key=lambda step: step.number):
            start = max([now, *(earlier.due for earlier in step.after)])
            step.due = min(step.due, start + step.seconds)
        self._waiting.sort()

    def error_of(self, device: int | None = None) -> int:
        """The sticky error of that device, or of the current one. 0 if it has none."""
        if self._mps and self._mps.exists():
            return int(self._mps.read_text())
        if not self._quirks.others_survive:
            return next(iter(self._errors.values()), 0)
        stack = self._devices.stack
        return self._errors.get(stack[-1] if device is None and stack else device or 0, 0)

    def check(self, device: int | None = None) -> None:
        if code := self.error_of(device):
            raise Refusal(code)

    def check_context(self, device: int | None = None) -> None:
        """Checks a call about contexts for a sticky error, which a driver may or may not return."""
        if self._quirks.sticky_context_calls:
            self.check(device)

    def notice(self, device: int | None = None) -> None:
        """Check as a query or a synchronize does, which is when device asserts get printed."""
        self._errors = dict.fromkeys(self._unnoticed, status.ASSERT) | self._errors
        if self.asserts:
            text, self.asserts = self.asserts, ""
            os.write(2, text.encode())
        self.check(device)

    def query(self, steps: list[Step]) -> None:
        reached = self._reach(steps)
        self.notice(steps[0].device if steps else None)
        if not reached:
            raise Refusal(status.NOT_READY)

    def wait(self, steps: list[Step], device: int | None = None) -> None:
        try:
            while not self._reach(steps):
                self.lock.wait(_TICK_SECONDS)
            self.notice(steps[0].device if steps and device is None else device)
        finally:
            while self.printed:
                ctypes.CDLL(None).printf(b"%s", self.printed.pop(0).encode())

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
        return all(map(self._is_over, goals))

    def _is_over(self, step: Step) -> bool:
        return step.done or step.device in self._stopped

    def _finish(self, step: Step) -> bool:
        """Does a step, or returns False if a kernel that is still running holds it up."""
        if self._is_over(step):
            return True
        if not all(map(self._is_over, step.after)):
            return False
        due = max([step.due, *(earlier.due + step.seconds for earlier in step.after)])
        if due > time.monotonic() or (step.job and not step.job.advance()):
            return False
        del self._waiting[bisect.bisect_left(self._waiting, step)]
        step.due = due + (step.job.seconds if step.job else 0)
        action, step.action, step.job, step.after, step.done = step.action, None, None, [], True
        if action:
            action()
        return True

    def drift(self) -> None:
        """Make the progress that happens without being asked for."""
        keep = 0 if self.early else _BACKLOG
        now, held_up = time.monotonic(), 0
        while len(self._waiting) > keep + held_up and self._waiting[held_up].due <= now:
            held_up += not self._finish(self._waiting[held_up])
        if self._moving and not self._ticking:
            self._ticking = True
            # Like a driver's own threads, this one stays out of `threading.enumerate()`.
            _thread.start_new_thread(self._tick, ())

    @property
    def _moving(self) -> bool:
        return self.early and bool(self._waiting)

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
