"""Instrumented kernels: whether they work, and what they cost beside compute-sanitizer."""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter

from . import commands, samples, settings
from .markdown import Failure, heading, milliseconds, row
from .processes import Outcome, fresh, require
from .settings import some

TEST_FILES = [
    "test_inside.py",
    "test_inside_silent.py",
    "test_inside_numba.py",
    "test_inside_triton_torch.py",
    "test_races.py",
    "test_races_property.py",
    "test_races_switches.py",
]
# Each kernel's size, and its grid and block for that size.
LAUNCHES: dict[str, tuple[int, Callable[[int], tuple[tuple[int, ...], ...]]]] = {
    "product": (2048, lambda n: ((n // 16, n // 16), (16, 16))),
    "reduction": (2**26, lambda n: ((n // 256,), (256,))),
    "stencil": (2**26, lambda n: ((n // 256,), (256,))),
    "histogram": (2**24, lambda n: ((max(1, n // 2**14),), (256,))),
    "softmax": (8192, lambda n: ((n,), (32,))),
}
_ENDLESS = 'extern "C" __global__ void endless(volatile int* x) { while (!x[0]); }'


def timing_trial(switch: str = "") -> Iterator[tuple[str, float]]:
    """Yields each kernel's name, and the median seconds of a launch and its wait."""
    gpumagic = importlib.import_module("gpumagic")
    if switch:
        gpumagic.watch(**{switch: True})
    sys.path.append(str(settings.ROOT / "tests" / "support"))
    cupy, kernels = map(importlib.import_module, ("cupy", "typical_cupy"))
    for name in some(LAUNCHES):
        n, sizes = LAUNCHES[name]
        square = name in ("product", "softmax")
        if settings.current().quick:
            n = 32 if square else 256
        launch = kernels.launcher(name, False, *sizes(n))
        arrays = [
            cupy.full(n * n if square else n, 0.5, "f") for _ in range(2 + (name == "product"))
        ]
        arrays[-1] = cupy.zeros(10, "i") if name == "histogram" else arrays[-1]
        seconds = []
        for _ in range(4):
            start = perf_counter()
            launch(*arrays, n=n)
            cupy.cuda.Device().synchronize()
            seconds.append(perf_counter() - start)
        yield name, median(seconds[1:])


def interrupt_trial() -> Iterator[str]:
    """Yields what Ctrl-C says of an endless kernel that fills the GPU, and whether CUDA lives."""
    importlib.import_module("gpumagic").watch(check=True)
    cupy = importlib.import_module("cupy")
    kernel, x = cupy.RawKernel(_ENDLESS, "endless"), cupy.ones(1, "i")
    sizes = (8 if settings.current().quick else 10_000,), (256,)
    kernel(*sizes, (x,))
    x.fill(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        kernel(*sizes, (x,))
    except KeyboardInterrupt as interrupt:
        yield str(interrupt).partition("\n")[0]
    yield f"afterwards x + 1 is {(x + 1).item()}"


def _compared(plain: Outcome, switch: str, tool: str) -> Iterator[str]:
    """Yields a table of a switch's times, beside those of the sanitizer's tool for that job."""
    outcomes = [fresh(timing_trial, switch)]
    if sanitizer := samples.tool("compute-sanitizer"):
        outcomes.append(fresh(timing_trial, under=[sanitizer, "--tool", tool]))
    unchecked = dict(plain.values)
    checked, sanitized, *_ = *(dict(each.values) for each in outcomes), {}
    flag = f"`--{switch}`"
    yield heading("Kernel", "Plain", flag, "Against plain", tool, f"Against {flag}")
    for name in filter(unchecked.get, checked):
        own, ours, theirs = unchecked[name], checked[name], sanitized.get(name)
        other = [milliseconds(theirs), f"{theirs / ours:.1f}x"] if theirs else ["not run", ""]
        yield row(name, milliseconds(own), milliseconds(ours), f"{ours / own:.2f}x", *other)
    for outcome in (plain, *outcomes):
        if outcome.problem:
            yield outcome.judge(f"\nA trial {outcome.problem}")


def of_copies() -> Iterator[str]:
    """Do instrumented kernels work, and what do they cost?

    The goals for --check are under 2 times the kernel's own time, and 10 times less than
    compute-sanitizer's memcheck. That for --races is to be faster than its racecheck. The tests try
    right numbers, bad accesses, asserts, large blocks, module variables and races.
    """
    require("cupy", "cuda.bindings", "IPython")
    plain = fresh(timing_trial)
    yield from _compared(plain, "check", "memcheck")
    yield from _compared(plain, "races", "racecheck")
    stopped = fresh(interrupt_trial)
    text = f"\nCtrl-C on a full GPU: {'; '.join([*stopped.values, stopped.problem]).strip('; ')}\n"
    yield stopped.judge(text) if "stopped in a loop" in text else Failure(text)
    if not settings.current().quick:
        yield from commands.run_tests(TEST_FILES)
