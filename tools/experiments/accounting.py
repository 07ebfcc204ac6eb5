"""What NVML and the driver say of who holds a GPU's memory."""

import os
from collections.abc import Iterator

from . import driver
from .driver import Gpu
from .markdown import heading, row, yes_or_no
from .processes import fresh, require

_BLOCK = 2**28


def trial() -> Iterator[list[str]]:
    import gpumagic

    Gpu()
    address = int(driver.call("cuMemAlloc", _BLOCK))
    _, base, size = driver.api().cuMemGetAddressRange(address + 4096)
    yield [
        "An inner address gives its whole block",
        yes_or_no((int(base), size) == (address, _BLOCK)),
    ]
    gpu = gpumagic.status().gpus[0]
    own = next((each for each in gpu.processes or () if each.is_this), None)
    yield ["Processes listed", "n/a" if gpu.processes is None else str(len(gpu.processes))]
    yield ["This process is found", yes_or_no(own is not None)]
    yield ["Under its own id", yes_or_no(own is not None and own.pid == os.getpid())]
    yield ["Its bytes, with 256 MiB allocated", str(own and own.memory)]
    yield ["The whole GPU's bytes in use", str(gpu.memory_used)]


def of_memory() -> Iterator[str]:
    """Can the out-of-memory report and the panel tell this process's memory from the others'?"""
    require("cuda.bindings", "pynvml", "psutil")
    outcome = fresh(trial)
    yield heading("Question", "Answer")
    yield from (row(*cells) for cells in outcome.values)
    if outcome.problem:
        yield outcome.judge(f"\nThe trial {outcome.problem}")
