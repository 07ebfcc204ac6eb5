"""The libraries' memory pools. For the shell's thread only. Nothing here starts CUDA or a GPU."""

import bisect
import contextlib
import gc
from collections.abc import Collection, Iterator, Sequence

from ..backends.cuda import contexts, driver
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..libraries import recognise
from ..libraries.arrays import Buffer, PoolUse
from ..libraries.registry import LIBRARIES


def _live_gpus() -> list[int]:
    cuda = backend_for(DeviceType.CUDA)
    return [device.ordinal for device in cuda.in_use() if not cuda.dead(device)]


def by_library() -> Iterator[tuple[str, int, PoolUse]]:
    """Each library's use of each GPU that has a live context."""
    for index in _live_gpus():
        with contexts.bound(index):
            uses = [(library.name, library.memory.pool_use(index)) for library in LIBRARIES]
        yield from ((name, index, use) for name, use in uses if use)


def gpus_of(error: BaseException) -> list[int]:
    """Returns the GPUs that an out-of-memory error can be about, as far as its library can tell."""
    memory, found = recognise.of(error).memory, []
    for index in _live_gpus():
        with contexts.bound(index):
            if memory.may_have_run_out_on(index, error):
                found.append(index)
    return found


def collect_garbage() -> dict[tuple[str, int], int]:
    """Runs the garbage collector. Returns the bytes that it freed, by library and GPU."""
    before = {(name, index): use.live for name, index, use in by_library()}
    if any(before.values()):
        gc.collect()
    return {(n, i): max(before.get((n, i), 0) - use.live, 0) for n, i, use in by_library()}


def workspaces(name: str, index: int, traced: Collection[int]) -> list[Buffer]:
    """Returns the buffers that a library keeps for cuBLAS. `traced` are the arrays' addresses."""
    library = next(each for each in LIBRARIES if each.name == name)
    with contexts.bound(index):
        return library.memory.workspaces(index, traced)


def pinned(pins: Sequence[Buffer], live: Sequence[Buffer]) -> list[tuple[Buffer, int]]:
    """Returns the free bytes of each block that the pins keep from the driver, with its first pin.

    All are on one GPU, and `live` is in the order of their addresses.
    """
    found = []
    addresses = [each.address for each in live]
    done: set[Buffer] = set()
    with contexts.bound(pins[0].device) if pins else contextlib.nullcontext():
        for pin in pins:
            if pin in done:
                continue
            failed, base, size = driver.api().cuMemGetAddressRange(pin.address)
            if not int(failed):
                first, last = (bisect.bisect_left(addresses, int(base) + at) for at in (0, size))
                done.update(live[first:last])
                found.append((pin, max(size - sum(each.size for each in live[first:last]), 0)))
    return sorted(found, key=lambda pair: -pair[1])


def sample() -> dict[int, PoolUse]:
    """Returns the pools' use by CUDA ordinal, summed over all libraries."""
    total: dict[int, PoolUse] = {}
    for _, index, use in by_library():
        before = total.get(index, PoolUse(0, 0))
        total[index] = PoolUse(before.live + use.live, before.cached + use.cached)
    return total


def release() -> None:
    """Gives the caches back to the driver."""
    for index in _live_gpus():
        with contexts.bound(index):
            for library in LIBRARIES:
                library.memory.release(index)
