"""Whether loading a kernel waits for the kernels that are running."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from . import driver
from .driver import Gpu
from .markdown import heading, milliseconds, row, yes_or_no
from .processes import fresh, require
from .settings import some


def _busy(stream: Any) -> bool:
    return driver.attempt("cuStreamQuery", stream) != "ok"


def trial() -> Iterator[list[str]]:
    gpu = Gpu()
    spinning, other = driver.new_stream(blocking=False), driver.new_stream(blocking=False)
    spin, used = gpu.kernel("spin_5000"), gpu.warm("noop", other)

    def from_new_module() -> Any:
        module = driver.call("cuModuleLoadData", gpu.image)
        return driver.call("cuModuleGetFunction", module, b"noop")

    def from_new_library() -> Any:
        library = driver.call("cuLibraryLoadData", gpu.image, None, None, 0, None, None, 0)
        return driver.call(
            "cuKernelGetFunction", driver.call("cuLibraryGetKernel", library, b"noop")
        )

    cases: dict[str, Callable[[], Any]] = {
        "has run before": lambda: used,
        "is unused, in a loaded module": lambda: gpu.kernel("seldom_used"),
        "is in a new module, as CuPy loads them": from_new_module,
        "is in a new library, as CUDA's runtime loads them": from_new_library,
    }
    for name in some(cases):
        # Cases share a spin until one has waited it out.
        if not _busy(spinning):
            driver.launch(spin, spinning)
            time.sleep(0.05)
        start = time.perf_counter()
        driver.launch(cases[name](), other)
        launched = time.perf_counter() - start
        driver.call("cuStreamSynchronize", other)
        finished = time.perf_counter() - start
        time.sleep(0.01)
        yield [name, milliseconds(launched), milliseconds(finished), yes_or_no(_busy(spinning))]


def during_a_spin() -> Iterator[str]:
    """Does a kernel's first use wait for running kernels?

    One stream spins for 5 s, while a kernel is loaded and launched on another.
    """
    require("cuda.bindings")
    outcome = fresh(trial, env={"CUDA_MODULE_LOADING": "LAZY"})
    yield heading("The kernel", "Launched after", "Finished after", "The spin was still running")
    yield from (row(*cells) for cells in outcome.values)
    if outcome.problem:
        yield outcome.judge(f"\nThe trial {outcome.problem}")
