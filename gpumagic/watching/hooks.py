"""Turning the watching of calls on, and their checks."""

import functools
import sys
from typing import Any

from ..libraries import seams
from ..libraries.imports import when_imported
from ..libraries.library import Library
from ..libraries.registry import LIBRARIES
from ..session import session


def install() -> None:
    """Wraps each library's seams, now or when it is imported. Give it to `session.once`."""
    for library in LIBRARIES:
        if type(library).intercept is not Library.intercept:
            when_imported(library.module, functools.partial(_intercept, library))


def _intercept(library: Library, module: Any) -> None:
    from .calls import watched

    seams.attempt(library.name, lambda: library.intercept(module, watched))


def turn(on: bool) -> None:
    """Outside guards. Inside one, calls are always watched."""
    session.watch = on
    if on:
        session.once(install)


def check_everywhere(on: bool) -> None:
    session.check = on
    turn_checks(session, on)


def turn_checks(user: object, on: bool) -> None:
    """They are on, for every thread, while any user wants them."""
    if on:
        session.once(install)
        session.once(_prepare_checks)
        session.checks.add(user)
    elif user not in session.checks:
        return
    else:
        session.checks.discard(user)
    _follow_checks()


def _prepare_checks() -> None:
    session.undo.callback(_follow_checks)
    session.undo.callback(session.checks.clear)
    session.before_cell.append(_follow_checks)  # the last cell may have chosen an allocator
    when_imported("cupy", lambda _: _follow_checks())


def _follow_checks() -> None:
    if hasattr(cupy := sys.modules.get("cupy"), "RawKernel"):
        from ..checks import bands
        from . import checking

        bands.turn(cupy, bool(session.checks))
        if session.checks:
            checking.name_unwatched_kernels()
