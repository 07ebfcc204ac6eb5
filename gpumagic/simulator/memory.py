"""Device memory and pinned memory. Both are ordinary pages of this process."""

import bisect
import ctypes
import mmap
from dataclasses import dataclass

from . import status
from .devices import Devices
from .status import Refusal
from .streams import Scheduler, Work
from .timeline import Step, Timeline

_MAP_NORESERVE = 0x4000  # Gigabytes cost nothing until they are touched.


@dataclass
class Region:
    """`device` is None for pinned memory, and `pages` is None if the caller owns them."""

    start: int
    size: int
    device: int | None = None
    pages: mmap.mmap | None = None
    pinned_by: int | None = None  # the GPU whose context pinned it


class Memory:
    def __init__(self, devices: Devices, timeline: Timeline, scheduler: Scheduler) -> None:
        self._devices = devices
        self._timeline = timeline
        self._scheduler = scheduler
        self.regions: list[Region] = []  # by address; replaced, never changed, as kernels hold it
        # What a reset has freed. The pages stay mapped, so a stale pointer cannot crash a test.
        self._destroyed: list[Region] = []

    def _position(self, address: int) -> int:
        return bisect.bisect_right(self.regions, address, key=lambda region: region.start)

    def find(self, address: int) -> Region | None:
        if position := self._position(address):
            region = self.regions[position - 1]
            if address < region.start + region.size:
                return region
        return None

    def add(self, region: Region) -> None:
        position = self._position(region.start)
        self.regions = [*self.regions[:position], region, *self.regions[position:]]

    def remove(self, region: Region) -> None:
        self.regions = [each for each in self.regions if each is not region]

    def reset(self, device: int) -> None:
        """Frees a GPU's memory, and unpins the host memory that its context pinned."""
        for region in self.regions:
            if device in (region.device, region.pinned_by):
                self._forget(region)
                if region.pages is not None:
                    self._destroyed.append(region)

    def _forget(self, region: Region) -> None:
        self.remove(region)
        if region.device is not None:
            gpu = self._devices[region.device]
            gpu.used = max(0, gpu.used - region.size)

    def _side(self, address: int, size: int) -> Region | None:
        """Returns the region that holds one side of a copy, or None for pageable memory."""
        region = self.find(address)
        overruns = region and region.pages and address + size > region.start + region.size
        if overruns or any(0 <= address - each.start < each.size for each in self._destroyed):
            raise Refusal(status.INVALID_VALUE)
        return region

    def free_and_total(self) -> tuple[int, int]:
        self._timeline.check()
        gpu = self._devices[self._devices.current()]
        return gpu.free, gpu.total

    def allocate(self, size: int, pinned: bool = False) -> int:
        free, _ = self.free_and_total()
        self._scheduler.unsafe_call()
        if not size:
            return 0
        if size > free and not pinned:
            raise Refusal(status.OUT_OF_MEMORY)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        start = ctypes.addressof(ctypes.c_byte.from_buffer(pages))
        device = None if pinned else self._devices.current()
        if device is not None:
            self._devices[device].used += size
        self.add(Region(start, size, device, pages, self._devices.current() if pinned else None))
        return start

    def register(self, start: int, size: int) -> None:
        self._timeline.check()
        device = self._devices.current()
        self._scheduler.unsafe_call()
        if not (start and size):
            raise Refusal(status.INVALID_VALUE)
        if self.find(start) or self._position(start) != self._position(start + size - 1):
            raise Refusal(status.ALREADY_REGISTERED)
        self.add(Region(start, size, pinned_by=device))

    def release(self, start: int, unknown: int = status.INVALID_VALUE) -> None:
        """Free or unregister a region."""
        self._timeline.check()
        if not start:
            return
        region = self.find(start)
        if region is None or region.start != start:
            raise Refusal(unknown)
        self._scheduler.unsafe_call()
        self._timeline.wait(self._scheduler.outstanding(region.device))
        self._forget(region)

    def copy(
        self,
        target: int,
        source: int,
        size: int,
        stream: int,
        wait: bool = False,
        lag: bool = False,
    ) -> None:
        """Queues a copy. One to pageable memory has ended on return, unless it may `lag`."""
        # Holding the regions keeps their pages mapped until the copy has run.
        regions = self._side(target, size), self._side(source, size)
        # Pageable memory is the caller's again on return: read it now, or fill it before then.
        staged = None if regions[1] else ctypes.string_at(source, size)
        wait = wait or (regions[0] is None and not lag)
        if wait:
            self._timeline.notice()

        def move() -> None:
            ctypes.memmove(target, source if regions[1] else staged or b"", size)

        step = self._scheduler.submit(stream, Work("copy", effect=move))
        if wait and isinstance(step, Step):
            self._timeline.wait([step])

    def fill(self, target: int, item: bytes, count: int, stream: int, kind: str = "fill") -> None:
        self._scheduler.stream(stream)
        if not count:
            return
        region = self.find(target)
        end = target + len(item) * count
        if region is None or end > region.start + region.size or target % len(item):
            raise Refusal(status.INVALID_VALUE)
        offset = target - region.start

        def write() -> None:
            if len(item) == 1:
                ctypes.memset(region.start + offset, item[0], count)
            else:
                ctypes.memmove(region.start + offset, item * count, len(item) * count)

        self._scheduler.submit(stream, Work(kind, effect=write))
