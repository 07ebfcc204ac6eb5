"""What a user sees first of an uncaught error."""

import sys

from ..backends.cuda import detect
from ..core import bugs, codes
from ..core.errors import chain, is_brief, reporting
from ..libraries import recognise
from ..libraries.error_text import NO_CODE
from ..marks import captures
from . import history, report

# Raised in a handler, these are its own bugs, and need their traceback.
_BUGS = (NameError, AttributeError, TypeError, LookupError, ImportError)

shown: set[float] = set()  # the fatal errors that have had their screen, by their times


def _reported(error: BaseException) -> list[BaseException]:
    """Reports an error, after the fatal ones that led to it, and returns them oldest first."""
    # While a fault's exception unwinds, cleaning up fails too.
    causes = [each for each in chain(error) if each is not error]
    deadly = (*codes.FATAL, NO_CODE)
    links = [*(each for each in causes[::-1] if recognise.cuda_code(each) in deadly), error]
    for link in links:
        reporting(link)
    if not any(map(report.is_explained, links)):
        _explain_cause(error, causes)
    return links


def _explain_cause(error: BaseException, causes: list[BaseException]) -> None:
    """Gives an error the note of the nearest of its causes that has one, so that it comes last."""
    for cause in filter(recognise.may_be_failure, causes):
        if not report.is_explained(cause):
            before = len(getattr(cause, "__notes__", ()))
            reporting(cause)
            if added := getattr(cause, "__notes__", [])[before:]:
                del cause.__notes__[before:]
                error.add_note("\n".join([f"about the {type(cause).__name__} behind it:", *added]))
        report.mark_explained(error)
        return


def _ask_the_gpus(error: BaseException) -> None:
    """Puts the report of a death that nothing has met yet beneath an unrelated exception."""
    with bugs.contained("a fault may have gone unreported"):
        if not detect.started_here() or captures.open_on():
            return
        report.record_unmet_death()
        if record := report.take_unmet():
            shown.add(record.time)
            error.add_note(f"gpumagic: a GPU fault has happened too, perhaps unrelated: {record}")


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
    if not any(map(report.record_of, links)):  # or the GPUs have just been asked
        _ask_the_gpus(error)
    if not fatal and is_brief(error):
        notes = getattr(error, "__notes__", ())
        return "\n".join([f"{name or type(error).__name__}: {error}", *notes])
    if not fatal or not isinstance(error, Exception):
        return None
    fault, last = fatal[-1]
    first = next((record for _, record in fatal if not report.repeats_earlier(record)), last)
    shown.add(first.time)
    if fault is not error and error.__cause__ is None and isinstance(error, _BUGS):
        error.add_note(f"gpumagic: this came while a GPU fault was being handled: {first}")
        return None
    others = [note for note in getattr(error, "__notes__", ()) if note != str(last)]
    if fault is not error:
        name = None
        others.insert(0, f"note: it came out as {type(error).__name__}: {error}".split("\n")[0])
    return "\n".join([f"{name or type(fault).__name__}: {first}", *others])
