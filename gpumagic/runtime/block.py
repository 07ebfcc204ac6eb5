"""`with device(...)`: the magic, for scripts and functions."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..core.errors import Error, UsageError, shorten
from ..faults.sites import Site, block_at, site_of
from .request import Request
from .scope import Scope, open_scopes

F = TypeVar("F", bound=Callable[..., Any])

# Not kept on the object, which may be entered again, also by other threads and tasks.
_entered: contextvars.ContextVar[tuple[Scope, ...]] = contextvars.ContextVar("blocks", default=())


def _several(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        return tuple(part.strip() for part in value.split(","))
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def _refuse_interleaving(own: tuple[Scope, ...]) -> None:
    scopes = open_scopes()
    if scopes and not scopes[-1].is_cell and scopes[-1] not in own:
        raise UsageError(
            "Another asyncio task is inside `with device(...)`, and a thread has one device. "
            "Await outside the block, or run each task's block with asyncio.to_thread."
        )


class device:
    """Runs a block, or a decorated function, on a device and a stream.

    It takes what `%%device` takes. On leaving it waits, raises any failure of the block's work,
    and puts every library's device and stream back.
    """

    def __init__(self, device: Any = None, stream: Any = None, *, priority: str | None = None):
        self._request = Request(_several(device), _several(stream), priority)

    def __enter__(self) -> None:
        self._enter(block_at(sys._getframe(1)))

    def _within(self, site: Site) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        self._enter(site)
        stack.push(self)
        return stack

    def _enter(self, site: Site) -> None:
        scope = Scope(self._request, site)
        before = _entered.get()
        _refuse_interleaving(before)
        try:
            _entered.set((*before, scope))
            scope.__enter__()
        except BaseException as error:
            scope._leave(error)
            _entered.set(before)
            shorten(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        *outer, scope = _entered.get()
        try:
            scope.__exit__(kind, error, traceback)
        except Error as failure:
            shorten(failure)
            raise
        finally:
            _entered.set(tuple(outer))

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                "A generator runs after its call has returned. Put `with device(...)` inside it."
            )

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._within(site_of(sys._getframe(1))):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self._within(site_of(sys._getframe(1))):
                return await function(*args, **kwargs)

        return cast(F, guarded_coroutine if inspect.iscoroutinefunction(function) else guarded)
