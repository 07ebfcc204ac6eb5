"""One frozen picture of the devices, the streams and the last error, behind every view."""

import time

from ..backends.cuda import inventory, nvml, processes
from ..core.errors import UsageError
from ..core.health import health
from ..faults import history
from ..runtime import activity, devices
from . import views
from .records import GpuStatus, Snapshot
from .stream_rows import active_streams
from .wording import describe


class Status(Snapshot):
    """A snapshot that displays itself as a table."""

    def __repr__(self) -> str:
        return views.status_text(describe(self))

    def _repr_html_(self) -> str:
        return views.status_html(describe(self), self.time)


def take(with_processes: bool = True) -> Status:
    """Returns a snapshot, whose device is the one last published.

    It makes no CUDA call, so any thread may use it.
    """
    gpus = tuple(_read(gpu, with_processes) for gpu in inventory.gpus())
    return Status(
        device=activity.device,
        gpus=gpus,
        streams=active_streams(idle_gpus=[gpu.device for gpu in gpus if gpu.utilization == 0]),
        error=history.last_error(),
        needs_restart=health.latest is not None,
        falls_back=_falls_back(),
        time=time.time(),
    )


def _falls_back() -> bool:
    try:
        return devices.falls_back()
    except UsageError:
        return False


def _read(gpu: inventory.Gpu, with_processes: bool) -> GpuStatus:
    reading = nvml.read(gpu.card) if gpu.card else nvml.Reading()
    pools, ordinal = activity.pools, -1 if gpu.ordinal is None else gpu.ordinal
    is_dead = any(device.index == ordinal for device in health.dead)
    unsampled = (None, None) if pools is None or is_dead else (0, 0)
    live, cached = (pools or {}).get(ordinal, unsampled)
    return GpuStatus(
        ordinal=gpu.ordinal,
        nvml_index=gpu.card.index if gpu.card else None,
        name=gpu.name,
        uuid=gpu.uuid,
        **{name: value for name, value in vars(reading).items() if name != "memory_free"},
        memory_live=live,
        memory_cached=cached,
        processes=processes.on(gpu) if with_processes else None,
    )
