"""How errors look in a cell: the user's frames, and none of gpumagic's."""

import contextlib
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any, TypeVar

import IPython

from ..core.errors import Error, is_rendered, render_as, reporting

E = TypeVar("E", bound=BaseException)

_SHOWS_NOTES = IPython.version_info[:2] >= (8, 14)


def frameless(error: E, shell: Any) -> E:
    """For an error that says all there is to say. A launched function's frames are kept."""
    name = type(error).__name__
    if str(shell.colors).lower() != "nocolor":
        name = f"\x1b[31m{name}\x1b[0m"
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
    """For what a guard raises on entering or leaving."""
    if isinstance(error, Error | KeyboardInterrupt):
        frameless(error, shell).__traceback__ = None


def from_the_body(error: BaseException, shell: Any) -> None:
    if isinstance(error, Error | KeyboardInterrupt):
        _drop_own_frames(error)
    _show_notes(error, shell)


def _drop_own_frames(error: BaseException) -> None:
    """Cuts the traceback after the last frame that is not gpumagic's."""
    last: TracebackType | None = None
    entry = error.__traceback__
    while entry is not None:
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("gpumagic", "contextlib"):
            last = entry
        entry = entry.tb_next
    if last is not None:
        last.tb_next = None
    else:
        error.__traceback__ = None


def _show_notes(error: BaseException, shell: Any) -> None:
    """Older IPython prints no notes."""
    notes = getattr(error, "__notes__", None)
    if notes and not (_SHOWS_NOTES or isinstance(error, SyntaxError) or is_rendered(error)):
        lines = shell.InteractiveTB.structured_traceback(
            type(error), error, error.__traceback__, tb_offset=0
        )
        render_as(error, [*lines, *notes])
