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
from ..core.errors import Error, chain, drop_own_frames, has_report, is_rendered, render_as
from ..core.report import Kind
from ..libraries import recognise
from ..session import session

E = TypeVar("E", bound=BaseException)

_SHOWS_NOTES = IPython.version_info[:2] >= (8, 14)
_shown_in: list[object] = []  # the cell that last showed a fatal report


def frameless(error: E, shell: Any) -> E:
    """Makes an error show no traceback but a launched function's, and returns it."""
    # Imported here, since a notebook that has no GPU never needs them.
    from ..faults import attached, screen

    style, name = screen.style_of(shell), type(error).__name__
    if report := attached.report_of(error):
        text = screen.render(screen.Screen(name, report, attached.others_notes(error)), style)
    else:
        notes = getattr(error, "__notes__", [])
        text = "\n".join([f"{style.paint(name, screen.RED)}: {error}", *notes])
    cause = error.__cause__
    above = ["".join(traceback.format_exception(cause))] if cause and cause.__traceback__ else []
    render_as(error, [*above, text])
    return error


@contextlib.contextmanager
def plain_errors(shell: Any) -> Iterator[None]:
    """A block whose own errors get their report, and no traceback."""
    try:
        yield
    except Exception as error:
        from ..faults.explain import explain

        explain(error)
        if isinstance(error, Error):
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
    is_ours = has_report(error) or any(map(recognise.may_be_failure, chain(error)))
    if is_ours or detect.cuda_started():
        from ..faults import screen, uncaught

        if found := uncaught.screen_for(error):
            if in_display and found.report.kind is Kind.REPEAT and _shown_already():
                return []  # each of a value's formats raises the same fault
            drop_own_frames(error)
            _shown_in[:] = [session.running.info]
            return [screen.render(found, screen.style_of(shell))]
    if is_ours or isinstance(error, Error | KeyboardInterrupt):
        drop_own_frames(error)
    notes = getattr(error, "__notes__", None)
    if not notes or _SHOWS_NOTES or isinstance(error, SyntaxError):
        return None
    frames = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__)
    return [*frames, *notes]  # older IPython prints no notes


def _shown_already() -> bool:
    return _shown_in == [session.running.info]
