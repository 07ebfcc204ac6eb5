"""The libraries' memory pools. For the shell's thread only. Nothing here starts CUDA or a GPU."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence

from ..backends.cuda import contexts, driver
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..libraries.arrays import Buffer, PoolUse
from ..libraries.registry import LIBRARIES


def _live_gpus() -> list[int]:
    cuda = backend_for(DeviceType.CUDA)
    return [device.ordinal for device in cuda.in_use() if not cuda.dead(device)]


def by_library() -> Iterator[tuple[str, int, PoolUse]]:
    """Each library's use of each GPU that has a live context."""
    for index in _live_gpus():
        with contexts.bound(index):
            uses = [(library.name, library.pool_use(index)) for library in LIBRARIES]
        yield from ((name, index, use) for name, use in uses if use)


def pinned(staying: Sequence[Buffer], live: Sequence[Buffer]) -> list[tuple[Buffer, int]]:
    """The free bytes in each block that those buffers keep from the driver, with one of them.

    All are on one GPU, in the order of their addresses.
    """
    found, end = [], 0
    addresses = [each.address for each in live]
    with contexts.bound(staying[0].device) if staying else contextlib.nullcontext():
        for buffer in staying:
            if buffer.address < end:
                continue
            failed, base, size = driver.api().cuMemGetAddressRange(buffer.address)
            if not int(failed):
                end = int(base) + size
                inside = live[
                    bisect.bisect_left(addresses, int(base)) : bisect.bisect_left(addresses, end)
                ]
                found.append((buffer, max(size - sum(each.size for each in inside), 0)))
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
                library.release(index)
