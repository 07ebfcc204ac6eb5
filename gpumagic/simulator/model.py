"""The machine that every simulator library drives, and that tests inspect. It knows no ABI."""

import contextlib
import functools
import gc
import itertools
import os
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from . import asserts, status
from .devices import Devices
from .launcher import Launcher, say
from .memory import Memory
from .quirks import Quirks
from .status import Refusal
from .streams import Scheduler
from .timeline import Timeline

T = TypeVar("T")

_LOG_LINES = 100
_ONLY_PROBED = ("cuLogsRegisterCallback",)  # PyTorch does without
_ONE = (1, 1, 1)


class _Thread(threading.local):
    def __init__(self) -> None:
        # Each copy of the CUDA runtime remembers the device that it was last given.
        self.runtime_devices: dict[str, int] = {}


def _listed(settings: Mapping[str, str], name: str) -> list[str]:
    return settings.get(name, "").replace(",", " ").split()


class Machine:
    def __init__(self, gpus: int, test_settings: Mapping[str, str] | None) -> None:
        settings = {"SIMULATOR_EARLY": "1"} if test_settings is None else test_settings
        is_for_tests = test_settings is not None
        self.skips_kernels_without_ptx = is_for_tests and not settings.get("SIMULATOR_COMPUTES")
        self.devices = Devices(gpus, settings)
        self.quirks = Quirks.named(_listed(settings, "SIMULATOR_QUIRKS"))
        self.timeline = Timeline(self.devices, self.quirks, settings.get("SIMULATOR_MPS"))
        self.scheduler = Scheduler(self.devices, self.timeline)
        self.memory = Memory(self.devices, self.timeline, self.scheduler)

        self.gpus = self.devices.gpus
        self.streams = self.scheduler.streams
        self.events = self.scheduler.events
        self.launches = self.scheduler.launches
        self.captured = self.scheduler.captured
        self.undefined = self.scheduler.undefined
        self.calls: Counter[str] = Counter()
        self.calls_by_thread: Counter[str] = Counter()
        self.unsupported: set[str] = set()
        self.failed_call: str | None = None
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.lines_logged = 0

        launcher = self._launcher = Launcher(
            self.devices, self.quirks, self.timeline, self.scheduler
        )
        launcher.names_have_effects = is_for_tests
        if not self.skips_kernels_without_ptx:
            self.refuse_kernels_without_ptx()
        self._announces = not is_for_tests
        self.load, self.launch = launcher.load, launcher.launch
        self.plant, self.faults = launcher.plant, launcher.faults
        # Each is called with a GPU's ordinal when that GPU's context is reset.
        self.on_reset: list[Callable[[int], None]] = [launcher.forget_loaded]
        for entry in _listed(settings, "SIMULATOR_FAULTS"):
            word, *numbers = re.split("[=@]", entry)
            self.plant(word, *map(int, numbers))
        self.nvml_unsupported = set(_listed(settings, "SIMULATOR_NVML_UNSUPPORTED"))
        self.can_write_values = True
        self.thread_order = 0  # a seed for a random one; with 0, threads and blocks take turns
        self.early = settings.get("SIMULATOR_EARLY") == "1"

        self._planned_failure: tuple[int, int] | None = None
        self._context_ids = itertools.count(1)
        self._thread = _Thread()
        os.register_at_fork(after_in_child=self._after_fork)

    @property
    def early(self) -> bool:
        """Whether queued work advances by itself, rather than when the host asks about it."""
        return self.timeline.early

    @early.setter
    def early(self, early: bool) -> None:
        with self.timeline.lock:
            self.timeline.early = early
            self.timeline.drift()

    @property
    def initialized(self) -> bool:
        return self.devices.visible is not None

    @property
    def contexts(self) -> list[int]:
        """The ordinals whose primary context is active."""
        return [number for number, gpu in enumerate(self.devices.visible or ()) if gpu.has_context]

    def fail_call(self, n: int, code: int = 999) -> None:
        """Let `n` driver calls through, then fail one without effect. `failed_call` names it."""
        self._planned_failure = n, code
        self.failed_call = None

    def fail_if_planned(self, name: str) -> None:
        if self._planned_failure:
            remaining, code = self._planned_failure
            self._planned_failure = (remaining - 1, code) if remaining else None
            if not remaining:
                self.failed_call = name
                raise Refusal(code)

    def call(self, name: str, body: Callable[[], T]) -> T:
        """Run one CUDA call of any library: alone, counted, and logged if it fails."""
        with self.timeline.lock:
            # A collection would run destructors, and so more calls, in the middle of this one.
            collecting = gc.isenabled()
            gc.disable()
            try:
                self.calls[name] += 1
                self.calls_by_thread[threading.current_thread().name] += 1
                return body()
            except Refusal as refusal:
                if refusal.code != status.NOT_READY:
                    self._log_failure(name, refusal.code)
                raise
            finally:
                self.timeline.drift()
                if collecting:
                    gc.enable()

    def refuse_kernels_without_ptx(self) -> None:
        self._launcher.refuse = lambda name: self.lack(f"the kernel {name}, which has no PTX")

    def lack(self, name: str) -> int:
        """Note a call that is not modelled, and return its status."""
        self.unsupported.add(name)
        if (
            self._announces and name not in _ONLY_PROBED
        ):  # a status alone would not say what is missing
            say(f"cannot run {name}")
            self.log.append(f"[simulator] the GPU simulator cannot run {name}\n")
            self.lines_logged += 1
        return status.NOT_SUPPORTED

    @contextlib.contextmanager
    def dry_run(self, fault: int, stream: int) -> Iterator[None]:
        """A block in which this thread's kernels without PTX are let through, and compute nothing.

        With a `fault`, the kernel that would assert dies of it, or else one that follows them.
        """
        run = self._launcher.dry_run
        before = run.fault, run.is_failing
        run.fault, run.is_failing = fault, bool(fault)
        try:
            yield
            if run.fault:
                launch = functools.partial(self.launch, asserts.UNKNOWN, _ONE, _ONE, 0, stream)
                with contextlib.suppress(Refusal):  # the next call gets that error
                    self.call("a failing kernel", launch)
        finally:
            run.fault, run.is_failing = before

    @property
    def is_failing(self) -> bool:
        """Whether this thread is in a dry run that ends in a fault."""
        return self._launcher.dry_run.is_failing

    def _log_failure(self, name: str, code: int) -> None:
        label, _ = status.known_statuses().get(code, ("unrecognized", ""))
        origin = f"[{time.strftime('%H:%M:%S')}.000][{threading.get_native_id()}][CUDA][E]"
        self.log.append(f"{origin} Returning {code} ({label}) from {name}\n")
        self.lines_logged += 1

    def _after_fork(self) -> None:
        self.timeline.restart_after_fork()
        self.devices.inherited = self.initialized

    def retain_context(self, device: int) -> None:
        """Makes a GPU's context if need be, and counts one more user of it."""
        gpu = self.devices[device]
        if not gpu.has_context:
            if not self.quirks.contexts_born_dead:
                self.timeline.check(device)
            if not gpu.free:
                raise Refusal(status.OUT_OF_MEMORY)
            gpu.has_context, gpu.context_id = True, next(self._context_ids)
        self.timeline.check_context(device)
        gpu.retains += 1

    def enable_peer_access(self, peer: int) -> None:
        """Maps another GPU's memory into the current context."""
        self.retain_context(peer)
        self.devices[self.devices.current()].peers.add(peer)

    def release_context(self, device: int) -> None:
        """Undoes one retain. The last release resets the context."""
        gpu = self.devices[device]
        if not gpu.retains:
            raise Refusal(status.INVALID_CONTEXT)
        gpu.retains -= 1
        if not gpu.retains:
            self.reset_context(device)

    def reset_context(self, device: int) -> None:
        """Destroys all that a GPU's context holds. It is no cure for a sticky error."""
        gpu = self.devices[device]
        if not gpu.has_context:
            return
        self.timeline.reset(device)
        self.scheduler.reset(device)
        self.memory.reset(device)
        gpu.has_context, gpu.limits, gpu.peers = False, {}, set()
        for forget in self.on_reset:
            forget(device)

    def runtime_device(self, runtime: str = "cupy") -> int:
        """cudaGetDevice, which starts the driver but makes no context."""
        self.devices.initialize()
        if self.devices.stack:
            self.timeline.check_context()
        remembered = self._thread.runtime_devices.get(runtime, 0)
        return self.devices.bound() if self.devices.stack else remembered

    def set_runtime_device(self, device: int, runtime: str = "cupy") -> None:
        """cudaSetDevice."""
        self.devices.initialize()
        self.retain_context(device)
        self.devices.bind(device)
        self._thread.runtime_devices[runtime] = device

    def start_runtime(self, runtime: str = "cupy") -> int:
        """Bind a context if the thread has none, as most runtime calls do first."""
        if not self.devices.stack:
            self.set_runtime_device(self.runtime_device(runtime), runtime)
        gpu = self.devices[self.devices.bound()]
        if not (gpu.has_context and gpu.held_by_runtime):
            self.retain_context(self.devices.bound())
            gpu.held_by_runtime = True
        return self.devices.current()
