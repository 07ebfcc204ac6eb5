"""Saves what NVIDIA's tools, the driver and PyTorch write about a fault, word for word."""

import ctypes
import importlib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import driver
from .driver import FAULTS, Gpu, attempt
from .markdown import Failure, block, heading, row
from .processes import SkipError, ending, fresh, require, run, side_by_side
from .settings import link, sample, save, some

LIGHT_DUMP = (
    "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,skip_local_memory,"
    "skip_constbank_memory"
)
DEBUGGER_COMMANDS = ("info cuda kernels", "backtrace", "info line *$errorpc", "x/4i $pc")
OVERRUN = """\
extern "C" __global__ void overrun(float *x) {
    x[blockIdx.x * blockDim.x + threadIdx.x] = 1;
}
"""
# `bad` is a tensor that holds 0 and 10, and `x` has 2 rows and 10 columns.
TORCH_BUGS = {
    "embedding": "torch.nn.functional.embedding(bad, x.T.contiguous())",
    "label": "torch.nn.functional.cross_entropy(x, bad)",
    "index": "x[:, bad]",
    "gather": "x.gather(1, bad[:, None])",
    "scatter": "x.scatter(1, bad[:, None], 0.0)",
    "probability": "torch.nn.functional.binary_cross_entropy(x + 1, x)",
    "multinomial": "torch.multinomial(-x, 1)",
}
_LOG_BYTES = 25_600


def tool(name: str) -> str | None:
    """Looks on the PATH, in the toolkit, and in NVIDIA's wheels."""
    toolkits = os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"
    folders = [Path(toolkit, "bin") for toolkit in toolkits if toolkit]
    folders += [found for entry in sys.path for found in Path(entry).glob("nvidia/*/bin")]
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, folders)))


def fault_trial(fault: str) -> Iterator[str]:
    kernel = Gpu().kernel(FAULTS[fault])
    driver.launch(kernel, driver.new_stream())
    yield "launched"
    yield attempt("cuCtxSynchronize")


def _debug(dump: Path) -> str:
    if not (debugger := tool("cuda-gdb")):
        return "skipped: cuda-gdb is not installed"
    commands = [f"target cudacore {dump.name}", *DEBUGGER_COMMANDS]
    options = itertools.chain.from_iterable(("-ex", command) for command in commands)
    # It exits with the status of its last command, so only its text tells what it could read.
    outcome = run([debugger, "-nx", "-batch", *options], 20, folder=dump.parent)
    return f"{save(f'{dump.stem}-cuda-gdb.txt', outcome.printed)} {outcome.problem}"


def core_dumps() -> Iterator[str]:
    """Light GPU core dumps of kernels built with `-lineinfo`, and what cuda-gdb says of them."""
    require("cuda.bindings")
    shutil.copy(driver.SOURCE, sample(driver.SOURCE.name))
    yield heading("Fault", "Added flag", "Synchronize", "Process", "Output", "Dump", "cuda-gdb")
    cases = [(fault, "") for fault in ("bad store", "assert", "misaligned")]
    for fault, flag in some([*cases, ("bad store", "skip_abort"), ("assert", "skip_abort")]):
        dump = sample("-".join(filter(None, [FAULTS[fault], flag])) + ".nvcudmp")
        dump.unlink(missing_ok=True)
        env = {
            "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
            "CUDA_COREDUMP_FILE": str(dump),
            "CUDA_COREDUMP_GENERATION_FLAGS": f"{LIGHT_DUMP},{flag}".rstrip(","),
        }
        # The abort may leave a large core file of the host in its folder.
        with tempfile.TemporaryDirectory() as scratch:
            outcome = fresh(fault_trial, fault, env=env, folder=Path(scratch))
        if not outcome.values:
            yield outcome.row(fault, flag)
            continue
        cells = [
            outcome.values[1] if outcome.values[1:] else "did not return",
            outcome.problem if outcome.status is None else ending(outcome.status),
            save(f"{dump.stem}-output.txt", outcome.printed),
        ]
        if dump.exists():
            cells += [f"{link(dump)}, {dump.stat().st_size:,} bytes", _debug(dump)]
        else:
            cells += ["none was written", "skipped: there is no dump"]
        yield row(fault, flag, *cells)


