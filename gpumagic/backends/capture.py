"""Graph captures, which only CUDA's streams have."""

from ..core.device import DeviceType
from ..core.stream import Stream
from . import contexts, driver


def is_capturing(stream: Stream) -> bool:
    """Whether a capture forbids events and waits on the stream just now."""
    # The legacy stream's events and waits go to its follower, which is never captured.
    if stream.device.type is not DeviceType.CUDA or not stream.handle:
        return False
    with contexts.bound(stream.device.ordinal):
        return driver.capturing(stream.handle)
