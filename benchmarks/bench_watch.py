"""What watching adds to one call on the host, as a ratio to the baseline: x[i] on CPU tensors.

The driver's calls and the kernels are stubs, which take the simulator far longer than a driver.
"""

import ctypes
import statistics
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from time import perf_counter
from typing import Any, NamedTuple

from harness import NotMeasuredError, cell, in_child, quiet_shell, simulator_environment

CALLS, ROUNDS = 100, 41
SETUP = """\
import cupy as cp, torch, sample_kernels as kernels
cp.cuda.Stream().use(); torch.cuda.set_stream(torch.cuda.Stream())
table, at = torch.ones(9, 4), torch.zeros(2, dtype=torch.long)
x, i = table.cuda(), at.cuda()"""
BASELINE = "table[at]"
KERNEL, LAUNCH = "k = cp.RawKernel(kernels.noop().code, 'noop')", "k((1,), (1,), ())"
OPERATION = "x.index_select(0, i)"


class Row(NamedTuple):
    subject: str
    call: str
    goal: str
    spent: bool = False  # the cell's budget is used up first
    check: bool = False
    keep: bool = True


ROWS = [
    Row("a marked CuPy launch", LAUNCH, "3"),
    Row("one beyond the budget", LAUNCH, "1", spent=True),
    Row("a marked PyTorch operation, with no copy of its indices", OPERATION, "7", keep=False),
    Row("one with the copy", OPERATION, "9"),
    Row("one beyond the budget", OPERATION, "2.5", spent=True),
    Row("indexing CPU tensors", BASELINE, "nothing"),
    Row("another PyTorch operation", "x.view(-1)", "nothing"),
    Row("an operation under --check, with the copy left out", OPERATION, "none", check=True),
]


def stub_the_gpu() -> object:
    """Returns the registration of the stub for PyTorch's kernel, which must be kept."""
    import cupy
    import torch
    from cuda.bindings import driver

    done = driver.CUresult.CUDA_SUCCESS
    idle = done, driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def write(stream: int, address: int, value: int, flags: int) -> tuple[Any]:
        ctypes.c_uint32.from_address(address).value = value
        return (done,)

    driver.cuStreamWriteValue32, driver.cuStreamIsCapturing = write, lambda stream: idle
    driver.cuThreadExchangeStreamCaptureMode = lambda mode: (done, mode)
    context = driver.cuCtxGetCurrent()
    driver.cuCtxGetCurrent, driver.cuMemcpyDtoHAsync = lambda: context, lambda *_: (done,)
    cupy.cuda.runtime.getDevice = int
    copied = torch.zeros(2, dtype=torch.long)
    torch.Tensor.to = lambda *_, **__: copied.clone()  # the wait of --check
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("index_select", lambda x, dim, index: x, "CUDA")
    return library


def quickest(statement: str, variables: dict[str, Any]) -> Callable[[], float]:
    """Returns a function that gives the statement's lowest time, which other load cannot raise."""
    source = f"""def run():
        best = 1.0
        for _ in range({CALLS}):
            start = clock(); {statement}; best = min(best, clock() - start)
        return best"""
    exec(source, variables)
    return variables.pop("run")


def time_rows() -> dict[str, list[list[tuple[float, float]]]]:
    """Returns each row's times with and without gpumagic, each beside the baseline's."""
    from gpumagic.session import session
    from gpumagic.watching import budget
    from testbed import machine

    found: dict[str, Any] = {state: [[] for _ in ROWS] for state in ("load", "unload")}
    with quiet_shell() as shell:
        variables = shell.user_ns
        variables.update(clock=perf_counter, quickest=quickest)
        cell(shell, SETUP)()
        variables["_stub"] = stub_the_gpu()
        machine.call = lambda name, body: None if "Launch" in name else body()
        for state in ["load", "unload"] * ROUNDS:
            cell(shell, f"%{state}_ext gpumagic\n{KERNEL}")()
            for row, times in zip(ROWS, found[state], strict=True):
                budget.EXACT_CALLS = 1 if row.spent else 1000
                session.keep_indices = row.keep
                timers = [f"quickest({each!r}, globals())()" for each in (row.call, BASELINE)]
                header = "%%device 0 --check\n" * (row.check and state == "load")
                cell(shell, f"{header}took = {', '.join(timers)}")()
                times.append(variables["took"])
    return found


def measure() -> Iterator[str]:
    if missing := [name for name in ("cupy", "torch") if not find_spec(name)]:
        raise NotMeasuredError(f"{' and '.join(missing)} must be installed")
    found = in_child(time_rows, env=simulator_environment(1))
    plain = [baseline for times in found["unload"] for _, baseline in times]
    baseline = statistics.quantiles(plain, n=10)[0]
    yield f"the baseline: {baseline * 1e6:.1f} µs"
    for row, *both in zip(ROWS, found["load"], found["unload"], strict=True):
        # The machine's speed drifts, so only its best tenth is compared.
        loaded, alone = (statistics.quantiles([t for t, _ in each], n=10)[0] for each in both)
        added = (loaded - alone) / baseline
        yield f"{row.subject}: {added:+.1f} baselines, to {alone * 1e6:.0f} µs. Goal: {row.goal}"
