"""Turning the watching of calls on, and their checks."""

import functools
import sys
from typing import Any

from ..core import bugs
from ..libraries import hook_points
from ..libraries.imports import when_imported
from ..libraries.library import Library, Watching
from ..libraries.registry import LIBRARIES
from ..session import RACES_EVERYWHERE, session

_CHECKED = [
    each for each in LIBRARIES if type(each.watching).follow_checks is not Watching.follow_checks
]


def install() -> None:
    """Wraps each library's hook points, now or when it is imported. Give it to `session.once`."""
    for library in LIBRARIES:
        if type(library.watching).intercept is not Watching.intercept:
            when_imported(library.module, functools.partial(_intercept, library))


def _intercept(library: Library, module: Any) -> None:
    from .calls import watched

    hook_points.attempt(library.name, lambda: library.watching.intercept(module, watched))


def turn(on: bool, requested: bool = True) -> None:
    """Turns watching on or off outside guards. Inside one, calls are always watched.

    Unless the user has `requested` it, hooks that could change a program stay out.
    """
    session.watch, session.watch_was_requested = on, requested
    if on:
        begin()


def begin() -> None:
    """Puts in whichever hooks are out. Call it when something has begun to need them."""
    session.once(install)
    _tell_hooks()


def _tell_hooks() -> None:
    for callback in session.on_watching:
        with bugs.contained("some calls are not watched"):
            callback()


def check_everywhere(on: bool) -> None:
    session.check = on
    turn_checks(session, on)


def races_everywhere(on: bool) -> None:
    turn_checks(RACES_EVERYWHERE, on, races=True)


def turn_checks(user: object, on: bool, races: bool = False) -> None:
    """Adds or removes a user of the checks. They are on, for every thread, while there is any."""
    if on and races:
        session.races.add(user)
    else:
        session.races.discard(user)
    if on:
        session.once(_prepare_checks)
        session.checks.add(user)
        begin()
    elif user not in session.checks:
        return
    else:
        session.checks.discard(user)
        _tell_hooks()
    _follow_checks()


def _prepare_checks() -> None:
    session.undo.callback(_follow_checks)
    session.undo.callback(session.checks.clear)
    session.before_cell.append(_follow_checks)  # the last cell may have chosen an allocator
    for library in _CHECKED:
        when_imported(library.module, lambda _: _follow_checks())


def _follow_checks() -> None:
    for library in _CHECKED:
        if module := sys.modules.get(library.module):
            with bugs.contained(f"{library.name} is not fully checked"):
                library.watching.follow_checks(module, bool(session.checks))
