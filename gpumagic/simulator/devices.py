"""The GPUs, which of them CUDA sees, and each thread's stack of contexts."""

import hashlib
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import status
from .status import Refusal

MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_SHARED_BYTES = 48 << 10
PROCESSORS = 132
CAPABILITY = (9, 0)
CUDA_VERSION = 13000

# By CUdevice_attribute. Those left out are zero.
_ATTRIBUTES = {
    **dict(enumerate((MAX_THREADS, *MAX_BLOCK, *MAX_GRID, MAX_SHARED_BYTES), start=1)),
    10: 32,  # warp size
    12: 65536,  # registers per block
    16: PROCESSORS,
    19: 1,  # can map host memory
    39: 2048,  # threads per processor
    41: 1,  # unified addressing
    75: CAPABILITY[0],
    76: CAPABILITY[1],
    78: 1,  # stream priorities
    91: 1,  # registered memory keeps its host address
    95: 1,  # cooperative launches
    97: MAX_SHARED_BYTES,
    99: 1,  # can register host memory
}
_WATCHDOG_ATTRIBUTE = 17
_PCI_BUS_ATTRIBUTE = 33


@dataclass(eq=False)
class Gpu:
    """A card, or a MIG instance of `parent`. Memory is in bytes and power in milliwatts."""

    index: int
    uuid: str
    parent: "Gpu | None" = None
    instances: list["Gpu"] = field(default_factory=list)
    name: str = "Simulated GPU"
    total: int = 16 << 30
    used: int = 0
    reserved: int = 0  # by the driver
    utilization: int = 0
    others: dict[int, int] = field(default_factory=dict)  # other processes' bytes, by their id
    own_id: int | None = None  # by which NVML lists this process, as it may in a container
    temperature: int = 40
    power: int = 70_000
    power_limit: int = 700_000
    has_context: bool = False
    peers: set[int] = field(default_factory=set)  # the GPUs whose memory its context has mapped
    has_watchdog: bool = False  # as a GPU that drives a display says; it ends no kernel here
    context_id: int = 0  # of its latest context; no two contexts have the same
    retains: int = 0  # that have not been released
    held_by_runtime: bool = False
    limits: dict[int, int] = field(default_factory=dict)  # by CUlimit, where one was set
    garbled_name: bool = False  # NVML gives bytes that are no UTF-8

    @property
    def free(self) -> int:
        return max(0, self.total - self.reserved - self.used - sum(self.others.values()))

    @property
    def uuid_bytes(self) -> bytes:
        return bytes.fromhex(self.uuid[4:].replace("-", ""))

    @property
    def bus_id(self) -> str:
        return f"0000:{self.attribute(_PCI_BUS_ATTRIBUTE):02X}:00.0"

    def attribute(self, key: int) -> int:
        if key == _WATCHDOG_ATTRIBUTE:
            return self.has_watchdog
        return self.index + 1 if key == _PCI_BUS_ATTRIBUTE else _ATTRIBUTES.get(key, 0)


def _uuid(prefix: str, seed: str) -> str:
    digits = hashlib.sha256(seed.encode()).hexdigest()
    return "-".join((prefix, digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:32]))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[int] = []


class Devices:
    """The GPUs and their contexts. Only primary ones exist, each known by its GPU's ordinal."""

    def __init__(self, count: int, settings: Mapping[str, str]) -> None:
        self.gpus = [Gpu(index, _uuid("GPU", f"card {index}")) for index in range(count)]
        self.visible: list[Gpu] | None = None
        self.inherited = False
        self._thread = _Thread()
        order = settings.get("SIMULATOR_ORDER")
        self._fastest_first = [self.gpus[int(i)] for i in order.split(",")] if order else self.gpus
        if split := settings.get("SIMULATOR_MIG"):
            card = self.gpus[int(split)]
            card.instances = [
                Gpu(card.index, _uuid("MIG", f"{card.uuid} {half}"), card, total=card.total // 2)
                for half in range(2)
            ]

    def initialize(self) -> None:
        if self.visible is None:
            self.visible = self._select(os.environ.get("CUDA_VISIBLE_DEVICES"))
        if not self.visible:
            raise Refusal(status.NO_DEVICE)
        self.count()

    def _select(self, listed: str | None) -> list[Gpu]:
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        cards = [gpu for gpu in (self.gpus if by_bus else self._fastest_first) if not gpu.instances]
        if listed is None:
            return cards
        named = cards + [instance for gpu in self.gpus for instance in gpu.instances]
        chosen: list[Gpu] = []
        for entry in listed.replace(" ", "").split(","):
            if entry.isdecimal():
                candidates = cards[int(entry) : int(entry) + 1]
            else:
                candidates = [gpu for gpu in named if entry[4:] and gpu.uuid.startswith(entry)]
            if len(candidates) != 1:
                break
            chosen.append(candidates[0])
        return chosen if len(set(chosen)) == len(chosen) else []

    def count(self) -> int:
        if self.inherited or not self.visible:
            raise Refusal(status.NOT_INITIALIZED)
        return len(self.visible)

    def __getitem__(self, ordinal: int) -> Gpu:
        if ordinal not in range(self.count()):
            raise Refusal(status.INVALID_DEVICE)
        return (self.visible or [])[ordinal]

    @property
    def stack(self) -> list[int]:
        return self._thread.stack

    def bind(self, ordinal: int | None) -> None:
        """Replace the top of this thread's stack, or pop it."""
        if self.stack:
            self.stack.pop()
        if ordinal is not None:
            self.stack.append(ordinal)

    def bound(self) -> int:
        """Returns the GPU whose context is on top of this thread's stack, even if it was reset."""
        if not self.stack:
            raise Refusal(status.INVALID_CONTEXT)
        return self.stack[-1]

    def current(self) -> int:
        """Returns the GPU of this thread's context, which must be fit for use."""
        if not self[self.bound()].has_context:
            raise Refusal(status.CONTEXT_IS_DESTROYED)
        return self.bound()
