"""Holds the errors of an extension's launches until its C++ has returned.

An exception cannot pass through the C++, which may be `noexcept`.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core.errors import LaunchError, drop_own_frames
from ...core.notices import say
from ..torch.operations import WAITS_FOR_BACKWARD


class _Held(NamedTuple):
    """An error. For a launch that CUDA has refused, the C++ may well handle that itself."""

    error: BaseException
    take_last_error: Callable[[], int] | None  # only for such a launch


_for_main_thread: list[_Held] = []


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of an extension, and raises the first error of its launches."""
    held: list[_Held] = []
    try:
        result = function(*args, **kwargs)
    except Exception:
        _raise_first(held, has_failed=True)
        raise
    _raise_first(held)
    return result


def _raise_first(held: list[_Held], has_failed: bool = False) -> None:
    # Taking the runtime's error keeps a later, innocent call from raising it again.
    takers = [each.take_last_error for each in held if each.take_last_error]
    is_unhandled = bool(takers and takers[0]()) or has_failed
    errors = [each.error for each in held if is_unhandled or not each.take_last_error]
    held.clear()
    if errors:
        error = next((each for each in errors if isinstance(each, KeyboardInterrupt)), errors[0])
        drop_own_frames(error)
        try:
            raise error from None
        finally:
            del error, errors  # or its traceback would hold it, and the user's tensors


def _of_caller(frame: Any) -> list[_Held] | None:
    """Returns the errors of the wrapped function that is running in a frame, if one is."""
    held: list[_Held] | None = frame.f_locals["held"] if frame.f_code is call.__code__ else None
    return held


def is_interrupted(caller: Any) -> bool:
    """Whether the C++ that this frame has called is on its way out, after an interrupt."""
    held = (caller and _of_caller(caller)) or _for_main_thread
    return any(isinstance(each.error, KeyboardInterrupt) for each in held)


def hold(error: BaseException, take_last_error: Callable[[], int] | None, caller: Any) -> bool:
    """Keeps an error. Returns whether the main thread is to raise it, as for an operator."""
    is_refusal = take_last_error is not None and isinstance(error, LaunchError)
    entry = _Held(error, take_last_error if is_refusal else None)
    if caller is not None and (held := _of_caller(caller)) is not None:
        held.append(entry)
        return False
    main = threading.main_thread().ident or 0
    is_awaited = caller is None and sys._current_frames()[main].f_code.co_name == WAITS_FOR_BACKWARD
    if threading.get_ident() == main:
        _for_main_thread.append(entry)
    elif is_awaited:  # the runtime's last error is this thread's own
        _for_main_thread.append(_Held(error, None))
    else:
        name = threading.current_thread().name
        say(f'in thread "{name}", where it cannot be raised, {type(error).__name__}: {error}')
    return bool(_for_main_thread)


def raise_on_main_thread() -> None:
    try:
        _raise_first(_for_main_thread)
    except BaseException as error:
        drop_own_frames(error)
        raise
