"""What may have had work on the GPU without marks, as far as the notebook shows."""

from __future__ import annotations

import linecache
import re
from collections.abc import Collection
from typing import NamedTuple

from ..core.device import Device
from . import variables
from .sites import Site

_MOST_NAMED = 4
_HEADER_OR_COMMENT = re.compile(r"__gpumagic__\(.*|#.*|\bwith \w*\.?device\(.*")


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
    source = _source_around(site)
    if len(names) > _MOST_NAMED or (not names and re.search(r"Stream\w*\(|\bstream\(", source)):
        streams.append("other streams")
    threads = ["other threads"] if re.search(r"Thread|Executor|to_thread", source) else []
    switches = gpus > 1 and re.search(r"Device\w*\(|set_?[dD]evice|cuda:|\.device\(", source)
    return Suspects(streams, threads, ["other GPUs"] if switches else [])


def _source_around(site: Site | None) -> str:
    """The whole of a cell, but of a script only the site's own lines."""
    if site is None:
        return ""
    lines = linecache.getlines(site.file)
    if site.cell is None and site.lines is not None:
        lines = lines[site.lines[0] - 1 : site.lines[1]]
    return _HEADER_OR_COMMENT.sub("", "".join(lines))
