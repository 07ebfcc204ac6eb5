"""A kernel's launch: its limits, what its name makes it do, and what its run leaves behind."""

import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from . import asserts, status
from .devices import MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_THREADS, Devices
from .quirks import Quirks
from .status import Refusal
from .streams import Scheduler, Work
from .timeline import Timeline

_SECONDS_TO_FAIL = 0.05  # so that the operation returns first, as on a GPU


class Execution(Protocol):
    """One run of a kernel's code. Its results can be read once `advance` has returned True."""

    seconds: float
    fault: int
    printed: str
    asserts: str

    def advance(self) -> bool: ...

    def stop(self) -> None: ...


def say(text: str) -> None:
    os.write(2, f"gpumagic simulator: {text}\n".encode())


class _Job:
    """A queued kernel. One without code, as PyTorch's are, can only die of a planted fault."""

    def __init__(self, execution: Execution | None, end: Callable[[], None]) -> None:
        self._execution = execution
        self.end = end
        self.seconds = 0.0

    def advance(self) -> bool:
        if self._execution is None:
            return True
        over = self._execution.advance()
        self.seconds = self._execution.seconds
        return over

    def stop(self) -> None:
        if self._execution is not None:
            self._execution.stop()


class _DryRun(threading.local):
    fault: int | None = None  # None outside a dry run, and 0 in one that has no fault to come
    is_failing = False  # it has a fault, which may have been queued by now


class Launcher:
    """Queues kernels, and plants faults in them."""

    def __init__(
        self, devices: Devices, quirks: Quirks, timeline: Timeline, scheduler: Scheduler
    ) -> None:
        self.names_have_effects = False  # as `fault_700` and `spin_250` have in the tests
        self.refuse: Callable[[str], int] | None = None  # gives the status of a kernel without PTX
        self.dry_run = _DryRun()
        self.faults: dict[str, int] = {}
        self._devices = devices
        self._quirks = quirks
        self._timeline = timeline
        self._scheduler = scheduler
        self._countdowns: list[tuple[str, Iterator[int]]] = []
        self._loaded: set[tuple[int, str]] = set()

    def plant(self, word: str, code: int, at: int | None = None) -> None:
        """Make kernels whose name holds `word` die: all, or only launch number `at` from now."""
        if at is None:
            self.faults[word] = code
        elif at < 1:
            raise ValueError("launches are counted from 1")
        else:
            self._countdowns.append((word, itertools.chain(itertools.repeat(0, at - 1), [code])))

    def _number_after(self, word: str, kernel: str) -> int:
        found = re.search(rf"{word}_(\d+)", kernel) if self.names_have_effects else None
        return int(found[1]) if found else 0

    def _fault_of(self, kernel: str) -> int:
        """Count one launch, and return the error that it will die with, or 0."""
        codes = [self._number_after("fault", kernel)]
        if self.dry_run.fault and asserts.has_an_assert(kernel):
            codes.append(self.dry_run.fault)
            self.dry_run.fault = 0
        codes += [next(countdown, 0) for word, countdown in self._countdowns if word in kernel]
        codes += [code for word, code in self.faults.items() if word in kernel]
        return next(filter(None, codes), 0)

    def load(self, kernel: str) -> None:
        """Brings a kernel's code onto the current GPU."""
        device = self._devices.current()
        if self._quirks.lazy_loading and (device, kernel) not in self._loaded:
            self._timeline.wait(self._scheduler.outstanding(device), device)
        self._loaded.add((device, kernel))

    def forget_loaded(self, device: int) -> None:
        self._loaded = {each for each in self._loaded if each[0] != device}

    def launch(
        self,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared: int,
        stream: int,
        message: str = "",
        execute: Callable[[bool], Execution] | None = None,
    ) -> None:
        """Queues a kernel. `message` is for a planted assert.

        `execute` makes a run of its code. It is told whether the kernel's name gives its duration.
        """
        if self._scheduler.stream(stream).device != self._devices.current():
            raise Refusal(status.INVALID_HANDLE)
        sizes = zip((*grid, *block), MAX_GRID + MAX_BLOCK, strict=True)
        fits = all(0 < size <= limit for size, limit in sizes)
        if not fits or math.prod(block) > MAX_THREADS or shared > MAX_SHARED_BYTES:
            raise Refusal(status.INVALID_VALUE)
        if execute is None and self.refuse is not None and self.dry_run.fault is None:
            raise Refusal(self.refuse(name))
        seconds = self._number_after("spin", name) / 1000
        if self.dry_run.fault and asserts.has_an_assert(name):
            seconds = _SECONDS_TO_FAIL
        self.load(name)
        device, timeline = self._devices.current(), self._timeline

        def arm() -> _Job:
            planted = self._fault_of(name)
            execution = execute(seconds > 0) if execute else None

            def end() -> None:
                if execution and execution.printed:
                    timeline.printed.append(execution.printed)
                if execution and execution.fault:
                    timeline.fail(device, execution.fault)
                    timeline.asserts += execution.asserts
                elif planted:
                    timeline.fail(device, planted)
                    if planted == status.ASSERT:
                        asserts.report(timeline, name, block[0], message)

            return _Job(execution, end)

        self._scheduler.submit(stream, Work("kernel", name, seconds, arm=arm))
