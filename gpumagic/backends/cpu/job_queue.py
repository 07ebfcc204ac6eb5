"""A thread that runs jobs in order: a stream of the CPU."""

from __future__ import annotations

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

from ...core.errors import LaunchError, UsageError

_WAKE_FOR_SIGNALS = 0.1  # a lock's wait takes no Ctrl-C on Windows
_running = threading.local()


class Worker:
    """A thread with a queue of jobs. One that fails stops no other, and its error is kept."""

    def __init__(self, name: str, prepare: Callable[[], None]) -> None:
        self._name = name
        self._prepare = prepare
        self._reset()
        _workers.add(self)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last: Milestone | None = None
        self._failure: BaseException | None = None
        self._later_failures = 0

    @property
    def idle(self) -> bool:
        last = self._last
        return last is None or last.done()

    def submit(self, job: Callable[[], object]) -> Milestone:
        end = Milestone()

        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._keep(error)
            end.reach()

        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            try:
                self._last = end
                self._jobs.put(run)
            except KeyboardInterrupt:  # queued or not, the job's end must come
                self._jobs.put(end.reach)
                raise
        return end

    def milestone(self) -> Milestone:
        """Returns a milestone that is reached when the jobs that are queued now have ended."""
        # A job that asks its own worker gets that of the jobs before it, which have ended.
        last, is_own = self._last, getattr(_running, "worker", None) is self
        return Milestone.now() if last is None or last.done() or is_own else last

    def wait(self) -> None:
        if not self.idle:
            if getattr(_running, "worker", None) is self:
                raise UsageError("A launched function cannot wait for its own stream.")
            self.milestone().wait()

    def raise_failure(self) -> None:
        if self._failure is None:
            return
        with self._lock:
            failure, later = self._failure, self._later_failures
            self._failure, self._later_failures = None, 0
        if isinstance(failure, LaunchError) and later:
            failure.remarks += (f"later launches on this stream failed too: {later}",)
        if failure is not None:
            raise failure

    def _keep(self, error: BaseException) -> None:
        with self._lock:
            if self._failure is None:
                self._failure = error
            else:
                self._later_failures += 1

    def _serve(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # its start was interrupted, and the next job starts another
        _running.worker = self
        self._prepare()
        while True:
            self._jobs.get()()


class Milestone:
    """A point in a worker's jobs."""

    def __init__(self) -> None:
        self._time: float | None = None
        # A bare lock, since an interrupt can leave a Condition held.
        self._gate = threading.Lock()
        self._gate.acquire()

    @classmethod
    def now(cls) -> Milestone:
        milestone = cls()
        milestone.reach()
        return milestone

    def reach(self) -> None:
        if self._time is None:
            self._time = time.perf_counter()
            self._gate.release()

    def done(self) -> bool:
        return self._time is not None

    def wait(self) -> None:
        while not self.done():
            if self._gate.acquire(timeout=_WAKE_FOR_SIGNALS):
                self._gate.release()

    def seconds_since(self, start: object) -> float:
        assert isinstance(start, Milestone) and start._time is not None and self._time is not None
        return max(self._time - start._time, 0.0)


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _forget_threads() -> None:
    for worker in _workers:
        worker._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
