"""`with device(...)`: the magic, for scripts and functions."""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from ..core.errors import Error, UsageError, shorten
from ..core.with_frames import has_ended
from ..marks.sites import Site, block_at, function_at, site_of
from .request import Request
from .scope import Scope, open_scopes

F = TypeVar("F", bound=Callable[..., Any])

# The open blocks. Not on the object, which may be entered again, also by other threads and tasks.
_entered: contextvars.ContextVar[tuple[Scope, ...]] = contextvars.ContextVar("blocks", default=())


def _still_open() -> tuple[Scope, ...]:
    return tuple(scope for scope in _entered.get() if scope.thread is not None)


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
    """A block, or a decorator, that runs on a device and a stream.

    It takes what `%%device` takes, and watches the block's calls. On leaving it waits, raises any
    failure of the block's work, and puts every library's device and stream back.
    """

    def __init__(
        self,
        device: Any = None,
        stream: Any = None,
        *,
        priority: str | None = None,
        check: bool = False,
        races: bool = False,
        nan: bool = False,
        trace: bool = False,
        step: bool = False,
    ) -> None:
        if inspect.isroutine(device) or inspect.isclass(device):
            raise UsageError("As a decorator, device needs its parentheses, as in @device(0).")
        self._request = Request(
            _several(device),
            _several(stream),
            priority,
            trace,
            step,
            check=check,
            races=races,
            nan=nan,
        )

    def __enter__(self) -> None:
        scope = self._new_scope(sys._getframe(1))
        before = _still_open()
        _refuse_interleaving(before)
        try:
            _entered.set((*before, scope))
            scope.__enter__()
        except BaseException as error:
            scope.leave(error)
            _entered.set(before)
            shorten(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope = None
        try:
            scope = self._innermost()
            scope.__exit__(kind, error, traceback)
        except KeyboardInterrupt as interrupt:
            (scope or self._innermost()).abandon(interrupt)
            raise
        except Error as failure:
            shorten(failure)
            raise
        finally:
            _entered.set(_still_open())

    def _new_scope(self, caller: FrameType) -> Scope:
        return Scope(self._request, block_at(caller))

    def _innermost(self) -> Scope:
        own = [scope for scope in _still_open() if scope.request is self._request]
        return [scope for scope in own if not has_ended(scope.frame)][-1]

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                "A generator runs after its call has returned. Put `with device(...)` inside it."
            )

        code = getattr(inspect.unwrap(function), "__code__", None)
        site = functools.partial(function_at, code) if code else site_of

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            block = _Call(self._request, site(sys._getframe(1)))
            try:
                with block:
                    return function(*args, **kwargs)
            except KeyboardInterrupt as interrupt:  # it may have come as `__exit__` started
                block.scope.abandon(interrupt)
                raise

        @functools.wraps(function)
        async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
            block = _Call(self._request, site(sys._getframe(1)))
            try:
                with block:
                    return await function(*args, **kwargs)
            except KeyboardInterrupt as interrupt:  # it may have come as `__exit__` started
                block.scope.abandon(interrupt)
                raise

        return cast(F, guarded_coroutine if inspect.iscoroutinefunction(function) else guarded)


class _Call(device):
    """The block around one call of a decorated function."""

    def __init__(self, request: Request, site: Site) -> None:
        self._request = request
        self.scope = Scope(request, site)

    def _new_scope(self, caller: FrameType) -> Scope:
        return self.scope
