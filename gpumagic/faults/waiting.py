"""Waits for devices, by way of every stream that is known on them."""

from __future__ import annotations

from collections.abc import Sequence

from ..backends import inventory
from ..core import codes
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..core.stream import Stream
from . import hints, history, variables
from .hints import Hint
from .sites import Site


def for_streams(
    streams: Sequence[Stream], site: Site | None, whole_cpu: bool = True, all_gpus: bool = False
) -> bool:
    """Waits for the block at `site`. False if a graph capture kept some work from that.

    A GPU is always waited for as a whole, since any of its streams may hold the fault.
    """
    devices = [stream.device for stream in streams]
    if all(device.type is DeviceType.CPU for device in devices):
        return for_devices(devices, streams, whole_cpu)
    hinted = hints.about(site)
    if all_gpus or (Hint.GPUS in hinted and site is not None and site.lines is None):
        devices += [device for device in inventory.devices() if device not in history.dead()]
    known = [*streams, *variables.cuda_streams(nested=Hint.CAPTURE in hinted).values()]
    return for_devices(list(dict.fromkeys(devices)), known, whole_cpu)


def for_devices(devices: Sequence[Device], streams: Sequence[Stream], whole_cpu: bool) -> bool:
    complete = True
    for device in devices:
        backend = backend_for(device.type)
        known = [backend.get_stream(device), *(s for s in streams if s.device == device)]
        try:
            complete &= backend.finish(device, known, whole_cpu or device.type is DeviceType.CUDA)
        except LaunchError as error:
            if error.code == codes.CAPTURE_UNSUPPORTED:
                error.notes.append(
                    "note: gpumagic's own wait broke a capture on a stream that it did not know. "
                    "Keep that stream in a variable, or end the capture within the statement."
                )
            raise
    return complete
