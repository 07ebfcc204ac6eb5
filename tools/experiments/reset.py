"""What outlives a reset of the primary context, which is what `numba.cuda.close()` does."""

import ctypes
from collections.abc import Iterator

from . import driver
from .driver import Gpu, Mark, attempt
from .markdown import Failure, heading, row, yes_or_no
from .processes import fresh, require, side_by_side
from .settings import some
from .variants import PLAIN, VARIANTS, Shell

# A call on a dead handle may crash, so each gets a process of its own.
SURVIVORS = {
    "context": "the context's handle and its id",
    "page": "a registered page of host memory",
    "stream": "a stream",
    "event": "an event",
}
# Numba does not load a kernel again after a reset, so each cell makes its own.
LAUNCH = """\
import numpy as np
from numba import cuda
@cuda.jit
def increment(x):
    x[0] += 1
x = cuda.to_device(np.ones(1))
increment[1, 1](x)
result = float(x.copy_to_host()[0])
del x, increment
"""


def _id_of(context: object) -> str:
    failed, number = driver.api().cuCtxGetId(context)
    return "unknown" if int(failed) else str(number)


def handles_trial(kind: str) -> Iterator[str]:
    """Yields "reset", and then what the driver says of one thing that is older than the reset."""
    old = Gpu()
    old_id, stream, mark = _id_of(old.context), driver.new_stream(), Mark()
    event = driver.call("cuEventCreate", 0)
    driver.call("cuDevicePrimaryCtxReset", old.device)
    context = driver.call("cuDevicePrimaryCtxRetain", old.device)
    driver.call("cuCtxSetCurrent", context)
    yield "reset"
    if kind == "context":
        yield f"the same handle: {yes_or_no(int(context) == int(old.context))}"
        yield f"its id was {old_id}, and is {_id_of(context)}"
    elif kind == "page":
        yield f"the host reads {ctypes.c_uint32.from_address(mark.host).value}"
        yield f"`cuMemHostGetDevicePointer`: {attempt('cuMemHostGetDevicePointer', mark.host, 0)}"
        yield f"queueing a mark there: {mark.queue(driver.new_stream())}"
        yield f"the synchronize: {attempt('cuCtxSynchronize')}"
        yield f"it arrived: {yes_or_no(mark.arrived)}"
    else:
        function, handle = (
            ("cuStreamQuery", stream) if kind == "stream" else ("cuEventQuery", event)
        )
        yield f"`{function}`: {attempt(function, handle)}"


def numba_trial(variant: str) -> Iterator[str]:
    """Yields whether a launch computes the right number before the reset, and then after it."""
    shell = Shell(variant)
    # cuda.core keeps the context's handle, and would not retain it again.
    reopen = "from cuda.bindings import driver\ndriver.cuDevicePrimaryCtxRetain(0)"
    for ending in (f"cuda.close()\n{reopen}", "cuda.synchronize()"):
        shell.run(shell.with_header(LAUNCH))
        yield "right" if shell.variables.pop("result") == 2 else "wrong"
        shell.run(ending)


def survivors() -> Iterator[str]:
    """What survives `numba.cuda.close()`?

    The first table asks the driver about things that are older than a reset, where a crash is an
    answer too. In the second, a cell launches a Numba kernel before the reset and after it.
    """
    require("cuda.bindings")
    yield heading("Made before the reset", "After it")
    for kind, outcome in side_by_side(lambda kind: fresh(handles_trial, kind), some(SURVIVORS)):
        answers = [*outcome.values[1:], *filter(None, [outcome.problem])]
        text = row(SURVIVORS[kind], "; ".join(answers))
        yield text if outcome.values else outcome.judge(text)
    yield ""
    require("numba_cuda", "IPython")
    yield heading("Variant", "Before", "After")
    for variant, outcome in side_by_side(
        lambda variant: fresh(numba_trial, variant),
        some([PLAIN, "loaded, no header", *(v for v in VARIANTS if VARIANTS[v].header)]),
    ):
        yield Failure(outcome.row(variant)) if "wrong" in outcome.values else outcome.row(variant)
