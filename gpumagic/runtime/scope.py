"""A guarded block from entry to exit: guards, order, marks, the wait and the check."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence

from ..backends import presence
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import LaunchError
from ..core.guards import DeviceGuard, Guard
from ..core.notices import say_once
from ..core.stream import Stream
from ..faults import echoes, notebook, output, report, waiting
from ..faults.sites import Site
from ..faults.trail import Trail
from . import activity
from .devices import cuda_is_steerable
from .request import Request, resolve


class _Open(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


_open = _Open()


def open_scopes() -> Sequence[Scope]:
    """This thread's, outermost first."""
    return _open.scopes


class Scope(Guard):
    """`site` is where the block begins. With `whole_device`, it waits for other streams too."""

    def __init__(self, request: Request, site: Site, whole_device: bool) -> None:
        super().__init__()
        self.request = request
        self.site = site
        self.streams: list[Stream] = []
        self.substitute = False
        self._whole_device = whole_device
        self._previous: list[Stream] = []
        self._trail: Trail | None = None

    def _apply(self) -> None:
        try:
            self._enter()
        except Exception as error:
            report.explain(error, waited=True)
            raise

    def _enter(self) -> None:
        plan = resolve(self.request)
        self._backend = backend = backend_for(plan.devices[0].type)
        inherited = bool(_open.scopes) and _open.scopes[-1].substitute
        self.substitute = plan.substitute or inherited
        self._undo.push("the open guards", self._unlist)
        _open.scopes.append(self)
        if plan.devices[0].type is DeviceType.CPU:
            self._save_cuda()
        guard = DeviceGuard(plan.devices[0])
        self._undo.push("the current device", functools.partial(guard._leave, None))
        guard.__enter__()
        if notebook.running.cell is not None:
            shown = functools.partial(setattr, activity, "device", activity.device)
            self._undo.push("the panel's device", shown)
            activity.device = plan.devices[0]
        self._undo.push("the current streams", backend.save_streams(None))
        self._previous = [backend.get_stream(device) for device in plan.devices]
        self.streams = plan.streams or self._previous
        for stream, previous in zip(plan.streams or (), self._previous, strict=False):
            backend.order(stream, previous)
            backend.set_stream(stream)
        self._on_gpu = plan.devices[0].type is DeviceType.CUDA
        if self._on_gpu:
            self._undo.push("the output", functools.partial(output.detach, self))
            if output.in_notebook():
                output.attach(self)
        self._open_trail()

    def _open_trail(self) -> None:
        self._trail = trail = Trail(self.streams, self.request.step)
        self._undo.push("the marks", trail.close)
        trail.open(self.site._replace(lines=None))
        if self.request.trace and not all(map(self._backend.writes_counters, self.streams)):
            say_once("no marks", "this driver cannot write marks, so --trace runs as --step.")
            trail.stepping = True
            trail.step()
        trail.advance(self.site if self.site.lines else None)

    def _unlist(self) -> None:
        if self in _open.scopes:
            _open.scopes.remove(self)

    def _save_cuda(self) -> None:
        """The body of a CPU block may switch GPUs too."""
        if cuda_is_steerable():
            cuda = backend_for(DeviceType.CUDA)
            self._undo.push("the current GPU", cuda.save_device())
            self._undo.push("the GPUs' streams", cuda.save_streams(None))
        elif not presence.cuda_started():
            self._undo.push("the current GPU", _reset_cuda)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = error
        try:
            self._finish(error)
        except BaseException as raised:
            failure = raised
            if not isinstance(raised, Exception):
                self._hand_over()
            raise
        finally:
            super().__exit__(kind, failure, traceback)

    def _finish(self, error: BaseException | None) -> None:
        if error is None:
            self.wait()
        elif isinstance(error, Exception):
            report.explain(error)
            self._wait_despite(error)
        else:
            self._hand_over()

    def _wait_despite(self, error: Exception) -> None:
        """The next cell must not race with this one's work, and its fault belongs here."""
        try:
            self.wait(report_echo=False)
        except LaunchError as also:
            if report.is_explained(also):
                error.add_note(f"Work queued before this error failed too: {also}")

    def _hand_over(self) -> None:
        """After an interrupt the work goes on, so the streams of before must wait for it."""
        for stream, previous in zip(self.streams, self._previous, strict=True):
            with contextlib.suppress(LaunchError):
                self._backend.order(previous, stream)

    def wait(self, report_echo: bool = True) -> None:
        """Waits for the block's work so far, interruptibly, and raises its failure."""
        assert self._trail is not None
        self._trail.advance(None, step=report_echo)
        try:
            if self._on_gpu:
                output.attach(self)
            if waiting.for_streams(self.streams, self._whole_device):
                self._trail.settle()
            if self._on_gpu:
                output.flush()
        except LaunchError as error:
            if report_echo or not echoes.is_echo(error):
                report.explain(error, waited=True)
            raise


def _reset_cuda() -> None:
    if cuda_is_steerable():
        from ..backends.cuda import backend

        backend.reset()
