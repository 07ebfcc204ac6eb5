"""Turning the watching of calls on."""

import functools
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
