"""A fatal fault that no call has met, which is found by asking and told under the next cell."""

from ..core import bugs
from ..core.device import DeviceType
from ..core.notices import say
from ..marks import stream_marks
from . import report


def look() -> None:
    """Asks whether CUDA is alive, if any mark has not arrived. It waits for nothing."""
    live = (each for each in stream_marks.all_marks() if each.device not in stream_marks.dead)
    if any(each.device.type is DeviceType.CUDA and each.queued() for each in live):
        with bugs.contained("a fault may have gone unreported"):
            report.record_unmet_death()


def after_cell() -> None:
    if record := report.take_unmet():
        say(f"earlier work on the GPU has failed: {record}")
    look()