def overrun_trial() -> Iterator[str]:
    cupy = importlib.import_module("cupy")
    # In a pool's block, the overrun would be no error.
    cupy.cuda.set_allocator(None)
    x = cupy.empty(62, "float32")
    cupy.RawKernel(OVERRUN, "overrun", options=("-lineinfo",))((2,), (32,), (x,))
    yield "launched"
    yield attempt("cuCtxSynchronize")


def sanitizer() -> Iterator[str]:
    """compute-sanitizer's text and XML for a CuPy kernel that writes past its array."""
    require("cupy", "cuda.bindings")
    if not (program := tool("compute-sanitizer")):
        raise SkipError("compute-sanitizer is not installed")
    save("overrun.cu", OVERRUN)
    for name, options in (("overrun.txt", ["--log-file"]), ("overrun.xml", ["--xml", "--save"])):
        path = sample(name)
        path.unlink(missing_ok=True)
        outcome = fresh(overrun_trial, under=[program, *options, str(path)])
        text = path.read_text(errors="replace") if path.exists() else ""
        if outcome.values and text:
            yield f"{link(path)}:\n{block(text, most=20)}"
        else:
            yield Failure(f"No {name}: the trial {outcome.problem or 'ran, but none was written'}")
            yield block(text + outcome.printed, most=20)


def torch_trial(bug: str) -> Iterator[str]:
    torch = importlib.import_module("torch")
    names = {"torch": torch, "x": torch.ones(2, 10).cuda(), "bad": torch.tensor([0, 10]).cuda()}
    try:
        exec(TORCH_BUGS[bug], names)
        torch.cuda.synchronize()
    except RuntimeError as error:
        print(f"{type(error).__name__}: {error}")
        yield f"{type(error).__name__}, with `error_code` {getattr(error, 'error_code', None)}"
    else:
        yield "nothing"


def torch_asserts() -> Iterator[str]:
    """The text of PyTorch's device asserts, and of the exceptions that follow them."""
    require("torch")
    for bug, outcome in side_by_side(lambda bug: fresh(torch_trial, bug), some(TORCH_BUGS)):
        if outcome.problem:
            yield outcome.judge(f"`{TORCH_BUGS[bug]}`: the trial {outcome.problem}\n")
            continue
        saved = save(f"torch-{bug}.txt", outcome.printed)
        yield f"`{TORCH_BUGS[bug]}` raised {outcome.values[0]} ({saved}):"
        yield block(outcome.printed, most=10)


def log_trial() -> Iterator[str]:
    if driver.call("cuDriverGetVersion") < 12090:
        raise SkipError("the driver's log needs a driver for CUDA 12.9")
    gpu, stream = Gpu(), driver.new_stream()
    attempt("cuLaunchKernel", gpu.kernel("noop"), 1, 1, 1, 2048, 1, 1, 0, stream, 0, 0)
    attempt("cuMemAlloc", 1 << 50)
    driver.launch(gpu.kernel(FAULTS["bad store"]), stream)
    attempt("cuCtxSynchronize")
    # Through ctypes, since only newer cuda-bindings have this call.
    text, size = ctypes.create_string_buffer(_LOG_BYTES), ctypes.c_size_t(_LOG_BYTES)
    if status := ctypes.CDLL("libcuda.so.1").cuLogsDumpToMemory(None, text, ctypes.byref(size), 0):
        raise driver.DriverError(f"cuLogsDumpToMemory returned {status}")
    yield text.value.decode(errors="replace")


def driver_log() -> Iterator[str]:
    """The driver's log after too large a block, too large an allocation, and a bad store."""
    require("cuda.bindings")
    outcome = fresh(log_trial)
    if outcome.problem and not outcome.failed:
        raise SkipError(outcome.problem.removeprefix("skipped: "))
    if outcome.failed:
        yield Failure(f"The trial {outcome.problem}")
    for text in outcome.values:
        yield f"{save('driver-log.txt', text)}:\n{block(text)}"
