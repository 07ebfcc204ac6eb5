"""Whether marks behave as gpumagic's reports assume."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from . import driver
from .driver import FAULTS, LEGACY, Gpu, Mark
from .markdown import heading, milliseconds, yes_or_no
from .processes import fresh, require
from .settings import some

# Blocks and threads. The large grid is more than any GPU runs at once.
GRIDS = {"1": (1, 1), "4096 x 256": (4096, 256)}
MARK_STREAMS = {
    "early": "the proxy stream, made before the launch",
    "late": "the proxy stream, made after the launch",
    "control": "a non-blocking stream, which should not wait",
}


def _prove_marks(stream: Any) -> None:
    """Without this, a driver that writes no marks would seem to drop the right ones."""
    mark = Mark()
    status = mark.queue(stream)
    driver.call("cuCtxSynchronize")
    if not mark.arrived:
        raise driver.DriverError(f"a mark did not arrive even with no fault; queueing: {status}")


def fault_trial(fault: str, stream: str, grid: str) -> Iterator[str]:
    gpu = Gpu()
    marked = driver.new_stream()
    working = marked if stream == "named" else LEGACY
    # A first assert may make the driver grow the threads' stacks, and wait for the spin to do so.
    gpu.warm("passing_assert", working)
    spin, faulty = gpu.kernel("spin_300"), gpu.kernel(FAULTS[fault])
    _prove_marks(marked)
    marks = Mark(), Mark()

    def arrived() -> str:
        return " and ".join(str(n) for n, mark in enumerate(marks, 1) if mark.arrived) or "none"

    driver.launch(spin, working)
    statuses = [marks[0].queue(marked)]
    driver.launch(faulty, working, *GRIDS[grid])
    statuses.append(marks[1].queue(marked))
    in_time = not marks[0].arrived
    yield yes_or_no(in_time) if set(statuses) == {"ok"} else f"no: {', '.join(statuses)}"
    time.sleep(1)
    yield arrived()
    yield driver.attempt("cuCtxSynchronize")
    time.sleep(0.05)
    yield arrived()


def behind_a_fault() -> Iterator[str]:
    """Are the marks behind a fault dropped, and the earlier ones readable?

    Each row queues a 300 ms spin, mark 1, the fault and mark 2. For the default stream the marks go
    on the proxy stream. A report can name the line where only mark 1 arrives.
    """
    require("cuda.bindings")
    yield heading(
        *("Fault", "Stream", "Threads", "All queued during the spin"),
        *("Marks after 1 s, with no CUDA call", "Synchronize", "Marks after it"),
    )
    for grid, stream, fault in some(itertools.product(GRIDS, ("named", "default"), FAULTS)):
        yield fresh(fault_trial, fault, stream, grid, seconds=20).row(fault, stream, grid)


def proxy_stream_trial(kind: str) -> Iterator[str]:
    spin, mark = Gpu().warm("spin_300", LEGACY), Mark()
    _prove_marks(LEGACY)
    stream = None if kind == "late" else driver.new_stream(blocking=kind == "early")
    start = time.perf_counter()
    driver.launch(spin, LEGACY)
    yield mark.queue(driver.new_stream() if stream is None else stream)
    yield milliseconds(time.perf_counter() - start)
    while not mark.arrived and time.perf_counter() < start + 1:
        time.sleep(0.001)
    yield milliseconds(time.perf_counter() - start) if mark.arrived else "not within 1 s"
    driver.call("cuCtxSynchronize")
    yield yes_or_no(mark.arrived)


def on_the_proxy_stream() -> Iterator[str]:
    """Does a mark on the proxy stream wait for the legacy stream?

    The legacy stream spins for 300 ms. Times count from that launch, and the host makes no CUDA
    call while it looks for the mark.
    """
    require("cuda.bindings")
    yield heading("Mark on", "Queueing", "Queued at", "Arrived at", "There after a synchronize")
    for kind in some(MARK_STREAMS):
        yield fresh(proxy_stream_trial, kind).row(MARK_STREAMS[kind])
