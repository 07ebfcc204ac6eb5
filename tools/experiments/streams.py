"""Whether many streams run side by side, or wait for the GPU's few hardware queues."""

import itertools
from collections.abc import Callable, Iterator
from time import perf_counter

from . import driver
from .driver import LEGACY, Gpu, Mark
from .markdown import heading, milliseconds
from .processes import Experiment, fresh, require
from .settings import some
from .variants import Shell

STREAMS = 12
SPIN_SECONDS = 0.3
CELL = """\
%%device 0 --stream s{0} --async --after none
launch(spin, gpumagic.current_stream().handle)
"""


def _timed(queue: Callable[[int], object], wait: Callable[[], object]) -> Iterator[str]:
    for _ in ("to warm up", "to measure"):
        start = perf_counter()
        for number in range(STREAMS):
            queue(number)
        queued = perf_counter() - start
        wait()
        finished = perf_counter() - start
    yield from (milliseconds(queued), milliseconds(finished), f"{finished / SPIN_SECONDS:.1f}")


def cells_trial() -> Iterator[str]:
    require("IPython")
    shell = Shell("loaded, no header")
    shell.variables |= {"spin": Gpu().warm("spin_300", LEGACY), "launch": driver.launch}
    shell.run("import gpumagic")
    yield from _timed(lambda n: shell.run(CELL.format(n)), lambda: shell.run("%gpu sync"))


def bare_trial(marked: bool) -> Iterator[str]:
    spin, mark = Gpu().warm("spin_300", LEGACY), Mark()
    streams = [driver.new_stream() for _ in range(STREAMS)]

    def queue(number: int) -> None:
        driver.launch(spin, streams[number])
        if marked:
            driver.call("cuStreamWriteValue32", streams[number], mark.address, 1, 0)

    yield from _timed(queue, lambda: driver.call("cuCtxSynchronize"))


def many_at_once() -> Iterator[str]:
    """Do many streams serialise?

    Each of 12 streams gets one thread that spins for 300 ms. Side by side they take one spin.
    """
    require("cuda.bindings")
    ways: dict[str, tuple[Experiment, tuple[object, ...]]] = {
        "`--async` cells": (cells_trial, ()),
        "the driver alone": (bare_trial, (False,)),
        "the driver, with a mark after each": (bare_trial, (True,)),
    }
    yield heading("Queued by", "CUDA_DEVICE_MAX_CONNECTIONS", "Queued in", "Finished in", "Spins")
    for way, connections in some(itertools.product(ways, ("8", "32"))):
        trial, args = ways[way]
        outcome = fresh(trial, *args, env={"CUDA_DEVICE_MAX_CONNECTIONS": connections})
        yield outcome.row(way, connections)
