"""The check's steps, which run in child processes and need no array library."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..backends.cuda import contexts, driver, inventory
from ..backends.cuda.backend import backend
from ..core.device import Device
from ..core.errors import LaunchError
from ..core.guards import StreamGuard
from ..faults.history import last_error
from ..marks.sites import Site
from ..runtime.block import device as guard
from ..runtime.launching import launch
from ..runtime.request import Request
from ..runtime.scope import Scope
from ..runtime.streams import current_stream, stream
from . import inside
from .verdicts import FAILED, LIMITED, NOT_TRIED, PASSED, PREFIX, STEPS, Result

_MPS_ENABLED = 133  # a CUdevice_attribute, since CUDA 12.3
_LATE_MARK_SECONDS = 0.2

_LATE_MARK = FAILED, "a mark from behind the fault arrived"
_UNDER_MPS = NOT_TRIED, "under MPS, a fault would end other processes' work too"


class _Fault(NamedTuple):
    what: str
    kernel: str
    stream: str = "first"


_FAULTS = {
    "fault": _Fault("illegal access", "fault_700"),
    "default stream": _Fault("illegal access", "fault_700", "default"),
    "assert": _Fault("failed assert", "fault_710"),
    "trap": _Fault("trap", "fault_719"),
}


class _Kernel:
    """A kernel, which launches one thread on the current stream."""

    def __init__(self, module: object, name: str) -> None:
        self.__name__ = name
        self._function = driver.call("cuModuleGetFunction", module, name.encode())

    def __call__(self) -> None:
        handle = current_stream().handle
        driver.call("cuLaunchKernel", self._function, 1, 1, 1, 1, 1, 1, 0, handle, 0, 0)


class _Steps:
    def __init__(self, gpu: Device, fault: _Fault) -> None:
        self.gpu = gpu
        self._fault = fault
        text = Path(__file__).with_name("kernels.ptx").read_bytes()
        contexts.make_current(contexts.primary(gpu.ordinal))
        module = driver.call("cuModuleLoadData", text + b"\0")
        self._text, self._module = text.decode(), int(module)
        self.long = _Kernel(module, "spin_300")
        self.short = _Kernel(module, "spin_0")
        self.faulty = _Kernel(module, fault.kernel)
        self.first, self.second = stream("first", gpu), stream("second", gpu)

    def guards(self) -> Result:
        def state() -> tuple[int, int]:
            return contexts.current(), current_stream(self.gpu).handle

        context = contexts.primary(self.gpu.ordinal)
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
        for queue, kernel in ((self.first, self.long), (self.second, self.short)):
            with StreamGuard(queue):
                launch(kernel)
            ends.append(backend.record(queue, timed=True))
            queue.query()  # Windows holds launches back until it is asked
        self.second.synchronize()
        self.first.synchronize()
        if ends[1].seconds_since(start) >= ends[0].seconds_since(start):
            return FAILED, "a short kernel waited for a long one on another stream"
        return PASSED, "a short kernel overtook a long one on another stream"

    def inside(self) -> Result:
        return inside.attempt(self._text, self._module, self.first)

    def fault(self, stepping: bool = False) -> Iterator[Result]:
        """The results of three steps: the fault, the marks and the report."""
        if _shared_through_mps(self.gpu):
            yield _UNDER_MPS
            yield from [(NOT_TRIED, "it needs the fault")] * 2
            return
        queue = stream(self._fault.stream, self.gpu)
        earlier, later = backend.open_counter(queue), backend.open_counter(queue)
        marks = not stepping and earlier.write(1) and later.write(1)
        queue.synchronize()
        both_queued, code = False, None
        try:
            with Scope(Request((self.gpu,), (queue,), step=not marks), Site(None, __file__)):
                launch(self.long)  # holds the fault back until the rest is queued
                earlier.write(2)
                launch(self.faulty)
                both_queued = later.write(2)
                launch(self.short)
        except LaunchError as error:
            code = error.code
            if not error.sticky:
                raise
        if code is None:
            yield FAILED, f"a deliberate {self._fault.what} raised no error"
            return
        yield PASSED, f"a deliberate {self._fault.what} raised error {code}"
        if marks:
            time.sleep(_LATE_MARK_SECONDS)
            yield _judge_marks(earlier.read(), later.read(), both_queued)
        else:
            yield NOT_TRIED, "this driver cannot write marks, so only --step names a launch"
        named, how = _named_kernel(), "" if marks else ", with --step"
        if named == self.faulty.__name__:
            yield PASSED, f"it names the right launch of three, {named}{how}"
        else:
            yield FAILED, f"it names {named or 'no kernel'}, and not {self.faulty.__name__}{how}"


def _named_kernel() -> str | None:
    record = last_error()
    return record.kernel if record else None


def _judge_marks(earlier: int, later: int, both_queued: bool) -> Result:
    if earlier != 2 or later == 0:
        return FAILED, "a mark from before the fault was lost"
    if later != 1:
        return _LATE_MARK
    if not both_queued:
        return NOT_TRIED, "the earlier mark survived, but the fault struck before the later one"
    return PASSED, "they survive: the earlier one is readable, and the later one never arrived"


def _shared_through_mps(gpu: Device) -> bool:
    attribute = driver.api().CUdevice_attribute(_MPS_ENABLED)
    refused, enabled = driver.attempt("cuDeviceGetAttribute", attribute, gpu.ordinal)
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    return bool(not refused and enabled) or os.path.exists(pipes / "control")


def _first_results(ordinal: int) -> Iterator[Result]:
    """Runs each of STEPS, and yields its result."""
    steps = _Steps(backend.require(ordinal), _FAULTS["fault"])
    inventory.refresh()
    yield PASSED, f"loaded its kernels on {inventory.name_of(ordinal) or 'the GPU'}"
    yield steps.guards()
    yield steps.overlap()
    yield steps.inside()
    yield from steps.fault()


def _one_result(ordinal: int, step: str, stepping: bool) -> Iterator[Result]:
    """Runs one further fault, and yields one verdict on it, its marks and its report."""
    fault, *rest = _Steps(backend.require(ordinal), _FAULTS[step]).fault(stepping)
    if fault[0] != PASSED:
        yield fault
        return
    marks, report = rest
    # A report that blames an innocent launch is a failure, whatever the marks did.
    if step == "assert" and marks == _LATE_MARK and _named_kernel() in (None, _FAULTS[step].kernel):
        yield LIMITED, "marks do not stop at an assert on this driver"
        return
    if marks[0] == PASSED:
        marks = PASSED, "the marks stopped at it"
    verdicts = {report[0]} if stepping else {marks[0], report[0]}
    worst = next(each for each in (FAILED, NOT_TRIED, PASSED) if each in verdicts)
    parts = [fault[1], *([] if stepping else [marks[1]]), report[1].replace("it", "the report", 1)]
    yield worst, "; ".join(parts)


def _until_error(results: Iterator[Result]) -> Iterator[Result]:
    try:
        yield from results
    except Exception as error:
        yield FAILED, str(error).partition("\n")[0] or type(error).__name__


def main(ordinal: int, only: str = "", stepping: bool = False) -> None:
    """Prints the results of STEPS, or else of one further fault."""
    results = _one_result(ordinal, only, stepping) if only else _first_results(ordinal)
    for step, result in zip([only] if only else STEPS, _until_error(results), strict=False):
        print(f"\n{PREFIX}{json.dumps([step, *result])}", flush=True)
