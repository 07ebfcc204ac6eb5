"""Devices that are named by a rule or a UUID, and not by an ordinal."""

import functools

from ..backends.cuda import inventory, nvml
from ..core import ranks
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import UsageError
from ..core.notices import say, say_once
from ..core.sizes import size_text

_BUSY = 10  # percent


def _numbered_gpus() -> tuple[inventory.Gpu, ...]:
    """Returns the GPUs with their ordinals, which only CUDA knows."""
    # It starts CUDA, which creates no context.
    backend_for(DeviceType.CUDA).require(None)
    inventory.refresh()
    return inventory.gpus()


def merit(free: int | None, total: int | None, utilization: float | None) -> tuple[float, bool]:
    """Scores a GPU by its free memory, less a tenth of all its memory if it is busy."""
    is_busy = (utilization or 0) >= _BUSY
    return (free or 0) - is_busy * (total or 0) / 10, is_busy


@functools.cache
def auto() -> Device:
    """Returns the GPU that has the most free memory, favouring idle ones, or cpu:0 with none."""
    # It is chosen once: the notebook's own arrays would soon make another GPU look freer.
    if not inventory.count():
        say("auto is cpu:0, as there is no GPU.")
        return Device(DeviceType.CPU, 0)
    read = {gpu: nvml.read(gpu.card) if gpu.card else nvml.Reading() for gpu in _numbered_gpus()}

    best = max(
        read, key=lambda g: merit(read[g].memory_free, read[g].memory_total, read[g].utilization)
    )
    room = read[best].memory_free
    why = "free memory is n/a" if room is None else f"{size_text(room)} free"
    say(f"auto is cuda:{best.ordinal} ({best.name}, {why}), until the kernel restarts.")
    return Device(DeviceType.CUDA, best.ordinal)


def local() -> Device:
    rank, count = local_rank(), inventory.count()
    # With one GPU in sight, the launcher has most likely given each worker its own.
    if rank >= count > 1:
        say_once("shared", f"worker {rank} shares cuda:{rank % count}: there are {count} GPUs.")
    return Device(DeviceType.CUDA, rank % count if count else rank)


def by_uuid(prefix: str) -> Device | None:
    """Returns the visible GPU whose UUID starts with the prefix, or None."""
    gpus = _numbered_gpus() if inventory.count() else ()
    found = [gpu for gpu in gpus if (gpu.uuid or "").lower().startswith(prefix.lower())]
    if len(found) > 1:
        raise UsageError(f"{prefix} fits several GPUs. Write more of it: {_listing(found)}.")
    return Device(DeviceType.CUDA, found[0].ordinal) if found else None


def unknown_uuid(prefix: str) -> UsageError:
    cards = nvml.with_instances()
    hidden = [card.uuid for card in cards if (card.uuid or "").lower().startswith(prefix.lower())]
    if hidden:
        return UsageError(
            f"CUDA does not see {hidden[0]}. Put it in CUDA_VISIBLE_DEVICES before CUDA starts."
        )
    visible = _listing(list(inventory.gpus())) if inventory.count() else "cpu"
    return UsageError(f"No GPU's UUID starts with {prefix}. Choose from {visible}.")


def _listing(gpus: list[inventory.Gpu]) -> str:
    return ", ".join(f"{gpu.uuid} (cuda:{gpu.ordinal})" for gpu in gpus)


def local_rank() -> int:
    """This process's position among its host's workers, from 0. It never changes."""
    rank = ranks.rank()
    if rank is None:
        raise UsageError(
            '"local" is a worker\'s own GPU, but this process is no ipyparallel engine, and no '
            "launcher (torchrun, srun, mpirun) gave it a rank. Put %%px above %%device local, "
            "set LOCAL_RANK, or name a GPU, as in %%device 0."
        )
    return rank
