"""Chooses what the user sees first of an uncaught error: a report's screen, or the traceback."""

import sys

from ..backends.cuda import detect
from ..core import bugs
from ..core.errors import chain
from ..core.health import health
from ..core.report import Kind, Report
from ..libraries import recognise
from ..marks import captures
from . import attached, history, message_stack, unreported
from .explain import DEADLY, explain
from .screen import Screen

# Raised in a handler, these are its own bugs, and need their traceback.
_BUGS = (NameError, AttributeError, TypeError, LookupError, ImportError)


def last_error() -> history.ErrorRecord | None:
    """Returns the latest failure, or None. In an `except` block, it may be the one being handled.

    A fatal one stays, as later ones may only repeat it.
    """
    if (error := sys.exception()) is not None:
        _explain_chain(error)
    return history.last_error()


def screen_for(error: BaseException) -> Screen | None:
    """Explains an error. Returns the screen to show in place of its traceback, if there is one."""
    links = _explain_chain(error)
    reports = [(link, report) for link in links if (report := attached.report_of(link))]
    if not any(report.code is not None or report.kind is Kind.CAUGHT for _, report in reports):
        _query_gpus(error)
    fatal = [(link, report) for link, report in reports if report.sticky]
    if fatal and isinstance(error, Exception):
        return _of_fatal_fault(error, fatal)
    report = attached.report_of(error)
    if report is None or report.kind is Kind.OTHER:
        return None
    return Screen(type(error).__name__, report, attached.others_notes(error))


def _of_fatal_fault(error: Exception, fatal: list[tuple[BaseException, Report]]) -> Screen | None:
    """Returns the first fault's screen. A traceback would lead to an innocent later call."""
    fault, last = fatal[-1]
    first = next((report for _, report in fatal if report.kind is Kind.FATAL), last)
    if health.latest is not None and health.latest.report.time == first.time:
        health.latest.is_shown = True
    afterword = attached.others_notes(error)
    if fault is not error:
        if error.__cause__ is None and isinstance(error, _BUGS):
            text = message_stack.text(first)
            error.add_note(f"gpumagic: this came while a GPU fault was being handled: {text}")
            return None
        raised = f"{type(error).__name__}: {error}".partition("\n")[0]
        afterword.insert(0, message_stack.note(f"it came out as {raised}"))
    return Screen(type(fault).__name__, first, afterword)


def _explain_chain(error: BaseException) -> list[BaseException]:
    """Explains an error, after the fatal ones that led to it, and returns them oldest first."""
    # While a fault's exception unwinds, cleaning up fails too.
    causes = [each for each in chain(error) if each is not error]
    links = [*(each for each in causes[::-1] if recognise.cuda_code(each) in DEADLY), error]
    for link in links:
        explain(link)
    cause = next(filter(recognise.may_be_failure, causes), None)
    if cause is not None and not any(map(attached.is_explained, links)):
        attached.mark_explained(error)
        if not attached.is_explained(cause):
            _explain_beneath(error, cause)
    return links


def _explain_beneath(error: BaseException, cause: BaseException) -> None:
    """Explains a cause in a note of the error that it led to, so that the report comes last."""
    before = len(getattr(cause, "__notes__", ()))
    explain(cause)
    if added := getattr(cause, "__notes__", [])[before:]:
        del cause.__notes__[before:]
        error.add_note("\n".join([f"about the {type(cause).__name__} behind it:", *added]))


def _query_gpus(error: BaseException) -> None:
    """Puts the report of a fault that no call has raised beneath an unrelated exception."""
    with bugs.contained("a fault may have gone unreported"):
        if not detect.started_here() or captures.open_on():
            return
        unreported.query_gpus()
        if death := health.take_unreported():
            death.is_shown = True
            text = message_stack.text(death.report)
            error.add_note(f"gpumagic: a GPU fault has happened too, perhaps unrelated: {text}")
