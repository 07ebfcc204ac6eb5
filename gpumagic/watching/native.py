"""A call of a C++ extension's function, which may make any number of launches."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..core import bugs, codes
from ..core.errors import drop_own_frames
from ..core.notices import say_once
from ..faults import refusals, remedies
from ..faults.raising import HIDDEN
from ..libraries import recognise
from ..libraries.hook_points import NativeCall
from ..marks import sites, sources, stacks
from ..nan import switch as nan
from ..session import session


def wrap(plain: Callable[..., Any], watched: Callable[..., Any], native: NativeCall) -> Any:
    """Returns the function as one watched call, unless each of its launches is being watched."""

    def as_an_operation(*args: Any, **kwargs: Any) -> Any:
        if nan.hooks is None:
            return plain(*args, **kwargs)
        launch = functools.partial(plain, *args, **kwargs)
        return nan.hooks.run_kernel(native.name, launch, [*args, *kwargs.values()])

    def call(*args: Any, **kwargs: Any) -> Any:
        # An error that was there before is not this call's.
        is_clean = session.is_watching() and not native.last_error()
        if is_clean:
            refusals.note(0, None)
        try:
            result = (as_an_operation if native.is_redirected() else watched)(*args, **kwargs)
        except BaseException as error:
            if is_clean and (code := recognise.cuda_code(error)) in codes.OF_A_LAUNCH:
                refusals.note(code, _site(native))
            drop_own_frames(error)
            raise
        if is_clean and (left := native.last_error()) in codes.OF_A_LAUNCH:
            with bugs.contained("a refused launch was not reported"):
                _say_refused(native, left)
        elif is_clean:
            refusals.note(0, None)
        return result

    return call


def _site(native: NativeCall) -> sites.Site:
    found = stacks.walk(sys._getframe(), HIDDEN)
    return sites.of_call(found, native.name, sites.Call(is_kernel=False))


def _say_refused(native: NativeCall, code: int) -> None:
    refusals.note(code, site := _site(native))
    place = "".join(f"{sources.describe(line)}\n  " for line in site.located()[:1])
    advice = (
        "" if session.checks else f" {remedies.turn_on('check')} names the kernel and its sizes."
    )
    say_once(
        ("refused", site.cell, place, code),
        f"{place}a launch in {native.name} was refused, and its kernel did not run: "
        f"{codes.headline(code)}. {refusals.STAYS}{advice}",
    )
