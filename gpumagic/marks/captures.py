"""Whether the user's code may have a graph capture open, going by its text.

The answer only makes gpumagic search harder for the streams that are capturing.
"""

import contextlib
import functools
import linecache
import re

from ..backends.cuda import driver
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import LaunchError
from ..core.notices import say
from ..session import session
from . import stream_variables
from .sites import Site

_CAPTURE = re.compile(r"begin_capture|capture_begin|\.graph\(")
_cells_read, _in_history = 0, False


@functools.lru_cache(maxsize=16)
def _in_file(file: str, cell: int | None) -> bool:
    return bool(_CAPTURE.search("".join(linecache.getlines(file))))


def possible(site: Site | None) -> bool:
    """Returns whether the site's file or any cell so far mentions a graph capture.

    Any earlier definition may be called again, and a capture may have been left open.
    """
    global _cells_read, _in_history
    if isinstance(cells := session.namespace.get("_ih"), list):
        _in_history = _in_history or any(map(_CAPTURE.search, cells[_cells_read:]))
        _cells_read = len(cells)
    return _in_history or (site is not None and _in_file(site.file, site.cell))


def open_on() -> list[str]:
    """Names the known streams on which a graph capture is open."""
    if not driver.ready():
        return []
    cuda = backend_for(DeviceType.CUDA)
    with contextlib.suppress(LaunchError):  # CUDA has died, which is worse
        streams = {f"{gpu}'s current stream": cuda.get_stream(gpu) for gpu in cuda.in_use()}
        streams |= stream_variables.cuda_streams(nested=possible(None))
        return [name for name, stream in streams.items() if cuda.is_capturing(stream)]
    return []


def say_if_open() -> bool:
    """Gives a notice if a graph capture is still open, and returns whether one is.

    It runs after a cell has failed, and after each later one until the capture has ended.
    """
    names = open_on()
    if names:
        say(
            f"a graph capture is still open on {names[-1]}, so work on it is recorded, and not "
            "run. Call that stream's end_capture(), or a PyTorch graph's capture_end()."
        )
    return bool(names)
