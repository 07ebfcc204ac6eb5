"""The exception types: an error is a stack of messages, innermost first."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .device import Device

_RENDERING = "_render_traceback_"
CASE = "_gpumagic_case"  # the attribute of an exception that holds its report


def render(messages: Sequence[str], notes: Sequence[str] = ()) -> str:
    """Returns the headline, the rest of the stack indented, and the `note:` and `help:` lines."""
    return "\n".join([*messages[:1], *(f"  {line}" for line in messages[1:]), *notes])


class Error(RuntimeError):
    """An error with a message stack, like c10::Error.

    `caller` is any object that the raiser attaches, to recognise its own errors by identity.
    It is left behind when the error is pickled.
    """

    def __init__(self, message: str, caller: object = None) -> None:
        super().__init__(message)
        self.messages = [str(message)]
        self.notes: list[str] = []
        self.caller = caller

    def append_message(self, text: str) -> None:
        """Adds a line of outer context to the stack."""
        self.messages.append(str(text))

    def __str__(self) -> str:
        return render(self.messages, self.notes)

    def __reduce__(self) -> tuple[Any, ...]:
        # Skips __init__, whose signature a subclass may have changed.
        return type(self).__new__, (type(self), *self.args), {**vars(self), "caller": None}


class UsageError(Error, ValueError):
    """A request that cannot be met. Its message says what to do instead."""


class LaunchError(Error):
    """The error of work that failed after it was queued, or that could not be queued.

    `code` is CUDA's error code, or None. `sticky` says that CUDA is lost until the process
    restarts. `stream` is the stream's name.
    """

    # What its raiser has for the notes and the remedies of its report.
    remarks: tuple[str, ...] = ()
    fixes: tuple[str, ...] = ()

    def __init__(
        self,
        message: str,
        caller: object = None,
        *,
        code: int | None = None,
        sticky: bool = False,
        device: Device | None = None,
        stream: str | None = None,
    ) -> None:
        super().__init__(message, caller)
        self.code = code
        self.sticky = sticky
        self.device = device
        self.stream = stream


class BoundsError(LaunchError, IndexError):
    """The error of an index or a value that --check found out of range. CUDA is still usable."""


class RaceError(LaunchError):
    """The error of a race, a divergent barrier or unwritten shared memory. CUDA is still usable."""


class NanError(Error, FloatingPointError):
    """The error of a NaN or an infinity that has reached a loss, a gradient or a weight."""


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error, and then its causes, its contexts and a group's members."""
    left, seen = [error], set()
    while left:
        if (link := left.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            left += [link.__cause__, link.__context__]
            left += link.exceptions if isinstance(link, BaseExceptionGroup) else ()


def render_as(error: BaseException, lines: list[str] | None) -> None:
    """Makes IPython show these lines in place of the error's traceback, or the traceback again."""
    if lines is None:
        del vars(error)[_RENDERING]
    else:  # not a lambda, which would make the error unpicklable
        vars(error)[_RENDERING] = functools.partial(list, lines)


def has_report(error: BaseException) -> bool:
    return vars(error).get(CASE) is not None


def is_rendered(error: BaseException) -> bool:
    return _RENDERING in vars(error)


def drop_own_frames(error: BaseException) -> None:
    """Takes gpumagic's frames out of the traceback, and those of the `with` blocks that it runs."""
    kept: list[TracebackType] = []
    entry, after_own = error.__traceback__, False
    while entry is not None:
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        is_own = package in ("gpumagic", "gpumagic_simulator")
        after_own = is_own or (after_own and package == "contextlib")
        if not after_own:
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    error.__traceback__ = kept[0] if kept else None


def shorten(error: BaseException) -> None:
    """Drops the frames so far from an Error, whose messages say more than they do."""
    if isinstance(error, Error):
        error.__traceback__ = None
