"""Checked launches, and waits."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError, UsageError, shorten
from ..core.report import Certainty
from ..core.stream import Stream
from ..faults import attached, locating, stuck
from ..faults.explain import explaining
from ..libraries import recognise
from ..libraries.hook_points import HookPoint, Kind
from ..marks import tracker, waiting
from ..marks.sites import Call, Site, site_of
from ..watching import calls
from .devices import choose, current_device
from .scope import open_scopes
from .section import Section
from .streams import current_stream


class _Launch(Section):
    """The launch of a Python function, whose work has a site of its own on the current stream."""

    def __init__(self, device: Device, site: Site) -> None:
        super().__init__()
        self._device = device
        self._site = site

    def _apply(self) -> None:
        self.stream = backend_for(self._device.type).get_stream(self._device)
        around, site = tracker.current(), self._site
        if around is not None and self.stream in around.streams:
            self._pause(around)
            statement = around.statement
            around.advance(site._replace(iterations=statement.iterations) if statement else site)
        else:
            self._open_own_tracker(self.stream, site)

    def _finish(self, error: BaseException | None) -> None:
        if error is None and self._around is not None:
            self._resume(step=True)
        elif error is None and (own := tracker.current()):
            own.advance(None)


def launch(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Calls `function(*args, **kwargs)` in order on the current stream.

    On a GPU the call is made at once, since it only queues work. On the CPU it runs on the
    stream's thread. If it fails, a later wait or check names this line.
    """
    if not callable(function):
        raise UsageError(f"launch() takes a kernel or a function first, not {function!r}.")
    device = current_device()
    call: Callable[[], object] = functools.partial(function, *args, **kwargs)
    if device.type is DeviceType.CUDA:
        choose(device)
        library = recognise.of(function)
        with explaining():
            target = library.watching.locate(function, kwargs)
        if target is not None:
            describe = functools.partial(library.watching.describe, function, args, kwargs)
            point = HookPoint(
                Kind.KERNEL, library.packages, lambda *_: target, lambda *_: describe()
            )
            with explaining():
                calls.watched(call, point, explicit=True)()
            return
    name = recognise.kernel_name(function)
    site = site_of(sys._getframe(1))._replace(kernel=name, call=Call())
    backend = backend_for(device.type)
    marked = _Launch(device, site)

    def submit() -> None:
        job = call
        if device.type is DeviceType.CPU:
            active = tracker.current()
            assert active is not None and active.site is not None
            job = functools.partial(_run_on_host, call, active.site, marked.stream)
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
        attached.set_origin(error, locating.at_site(site, Certainty.QUEUED, stream))
        below = cause.__traceback__.tb_next if cause.__traceback__ else None
        raise error from cause.with_traceback(below)


def launch_check() -> None:
    """Raises a failure that is already known on the current device. It does not wait."""
    device = current_device()
    _Wait().run(lambda: backend_for(device.type).check(device))


def synchronize() -> None:
    """Waits for all work on the current device, and raises its failure. Ctrl-C breaks the wait."""
    try:
        _Wait().run(_wait_for_device)
    except KeyboardInterrupt:
        stuck.say_what_goes_on()
        raise


def _wait_for_device() -> None:
    stream = current_stream()
    scopes = open_scopes()
    beside = scopes[-1].streams if scopes else []
    others = [
        s for s in beside if s.device != stream.device and s.device.type is stream.device.type
    ]
    waiting.for_streams([stream, *others], None)


class _Wait(Section):
    """A wait. It queues no work, so it must not count as an unfinished statement."""

    def _apply(self) -> None:
        if around := tracker.current():
            self._pause(around)
            around.advance(None)

    def run(self, body: Callable[[], object]) -> None:
        try:
            super().run(body)
        except LaunchError as error:
            shorten(error)
            raise
