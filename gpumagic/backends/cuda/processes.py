"""The processes on a GPU. In a container, NVML may give the host's ids, or hide some of them."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass
from pathlib import Path

from . import contexts, inventory, nvml

_HOST_NAMESPACE = 0xEFFFFFFC  # the inode that Linux gives its first namespace of process ids
_LONGEST_COMMAND = 24
_REMEMBERED = 10  # seconds, after which an id may be another process's


@dataclass(frozen=True)
class Process:
    """One process on a GPU. Whatever is not known is None."""

    pid: int  # as NVML gives it
    user: str | None
    command: str | None  # the program's name, without its arguments
    memory: int | None  # bytes
    is_this: bool  # whether it is the process that asked


def on(gpu: inventory.Gpu) -> tuple[Process, ...] | None:
    """Returns the GPU's processes: this one first, and then the largest.

    It is None if NVML does not tell. It makes no CUDA call.
    """
    if gpu.card is None or (computing := nvml.processes(gpu.card)) is None:
        return None
    own = os.getpid()
    if contexts.seen_active(gpu.ordinal) and len(computing) == 1:
        (own,) = computing
    period = int(time.monotonic() // _REMEMBERED)
    found = [
        Process(pid, *_identity(os.getpid() if pid == own else pid, period), memory, pid == own)
        for pid, memory in ((nvml.processes(gpu.card, "Graphics") or {}) | computing).items()
    ]
    return tuple(sorted(found, key=lambda each: (not each.is_this, -(each.memory or 0))))


@functools.lru_cache(maxsize=1024)
def _identity(pid: int, period: int) -> tuple[str | None, str | None]:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        # Here the host's id may be some other process's, which is unlikely to have loaded CUDA.
        if (
            _sees_all()
            or pid == os.getpid()
            or b"libcuda" in Path(f"/proc/{pid}/maps").read_bytes()
        ):
            facts = psutil.Process(pid).as_dict(["username", "name"])
            name = (facts["name"] or "").partition(" ")[0]  # a process can put anything there
            return facts["username"], name[:_LONGEST_COMMAND].encode(
                errors="replace"
            ).decode() or None
    return None, None


@functools.cache
def _sees_all() -> bool:
    namespace = Path("/proc/self/ns/pid")
    return not namespace.exists() or namespace.stat().st_ino == _HOST_NAMESPACE
