"""How errors look in a cell: the user's frames, and none of gpumagic's."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any, TypeVar

import IPython

from ..backends.cuda import detect
from ..core.collector import collector_paused
from ..core.errors import Error, chain, drop_own_frames, is_brief, is_rendered, render_as, reporting
from ..libraries import recognise
from ..session import session

E = TypeVar("E", bound=BaseException)

_SHOWS_NOTES = IPython.version_info[:2] >= (8, 14)
_shown_in: list[object] = []  # the cell that last showed a fatal report


def _name(error: BaseException, shell: Any) -> str:
    name = type(error).__name__
    return name if str(shell.colors).lower() == "nocolor" else f"\x1b[31m{name}\x1b[0m"


def frameless(error: E, shell: Any) -> E:
    """Makes an error show no traceback but a launched function's, and returns it."""
    name = _name(error, shell)
    cause = error.__cause__
    above = ["".join(traceback.format_exception(cause))] if cause and cause.__traceback__ else []
    notes = getattr(error, "__notes__", [])
    render_as(error, [*above, "\n".join([f"{name}: {error}", *notes])])
    return error


@contextlib.contextmanager
def plain_errors(shell: Any) -> Iterator[None]:
    """A block whose own errors get their report, and no traceback."""
    try:
        with reporting:
            yield
    except Error as error:
        frameless(error, shell)
        raise


def from_outside_the_body(error: BaseException, shell: Any) -> None:
    """Takes the traceback from what a guard raises on entering or leaving."""
    if isinstance(error, Error | KeyboardInterrupt):
        frameless(error, shell).__traceback__ = None


def show_reports_first(shell: Any) -> None:
    """Wraps the shell's `showtraceback`. For %tb no error is being handled, and it stands back."""
    show = shell.showtraceback

    @functools.wraps(show)
    def showtraceback(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
        error, lines = sys.exception(), None
        if error is not None and (exc_tuple is None or exc_tuple[1] is error):
            with collector_paused():  # loading the reporting code could start a collection
                lines = _first_screen(error, shell, in_display=exc_tuple is not None)
        if error is None or lines is None:
            return show(exc_tuple, *args, **kwargs)
        if not lines:
            return None
        render_as(error, lines)
        try:
            return show(exc_tuple, *args, **kwargs)
        finally:
            render_as(error, None)

    session.replace(shell, "showtraceback", showtraceback)


def _first_screen(error: BaseException, shell: Any, in_display: bool) -> list[str] | None:
    """Returns the lines to show in place of the traceback, or None for the usual one."""
    if is_rendered(error):
        return None
    is_ours = is_brief(error) or any(map(recognise.may_be_failure, chain(error)))
    if is_ours or detect.cuda_started():
        from ..faults import report, screens  # not loaded for a notebook that has no GPU

        text = screens.in_place_of_traceback(error, _name(error, shell))
        record = report.record_of(error)
        if text and in_display and record and report.repeats_earlier(record) and _shown_already():
            return []  # each of a value's formats meets the same fault
        if text:
            drop_own_frames(error)
            _shown_in[:] = [session.running.info]
            return [text]
    if is_ours or isinstance(error, Error | KeyboardInterrupt):
        drop_own_frames(error)
    notes = getattr(error, "__notes__", None)
    if not notes or _SHOWS_NOTES or isinstance(error, SyntaxError):
        return None
    frames = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__)
    return [*frames, *notes]  # older IPython prints no notes


def _shown_already() -> bool:
    return _shown_in == [session.running.info]
