"""The check's step that runs an instrumented kernel, as --check does."""

import array
from dataclasses import dataclass

from ..backends.cuda import driver
from ..checks import instrumented
from ..core.stream import Stream
from ..libraries.substitution import CompiledKernel, Handles, KernelArray, Program
from ..ptx import Pointer
from .verdicts import FAILED, PASSED, Result

_NAME, _THREADS, _SIZE, _ITEM = "overrun", 64, 40, 4


@dataclass
class _Overrun(CompiledKernel):
    text: str = ""
    module: int = 0

    def program(self) -> Program:
        return Program(self.text, _NAME)

    def original(self) -> Handles:
        function = driver.call("cuModuleGetFunction", self.module, _NAME.encode())
        return Handles(self.module, int(function))


def attempt(text: str, module: int, stream: Stream) -> Result:
    """Launches more threads than an array has elements. The memory behind it is ours too."""
    values = array.array("I", [0] * _THREADS)
    address = int(driver.call("cuMemAlloc", _THREADS * _ITEM))
    driver.call("cuMemsetD8Async", address, 0, _THREADS * _ITEM, stream.handle)
    bounds = range(address, address + _SIZE * _ITEM)
    kernel = _Overrun(
        name=_NAME,
        key=_NAME,
        arrays=[KernelArray(Pointer(0), "x", address, bounds, _SIZE, _ITEM)],
        trusted=[],
        grid=(1, 1, 1),
        block=(_THREADS, 1, 1),
        text=text,
        module=module,
    )
    gpu = stream.device.ordinal
    copy = instrumented.plan_of(kernel, gpu).take(kernel)
    copy.prepare(kernel, stream)
    argument = array.array("Q", [address])
    places = array.array("Q", [argument.buffer_info()[0]])
    sizes = 1, 1, 1, _THREADS, 1, 1, 0
    driver.call(
        "cuLaunchKernel", copy.launchable, *sizes, stream.handle, places.buffer_info()[0], 0
    )
    driver.call("cuMemcpyDtoHAsync", values, address, _THREADS * _ITEM, stream.handle)
    fault = copy.plan.code.fault(copy.read(stream))
    if list(values) != [1] * _SIZE + [0] * (_THREADS - _SIZE):
        return FAILED, "an instrumented kernel did not make just its valid writes"
    if not fault or (fault.thread, fault.threads, fault.value) != (
        _SIZE,
        _THREADS - _SIZE,
        bounds.stop,
    ):
        return FAILED, "an instrumented kernel did not record its overrun rightly"
    return PASSED, "an instrumented kernel skipped its overrun and named the thread, and CUDA lives"
