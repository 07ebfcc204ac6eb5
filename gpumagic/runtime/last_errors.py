"""The launch check for C++ extensions: the error that a refused launch leaves in the runtime."""

import sys

from ..core import codes
from ..core.errors import LaunchError
from ..core.notices import say, say_once
from ..faults import refusals
from ..faults.refusals import STAYS
from ..libraries.registry import LIBRARIES

_LINT = "gpumagic lint finds an extension's launches that are not checked"


def peek() -> int:
    """Returns the code that a launch has left for this thread, or 0. It leaves the code there."""
    found = (
        each.errors.last_error(module)
        for each in LIBRARIES
        if (module := sys.modules.get(each.module))
    )
    return next((code for code in found if code in codes.OF_A_LAUNCH), 0)


def look(before: int, check: bool) -> None:
    """Tells of the runtime's error at a block's end. `before` was there at its start."""
    if not (code := peek()):
        return
    what = f"a C++ extension's launch was refused, unchecked: {codes.headline(code)}"
    if code == before:
        say_once(("left in the runtime", code), f"before this cell, {what}. {STAYS} {_LINT}.")
    elif check:
        error = LaunchError(what)
        error.remarks, error.fixes = (f"its kernel did not run. {STAYS}",), (_LINT,)
        raise error
    elif not refusals.is_known(code):
        say(f"{what}. Its kernel did not run. {STAYS} {_LINT}.")
