"""Turns --nan on and off. Nothing else in this package is loaded until PyTorch is."""

import threading
from typing import TYPE_CHECKING, Any

from ..core.errors import NanError
from ..core.notices import say
from ..libraries.imports import when_imported
from ..session import session

if TYPE_CHECKING:
    from .hooks import Hooks

hooks: "Hooks | None" = None  # None while it is off, or PyTorch has not been imported
_torch: Any = None


def turn(user: object, on: bool) -> None:
    """Adds or removes a user of --nan. It follows each thread that has any."""
    if on:
        session.nan_users[user] = threading.get_ident()
        session.once(_prepare)
    elif session.nan_users.pop(user, None) is None:
        return
    _follow_users()


def finish() -> None:
    """Raises NanError for a bad gradient that no optimizer has taken, as a block ends."""
    if hooks is not None:
        with hooks.probing():
            hooks.sinks.at_the_end()


def _prepare() -> None:
    session.undo.callback(_follow_users)
    session.undo.callback(session.nan_users.clear)
    session.after_cell.append(_after_cell)
    when_imported("torch", _on_import)


def _on_import(torch: Any) -> None:
    global _torch
    _torch = torch
    _follow_users()


def _follow_users() -> None:
    global hooks
    if hooks is None and session.nan_users and _torch is not None:
        from .hooks import Hooks

        hooks = Hooks(_torch)
        when_imported("torch._dynamo.eval_frame", _keep_eager)
    if hooks is not None and session.nan_users:
        hooks.follow_this_thread(threading.get_ident() in session.nan_users.values())
    elif hooks is not None:
        hooks.remove()
        hooks = None


def _keep_eager(frames: Any) -> None:
    if hooks is not None:
        hooks.keep_eager(frames)


def _after_cell() -> None:
    try:
        finish()
    except NanError as error:  # it is too late to fail the cell
        from ..faults.explain import explain

        explain(error)
        say(str(error))
    if hooks is not None:
        hooks.sinks.start_counting()
