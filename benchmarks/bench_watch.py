"""What watching adds to one call on the host, on the stand-in and apart from the driver's time."""

import ctypes
from collections.abc import Iterator
from importlib.util import find_spec
from time import perf_counter
from typing import Any

from comparison import Comparison
from harness import NotMeasuredError, cell, in_child, quiet_shell, stand_in_environment

CALLS, ROUNDS = 300, 25
SETUPS = {
    "cupy": "import cupy as cp, sample_kernels as kernels\ncp.cuda.Stream().use()\nx = cp.zeros(4)",
    "torch": "import gpumagic, torch\ntorch.cuda.set_stream(torch.cuda.Stream())\n"
    "host = torch.ones(9, 4), torch.zeros(2, dtype=torch.long)\nx, i = (t.cuda() for t in host)",
}
KERNEL = "k = cp.RawKernel(kernels.noop().code, 'noop')", "k((1,), (1,), ())"
SPEND = "for _ in range(1000): "
CHECK = "if 'gpumagic' in get_ipython().extension_manager.loaded: gpumagic.watch(check=True)"
# The subject, what runs first, the call that is timed, and the goal.
ROWS = {
    "cupy": [
        ("a marked CuPy launch", *KERNEL, "20 µs more at most"),
        (
            "one beyond the budget",
            f"{KERNEL[0]}\n{SPEND}{KERNEL[1]}",
            KERNEL[1],
            "3 µs more at most",
        ),
        ("another CuPy operation", "", "x + x", "nothing"),
    ],
    "torch": [
        ("a marked PyTorch operation", "", "x.index_select(0, i)", "20 µs more at most"),
        ("one beyond the budget", f"{SPEND}x[i]", "x.index_select(0, i)", "10 µs more at most"),
        ("one on CPU tensors", "", "host[0].index_select(0, host[1])", "7 µs more at most"),
        ("a marked embedding, which calls that one", "", "torch.embedding(x, i)", ""),
        ("an embedding on CPU tensors", "", "torch.embedding(*host)", ""),
        (
            "one under --check, with the copy left out",
            CHECK,
            "x.index_select(0, i)",
            "60 µs more at most",
        ),
        ("another PyTorch operation", "", "host[0].neg()", "nothing"),
    ],
}


def stub_the_driver(library: str) -> None:
    """The calls that watching adds, which take the stand-in far longer than a driver."""
    import cupy
    from cuda.bindings import driver

    done = driver.CUresult.CUDA_SUCCESS
    idle = done, driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def write(stream: int, address: int, value: int, flags: int) -> tuple[Any]:
        ctypes.c_uint32.from_address(address).value = value
        return (done,)

    driver.cuStreamWriteValue32, driver.cuStreamIsCapturing = write, lambda stream: idle
    cupy.cuda.runtime.getDevice = int
    driver.cuThreadExchangeStreamCaptureMode = lambda mode: (done, mode)
    if library == "torch":
        import torch

        copied = torch.zeros(2, dtype=torch.long)
        torch.Tensor.to = lambda *_, **__: copied.clone()  # the wait of --check


def time_rows(library: str) -> list[dict[str, list[float]]]:
    from stand_in import machine

    stub_the_driver(library)
    machine.launch = lambda *_, **__: None  # its own work would drown the difference
    found: list[dict[str, list[float]]] = [{"load": [], "unload": []} for _ in ROWS[library]]
    with quiet_shell() as shell:
        shell.user_ns.update(clock=perf_counter)
        cell(shell, SETUPS[library])()
        for state in ["load", "unload"] * ROUNDS:
            cell(shell, f"%{state}_ext gpumagic")()
            for times, (_, first, call, _) in zip(found, ROWS[library], strict=True):
                loop = f"for _ in range({CALLS}):\n  t = clock(); {call}; took.append(clock() - t)"
                cell(shell, f"{first}\ntook = []\n{loop}")()
                times[state].append(min(shell.user_ns["took"]))
    return found


def measure() -> Iterator[Comparison | str]:
    if not find_spec("cupy"):
        raise NotMeasuredError("CuPy is not installed")
    for library, rows in ROWS.items():
        if not find_spec(library):
            yield f"{library}: not measured, as it is not installed"
            continue
        found = in_child(time_rows, library, env=stand_in_environment(1))
        for (subject, *_, goal), times in zip(rows, found, strict=True):
            yield Comparison(subject, times["load"], "no gpumagic", times["unload"], goal)
