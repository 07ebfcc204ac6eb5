"""What a user sees first of an uncaught error."""

import sys

from ..core import codes
from ..core.errors import is_brief, reporting
from ..libraries import recognise
from ..memory.kept_by_ipython import chain
from . import history, report

shown: set[float] = set()  # the fatal errors that have had their screen, by their times


def _reported(error: BaseException) -> list[BaseException]:
    """Reports an error, after the fatal ones that led to it, and returns them oldest first."""
    # While a fault's exception unwinds, cleaning up fails too.
    links = [e for e in chain(error) if e is error or recognise.cuda_code(e) in codes.FATAL][::-1]
    for link in links:
        reporting(link)
    return links


def last_error() -> history.ErrorRecord | None:
    """Returns the latest failure, or None. In an `except` block, it may be the one being handled.

    A fatal one stays, as later ones may only repeat it.
    """
    if (error := sys.exception()) is not None:
        _reported(error)
    return history.last_error()


def in_place_of_traceback(error: BaseException, name: str | None = None) -> str | None:
    """Returns the report of a fault that is fatal or inside a kernel, and None for other errors.

    Those keep their traceback. That of a fatal fault leads to whichever innocent call noticed it.
    """
    links = _reported(error)
    fatal = [(link, each) for link in links if (each := report.record_of(link)) and each.sticky]
    if not fatal and is_brief(error):
        notes = getattr(error, "__notes__", ())
        return "\n".join([f"{name or type(error).__name__}: {error}", *notes])
    if not fatal or not isinstance(error, Exception):
        return None
    fault, last = fatal[-1]
    first = next((record for _, record in fatal if not report.repeats_earlier(record)), last)
    shown.add(first.time)
    others = [note for note in getattr(error, "__notes__", ()) if note != str(last)]
    if fault is not error:
        name = None
        others.insert(0, f"note: it came out as {type(error).__name__}: {error}".split("\n")[0])
    return "\n".join([f"{name or type(fault).__name__}: {first}", *others])
