"""Waits for devices, by way of every stream that is known on them."""

from __future__ import annotations

from collections.abc import Sequence

from ..backends import inventory
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.stream import Stream
from . import variables


def for_streams(streams: Sequence[Stream], whole_cpu: bool) -> bool:
    """False if a graph capture kept some work from being waited for.

    A GPU is always waited for as a whole, since any of its streams may hold the block's fault.
    """
    return _finish([stream.device for stream in streams], streams, whole_cpu)


def for_everything(streams: Sequence[Stream]) -> bool:
    """Also for the other GPUs that are in use."""
    devices = [stream.device for stream in streams]
    if devices[0].type is DeviceType.CUDA:
        devices += [Device(DeviceType.CUDA, index) for index in range(inventory.count())]
    return _finish(list(dict.fromkeys(devices)), streams, whole_cpu=True)


def _finish(devices: Sequence[Device], streams: Sequence[Stream], whole_cpu: bool) -> bool:
    backend = backend_for(devices[0].type)
    on_gpu = devices[0].type is DeviceType.CUDA
    known = [*streams, *variables.cuda_streams().values()] if on_gpu else streams
    complete = True
    for device in devices:
        own = [backend.get_stream(device), *(s for s in known if s.device == device)]
        complete &= backend.finish(device, own, on_gpu or whole_cpu)
    return complete
