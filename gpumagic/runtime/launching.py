"""Checked launches, waits, and annotations."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import Error, LaunchError, UsageError, shorten
from ..core.guards import Guard
from ..core.stream import Stream
from ..faults import blame, launch_checks, report, sites, trail, waiting
from ..faults.sites import Site, block_at, site_of
from ..faults.trail import Trail
from ..libraries import recognise
from .devices import choose, cuda_is_steerable, current_device
from .scope import open_scopes
from .streams import current_stream


class _Aside(Guard):
    """Takes the place of the statement that is running, which goes on afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._around: Trail | None = None
        self._statement: Site | None = None

    def run(self, body: Callable[[], object]) -> None:
        """Unlike a bare `with`, this survives an interrupt as `__exit__` starts."""
        try:
            with self:
                body()
        except KeyboardInterrupt as interrupt:
            self._abandon(interrupt)
            raise

    def _pause(self, around: Trail) -> None:
        self._around, self._statement = around, around.statement
        self._undo.push("the marks", self._resume)

    def _resume(self, step: bool = False) -> None:
        if self._around is not None:
            self._around.advance(self._statement, step)
            self._around = None

    def _open_own_trail(self, stream: Stream, site: Site) -> None:
        own = Trail([stream])
        self._undo.push("the marks", own.close)
        own.open(site._replace(lines=None))
        own.advance(site)


class _Launch(_Aside):
    """Sets the block's work apart on the current stream, under a site of its own."""

    def __init__(self, device: Device, site: Site) -> None:
        super().__init__()
        self._device = device
        self._site = site

    def _apply(self) -> None:
        self.stream = backend_for(self._device.type).get_stream(self._device)
        around, site = trail.current(), self._site
        if around is not None and self.stream in around.streams:
            self._pause(around)
            statement = around.statement
            around.advance(site._replace(iterations=statement.iterations) if statement else site)
            return
        try:
            self._open_own_trail(self.stream, site)
        except Exception as error:
            report.explain(error)
            raise

    def _finish(self, error: BaseException | None) -> None:
        if error is not None:
            report.explain(error)
        elif self._around is not None:
            self._resume(step=True)
        elif own := trail.current():
            own.advance(None)


def launch(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Calls `function(*args, **kwargs)` in order on the current stream.

    On a GPU the call is made at once, since it only queues work. On the CPU it runs on the
    stream's thread. A failure is reported later, with the place of this launch.
    """
    if not callable(function):
        raise UsageError(f"launch() takes a kernel or a function first, not {function!r}.")
    device = current_device()
    site = site_of(sys._getframe(1), recognise.kernel_name(function))
    call: Callable[[], object] = functools.partial(function, *args, **kwargs)
    if device.type is DeviceType.CUDA:
        choose(device)
    backend = backend_for(device.type)
    marked = _Launch(device, site)

    def submit() -> None:
        job = call
        if device.type is DeviceType.CPU:
            open_trail = trail.current()
            assert open_trail is not None and open_trail.site is not None
            job = functools.partial(_run_on_host, call, open_trail.site, marked.stream)
        elif recognise.is_raw_kernel(function):
            launch_checks.check(function, device, args, kwargs)
        backend.submit(marked.stream, job)

    marked.run(submit)
    if device.type is DeviceType.CPU and open_scopes() and open_scopes()[-1].substitute:
        # Code written for a GPU goes on to plain NumPy calls, which no stream orders.
        backend.record(marked.stream).wait()


def _run_on_host(call: Callable[[], object], site: Site, stream: Stream) -> None:
    try:
        call()
    except BaseException as cause:
        text = str(cause).partition("\n")[0]
        error = LaunchError(f"{type(cause).__name__}: {text}" if text else type(cause).__name__)
        report.set_origin(error, blame.at_site(site, "queued", stream.device, stream.name))
        below = cause.__traceback__.tb_next if cause.__traceback__ else None
        raise error from cause.with_traceback(below)


def launch_check() -> None:
    """Raises a failure that is already known on the current device. It does not wait."""
    device = current_device()
    _Wait().run(lambda: backend_for(device.type).check(device))


def synchronize() -> None:
    """Waits for all work on the current device, and raises its failure. Ctrl-C breaks the wait."""
    _Wait().run(_wait_for_device)


def _wait_for_device() -> None:
    stream = current_stream()
    scopes = open_scopes()
    beside = scopes[-1].streams if scopes else []
    others = [
        s for s in beside if s.device != stream.device and s.device.type is stream.device.type
    ]
    waiting.for_streams([stream, *others], None)


class _Wait(_Aside):
    """A wait queues no work, so it must not count as an unfinished statement."""

    def _apply(self) -> None:
        if around := trail.current():
            self._pause(around)
            around.advance(None)

    def run(self, body: Callable[[], object]) -> None:
        try:
            super().run(body)
        except LaunchError as error:
            shorten(error)
            raise

    def _finish(self, error: BaseException | None) -> None:
        if isinstance(error, LaunchError):
            report.explain(error, waited=True)


class _Annotation(_Aside):
    def __init__(self, text: str, frame: FrameType) -> None:
        super().__init__()
        self._text = text
        self._site = None if trail.current() else block_at(frame)

    def _apply(self) -> None:
        self._before = sites.annotated.get()
        if around := trail.current():
            self._pause(around)
            around.advance(None)
        self._undo.push("the annotations", functools.partial(sites.annotated.set, self._before))
        sites.annotated.set((self._text, *self._before))
        if around is not None:
            around.advance(self._statement)
        elif self._site is not None and (stream := _stream_in_use()):
            self._open_own_trail(stream, self._site)

    def _finish(self, error: BaseException | None) -> None:
        if error is not None and report.is_failure(error):
            report.explain(error)
        elif isinstance(error, Error):
            error.append_message(self._text)
        if self._around is not None:
            self._statement = self._around.statement
            sites.annotated.set(self._before)
            self._resume(step=error is None)


class annotate:
    """Adds a line to the message stack of a failure in the block, or launched in it."""

    def __init__(self, text: str) -> None:
        self._text = str(text)
        self._open: list[_Annotation] = []

    def __enter__(self) -> None:
        block = _Annotation(self._text, sys._getframe(1))
        try:
            self._open.append(block)
            block.__enter__()
        except BaseException as error:
            block._leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        block = None
        try:
            block = self._innermost()
            block.__exit__(kind, error, traceback)
        except KeyboardInterrupt as interrupt:
            (block or self._innermost())._abandon(interrupt)
            raise
        finally:
            if block in self._open:
                self._open.remove(block)

    def _innermost(self) -> _Annotation:
        """This thread's, since threads may share the object."""
        own = [block for block in self._open[:] if block._thread == threading.get_ident()]
        return (own or self._open)[-1]


def _stream_in_use() -> Stream | None:
    """Where a library's own launches go, on a GPU that is in use already."""
    if not cuda_is_steerable():
        return None
    from ..backends.cuda import backend

    device = current_device()
    in_use = device.type is DeviceType.CUDA and backend.in_use(device)
    return backend.get_stream(device) if in_use else None
