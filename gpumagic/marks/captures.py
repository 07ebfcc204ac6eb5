"""Whether the user's code may have a graph capture open, going by its text.

The answer only makes a wait search harder for the streams that it must not touch.
"""

import functools
import linecache
import re

from ..session import session
from .sites import Site

_CAPTURE = re.compile(r"begin_capture|capture_begin|\.graph\(")
_cells_read, _in_history = 0, False


@functools.lru_cache(maxsize=16)
def _in_file(file: str, cell: int | None) -> bool:
    return bool(_CAPTURE.search("".join(linecache.getlines(file))))


def possible(site: Site | None) -> bool:
    """Any earlier definition may be called again, and a capture may have been left open."""
    global _cells_read, _in_history
    if isinstance(cells := session.namespace.get("_ih"), list):
        _in_history = _in_history or any(map(_CAPTURE.search, cells[_cells_read:]))
        _cells_read = len(cells)
    return _in_history or (site is not None and _in_file(site.file, site.cell))
