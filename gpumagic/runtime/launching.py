"""Checked launches, waits, and annotations."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import Error, LaunchError, UsageError, shorten
from ..core.stream import Stream
from ..faults import blame, launch_checks, report, sites, trail, waiting
from ..faults.sites import Site, block_at, site_of
from ..faults.trail import Trail
from ..libraries import recognise
from .devices import choose, cuda_is_steerable, current_device
from .scope import open_scopes
from .streams import current_stream


@contextlib.contextmanager
def _marked(stream: Stream, site: Site) -> Iterator[None]:
    """Sets the block's work apart on the stream, under a site of its own."""
    around = trail.current()
    if around is not None and stream in around.streams:
        statement = around.statement
        around.advance(site._replace(iterations=statement.iterations) if statement else site)
        try:
            yield
            around.advance(statement)
        except BaseException as error:
            report.explain(error)
            around.advance(statement, step=False)
            raise
        return
    own = Trail([stream])
    try:
        own.open(site._replace(lines=None))
        own.advance(site)
        yield
        own.advance(None)
    except Exception as error:
        report.explain(error)
        raise
    finally:
        own.close()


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
    stream = backend.get_stream(device)
    with _marked(stream, site):
        if device.type is DeviceType.CPU:
            open_trail = trail.current()
            assert open_trail is not None and open_trail.site is not None
            call = functools.partial(_run_on_host, call, open_trail.site, stream)
        elif recognise.is_raw_kernel(function):
            launch_checks.check(function, device, args, kwargs)
        backend.submit(stream, call)
    if device.type is DeviceType.CPU and open_scopes() and open_scopes()[-1].substitute:
        # Code written for a GPU goes on to plain NumPy calls, which no stream orders.
        backend.record(stream).wait()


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
    with _waiting():
        backend_for(device.type).check(device)


def synchronize() -> None:
    """Waits for all work on the current device, and raises its failure. Ctrl-C breaks the wait."""
    stream = current_stream()
    scopes = open_scopes()
    beside = scopes[-1].streams if scopes else []
    others = [
        s for s in beside if s.device != stream.device and s.device.type is stream.device.type
    ]
    with _waiting():
        waiting.for_streams([stream, *others], None)


@contextlib.contextmanager
def _waiting() -> Iterator[None]:
    """A wait queues no work, so it must not count as an unfinished statement."""
    around = trail.current()
    statement = around.statement if around else None
    try:
        if around is not None:
            around.advance(None)
        yield
    except LaunchError as error:
        report.explain(error, waited=True)
        shorten(error)
        raise
    finally:
        if around is not None:
            around.advance(statement, step=False)


class annotate:
    """Adds a line to the message stack of a failure in the block, or launched in it."""

    def __init__(self, text: str) -> None:
        self._text = str(text)
        self._outer: list[tuple[tuple[str, ...], Trail | None]] = []

    def __enter__(self) -> None:
        before = sites.annotated.get()
        around, own = trail.current(), None
        if around is not None:
            statement = around.statement
            around.advance(None)
            sites.annotated.set((self._text, *before))
            around.advance(statement)
        else:
            sites.annotated.set((self._text, *before))
            own = _trail_outside_guards(block_at(sys._getframe(1)))
        self._outer.append((before, own))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        before, own = self._outer.pop()
        try:
            if error is not None and report.is_failure(error):
                report.explain(error)
            elif isinstance(error, Error):
                error.append_message(self._text)
        finally:
            sites.annotated.set(before)
            if own is not None:
                own.close()
        if around := trail.current():
            around.advance(around.statement, step=error is None)


def _trail_outside_guards(site: Site) -> Trail | None:
    """Marks for a library's own launches, on a GPU that is in use already."""
    if not cuda_is_steerable():
        return None
    from ..backends.cuda import backend

    device = current_device()
    if device.type is not DeviceType.CUDA or not backend.in_use(device):
        return None
    own = Trail([backend.get_stream(device)])
    own.open(site._replace(lines=None))
    own.advance(site)
    return own
