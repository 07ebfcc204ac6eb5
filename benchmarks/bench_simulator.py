"""How fast the simulator runs kernels. It says nothing about a GPU."""

import functools
import statistics
from collections.abc import Iterator
from importlib.util import find_spec

from harness import NotMeasuredError, in_child, interleaved, simulator_environment

ELEMENTS = 1_000_000


def time_kernels() -> dict[str, list[float]]:
    import cupy

    x = cupy.linspace(0, 1, ELEMENTS, dtype="f")
    work = {"x * 2": lambda: x * 2, "sin(x)": lambda: cupy.sin(x), "x.sum()": x.sum}

    def run(name: str) -> None:
        work[name]()
        cupy.cuda.Device().synchronize()

    return interleaved({name: functools.partial(run, name) for name in work}, rounds=5)


def measure() -> Iterator[str]:
    if not find_spec("cupy"):
        raise NotMeasuredError("CuPy is not installed")
    for name, seconds in in_child(time_kernels, env=simulator_environment(1)).items():
        rate = ELEMENTS / statistics.median(seconds) / 1e6
        yield f"{name}: {rate:.1f} million elements a second. Goal: about 1"
