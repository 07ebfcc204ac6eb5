"""The check's steps, which run in the child process and need no array library."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ..backends import contexts, driver, inventory
from ..backends.cuda import backend
from ..core.device import Device
from ..core.errors import LaunchError
from ..core.guards import StreamGuard
from ..faults.history import last_error
from ..faults.sites import Site
from ..runtime.block import device as guard
from ..runtime.launching import launch
from ..runtime.request import Request
from ..runtime.scope import Scope
from ..runtime.streams import current_stream, stream
from .trial import FAILED, NOT_TRIED, PASSED, PREFIX, STEPS

_ILLEGAL_ADDRESS = 700
_MPS_ENABLED = 133  # a CUdevice_attribute, since CUDA 12.3
_LATE_MARK_SECONDS = 0.2

Result = tuple[str, str]


class _Kernel:
    """Launches one thread on the current stream."""

    def __init__(self, module: object, name: str) -> None:
        self.__name__ = name
        self._function = driver.call("cuModuleGetFunction", module, name.encode())

    def __call__(self) -> None:
        handle = current_stream().handle
        driver.call("cuLaunchKernel", self._function, 1, 1, 1, 1, 1, 1, 0, handle, 0, 0)


class _Steps:
    def __init__(self, gpu: Device) -> None:
        self.gpu = gpu
        text = Path(__file__).with_name("kernels.ptx").read_bytes()
        with contexts.bound(gpu.ordinal):
            module = driver.call("cuModuleLoadData", text + b"\0")
            self.long = _Kernel(module, "spin_300")
            self.short = _Kernel(module, "spin_0")
            self.illegal = _Kernel(module, "fault_700")
        self.first, self.second = stream("first", gpu), stream("second", gpu)

    def guards(self) -> Result:
        def state() -> tuple[int, int]:
            return contexts.current(), current_stream(self.gpu).handle

        context = contexts.primary(self.gpu.ordinal)
        contexts.make_current(context)
        outside = state()
        with guard(self.gpu, stream=self.first):
            launch(self.short)
            with contextlib.suppress(ZeroDivisionError), guard(self.gpu, stream=self.second):
                if state() != (context, self.second.handle):
                    return FAILED, "a guard did not set its device and stream"
                contexts.make_current(0)
                raise ZeroDivisionError
            if state() != (context, self.first.handle):
                return FAILED, "an exception left the inner guard's device or stream behind"
        if state() != outside:
            return FAILED, "the device or stream was not put back"
        return PASSED, "context and stream were set and put back, after an exception too"

    def overlap(self) -> Result:
        start = backend.record(self.first, timed=True)
        ends = []
        for lane, kernel in ((self.first, self.long), (self.second, self.short)):
            with StreamGuard(lane):
                launch(kernel)
            ends.append(backend.record(lane, timed=True))
            lane.query()  # Windows holds launches back until it is asked
        self.second.synchronize()
        self.first.synchronize()
        if ends[1].seconds_since(start) >= ends[0].seconds_since(start):
            return FAILED, "a short kernel waited for a long one on another stream"
        return PASSED, "a short kernel overtook a long one on another stream"

    def fault(self) -> Iterator[Result]:
        """The results of three steps: the fault, the marks and the report."""
        if _shared_through_mps(self.gpu):
            yield NOT_TRIED, "under MPS, a fault would end other processes' work too"
            yield from [(NOT_TRIED, "it needs the fault")] * 2
            return
        earlier, later = backend.open_counter(self.first), backend.open_counter(self.first)
        marks = earlier.write(1) and later.write(1)
        self.first.synchronize()
        request = Request((self.gpu,), (self.first,), step=not marks)
        both_queued, code = False, None
        try:
            with Scope(request, Site(None, __file__)):
                launch(self.long)  # holds the fault back until the rest is queued
                earlier.write(2)
                launch(self.illegal)
                both_queued = later.write(2)
                launch(self.short)
        except LaunchError as error:
            code = error.code
            if code != _ILLEGAL_ADDRESS:
                raise
        if code is None:
            yield FAILED, "an illegal access raised no error"
            return
        yield PASSED, f"a deliberate illegal access raised error {code}"
        if marks:
            time.sleep(_LATE_MARK_SECONDS)
            yield _judge_marks(earlier.read(), later.read(), both_queued)
        else:
            yield NOT_TRIED, "this driver cannot write marks, so only --step names a launch"
        record = last_error()
        named, how = record and record.kernel, "" if marks else ", with --step"
        if named == self.illegal.__name__:
            yield PASSED, f"it names the right launch of three, {named}{how}"
        else:
            yield FAILED, f"it names {named or 'no kernel'}, and not {self.illegal.__name__}{how}"


def _judge_marks(earlier: int, later: int, both_queued: bool) -> Result:
    if earlier != 2 or later == 0:
        return FAILED, "a mark from before the fault was lost"
    if later != 1:
        return FAILED, "a mark from behind the fault arrived"
    if not both_queued:
        return NOT_TRIED, "the earlier mark survived, but the fault struck before the later one"
    return PASSED, "they survive: the earlier one is readable, and the later one never arrived"


def _shared_through_mps(gpu: Device) -> bool:
    attribute = driver.api().CUdevice_attribute(_MPS_ENABLED)
    refused, enabled = driver.attempt("cuDeviceGetAttribute", attribute, gpu.ordinal)
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    return bool(not refused and enabled) or os.path.exists(pipes / "control")


def _results(ordinal: int) -> Iterator[Result]:
    """One for each of STEPS, until a step raises."""
    try:
        steps = _Steps(backend.require(ordinal))
        inventory.refresh()
        yield PASSED, f"loaded three kernels on {inventory.name_of(ordinal) or 'the GPU'}"
        yield steps.guards()
        yield steps.overlap()
        yield from steps.fault()
    except Exception as error:
        yield FAILED, str(error).partition("\n")[0] or type(error).__name__


def main(ordinal: int) -> None:
    for step, result in zip(STEPS, _results(ordinal), strict=False):
        print(f"\n{PREFIX}{json.dumps([step, *result])}", flush=True)
