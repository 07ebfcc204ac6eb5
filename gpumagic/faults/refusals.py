"""The call of a C++ extension whose refused launch has left an error in the CUDA runtime.

The runtime keeps that error for whichever call of the same thread asks next.
"""

import threading

from ..core import codes
from ..marks.sites import Site

STAYS = "The error is still in the CUDA runtime, so PyTorch's next operation will raise it."


class _Latest(threading.local):
    code = 0
    site: Site | None = None


_latest = _Latest()


def note(code: int, site: Site | None) -> None:
    _latest.code, _latest.site = code, site


def is_known(code: int) -> bool:
    return _latest.code == code


def take(code: int | None) -> Site | None:
    """Returns the call that has left an error with that code, and forgets it."""
    # Which of these a launch's sizes are refused with depends on the runtime's version.
    is_the_same = _latest.code == code or {_latest.code, code} <= set(codes.REFUSED_LAUNCH)
    site = _latest.site if is_the_same else None
    note(0, None)
    return site
