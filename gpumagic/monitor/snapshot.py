"""One frozen picture of the devices, the streams and the last error, behind every view."""

from ..backends.cuda import inventory, nvml
from ..core.device import DeviceType
from ..faults import history
from ..marks.stream_marks import StreamMarks, all_marks
from ..runtime import activity
from . import views
from .records import EngineStatus as EngineStatus  # where stored pickles look for it
from .records import GpuStatus, Snapshot, StreamStatus
from .wording import describe


class Status(Snapshot):
    """A snapshot that displays itself as a table."""

    def __repr__(self) -> str:
        return views.status_text(describe(self))

    def _repr_html_(self) -> str:
        return views.status_html(describe(self))


def take() -> Status:
    """Makes no CUDA call, so any thread may use it. The device is the one last published."""
    streams = [_look_at(marks) for marks in all_marks()]
    streams.sort(key=lambda each: (each.device.type is DeviceType.CPU, each.device.index))
    return Status(
        device=activity.device,
        gpus=tuple(_read(gpu) for gpu in inventory.gpus()),
        streams=tuple(streams),
        error=history.last_error(),
    )


def _look_at(marks: StreamMarks) -> StreamStatus:
    busy = marks.busy
    site = marks.unfinished() if busy else None
    waiting = site is not None and site.is_older and bool(site.file) and marks.queued() is site
    work = (site.describe() or None) if site else None
    return StreamStatus(marks.name, marks.device, marks.priority, busy, waiting, work)


def _read(gpu: inventory.Gpu) -> GpuStatus:
    reading = nvml.read(gpu.card) if gpu.card else nvml.Reading()
    pools, ordinal = activity.pools, -1 if gpu.ordinal is None else gpu.ordinal
    live, cached = (None, None) if pools is None else pools.get(ordinal, (0, 0))
    return GpuStatus(
        ordinal=gpu.ordinal,
        nvml_index=gpu.card.index if gpu.card else None,
        name=gpu.name,
        uuid=gpu.uuid,
        **{name: value for name, value in vars(reading).items() if name != "memory_free"},
        memory_live=live,
        memory_cached=cached,
    )
