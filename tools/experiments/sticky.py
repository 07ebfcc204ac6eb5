"""Which of the driver's calls still work after a fatal fault."""

import itertools
import time
from collections.abc import Iterator

from . import driver
from .driver import FAULTS, Gpu, Mark, attempt
from .markdown import heading, row
from .processes import fresh, require
from .settings import some


def trial(fault: str, synchronize: bool) -> Iterator[tuple[str, str]]:
    gpu = Gpu()
    stream, idle = driver.new_stream(), driver.new_stream(blocking=False)
    event, mark = driver.call("cuEventCreate", 0), Mark()
    driver.call("cuEventRecord", event, idle)
    driver.call("cuCtxSynchronize")
    relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    driver.launch(gpu.kernel(FAULTS[fault]), stream)
    if synchronize:
        attempt("cuCtxSynchronize")
    else:
        time.sleep(1)
    # Queries come late, since one may be what makes the driver notice the fault.
    calls: list[tuple[str, str, tuple[object, ...]]] = [
        ("cuDevicePrimaryCtxRetain", "", (gpu.device,)),
        ("cuDevicePrimaryCtxGetState", "", (gpu.device,)),
        ("cuCtxGetCurrent", "", ()),
        ("cuCtxSetCurrent", " of the current context", (gpu.context,)),
        ("cuCtxGetDevice", "", ()),
        ("cuThreadExchangeStreamCaptureMode", "", (relaxed,)),
        ("cuStreamIsCapturing", "", (idle,)),
        ("cuStreamQuery", " of an idle stream", (idle,)),
        ("cuEventQuery", " of a finished event", (event,)),
        ("cuStreamWriteValue32", "", (idle, mark.address, 1, 0)),
        ("cuCtxSynchronize", "", ()),
        ("cuCtxPushCurrent", "", (gpu.context,)),
        ("cuCtxPopCurrent", "", ()),
        ("cuCtxSetCurrent", " of none", (0,)),
        ("cuCtxSetCurrent", " of the context again", (gpu.context,)),
    ]
    for function, detail, args in calls:
        yield f"`{function}`{detail}", attempt(function, *args)


def calls_after_a_fault() -> Iterator[str]:
    """Which calls return the sticky error?

    Each column is one process, which makes the calls from top to bottom.
    """
    require("cuda.bindings")
    cases = some(itertools.product(("bad store", "assert"), (True, False)))
    outcomes = {
        f"{fault}, {'after a synchronize' if waits else '1 s later'}": fresh(trial, fault, waits)
        for fault, waits in cases
    }
    columns = [dict(outcome.values) for outcome in outcomes.values()]
    yield heading("Call", *outcomes)
    for name in max(columns, key=len):
        yield row(name, *(column.get(name, "not reached") for column in columns))
    for title, outcome in outcomes.items():
        if outcome.problem:
            yield outcome.judge(f"\n{title}: {outcome.problem}")
