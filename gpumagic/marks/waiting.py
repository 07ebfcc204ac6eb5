"""The wait for devices, by way of every stream that is known on them."""

from collections.abc import Sequence

from ..core import codes
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..core.health import health
from ..core.stream import Stream
from . import captures, stream_variables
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
    if all_gpus:
        devices += [d for d in backend_for(DeviceType.CUDA).in_use() if d not in health.dead]
    known = [*streams, *stream_variables.cuda_streams(nested=captures.possible(site)).values()]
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
                error.remarks += (
                    "gpumagic's own wait broke a capture on a stream that it did not know. "
                    "Keep that stream in a variable, or end the capture within the statement.",
                )
            raise
    return complete
