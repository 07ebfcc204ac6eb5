"""Keeps work on the default stream in order with a guard's stream.

A library with no current stream cannot follow a guard. CUDA orders its work with blocking streams
only, so a guard that has put the other libraries on a non-blocking one would introduce a race.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..core import bugs
from ..core.backend import backend_for, selection
from ..core.device import DeviceType
from ..core.errors import LaunchError, drop_own_frames
from ..core.stream import Stream
from .hook_points import Arguments, Keywords


def ordered_with_guard(
    function: Callable[..., Any], is_on_default_stream: Callable[[Arguments, Keywords], bool]
) -> Callable[..., Any]:
    """Wraps a launch or a copy, so that it runs after the guard's work, and later work after it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        needs_order = bool(selection.guarded_streams) and is_on_default_stream(args, kwargs)
        try:
            if needs_order:
                _order(default_goes_first=False)
            try:
                return function(*args, **kwargs)
            finally:
                if needs_order:
                    _order(default_goes_first=True)
        except BaseException as error:
            drop_own_frames(error)
            raise

    return call


def _order(default_goes_first: bool) -> None:
    with bugs.contained("a call on the default stream may race with the guard's stream"):
        try:
            if (guarded := _unordered_stream()) is None:
                return
            cuda = backend_for(DeviceType.CUDA)
            default = cuda.default_stream(guarded.device)
            if default_goes_first:
                cuda.order(guarded, default)
            else:
                cuda.order(default, guarded)
        except LaunchError as error:
            if not error.sticky:  # if CUDA has died, the library's own call says so
                raise


def _unordered_stream() -> Stream | None:
    """Returns the guard's stream on this GPU, if it is non-blocking and no capture is open."""
    if all(stream.blocking for stream in selection.guarded_streams):
        return None
    cuda = backend_for(DeviceType.CUDA)
    device = cuda.get_device()
    guarded = next((each for each in selection.guarded_streams if each.device == device), None)
    if guarded is None or guarded.blocking or cuda.is_capturing(cuda.get_stream(device)):
        return None
    return guarded
