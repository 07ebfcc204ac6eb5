"""What may have had work on the GPU without marks, as far as the notebook shows."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ..core.device import Device
from . import hints, variables
from .hints import Hint
from .sites import Site

_MOST_NAMED = 4


class Suspects(NamedTuple):
    streams: list[str]
    threads: list[str]
    gpus: list[str]


def beside(site: Site | None, marked: Collection[tuple[Device, int]], gpus: int) -> Suspects:
    """`marked` holds the streams whose work the marks cover, and `gpus` counts those in use."""
    names = [
        name
        for name, stream in variables.cuda_streams().items()
        if (stream.device, stream.handle) not in marked
    ]
    streams = [f"the stream in {name}" for name in names[:_MOST_NAMED]]
    hinted = hints.about(site)
    if len(names) > _MOST_NAMED or (not names and Hint.STREAMS in hinted):
        streams.append("other streams")
    unmarked_gpus = gpus > len({device for device, _ in marked}) and Hint.GPUS in hinted
    threads = ["other threads"] if Hint.THREADS in hinted else []
    return Suspects(streams, threads, ["other GPUs"] if unmarked_gpus else [])
