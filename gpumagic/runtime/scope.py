"""A guarded block from entry to exit: guards, order, marks, the wait and the check."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence

from ..backends.cuda import detect, driver
from ..core import ranks
from ..core.backend import backend_for, selection
from ..core.device import DeviceType
from ..core.errors import LaunchError
from ..core.guards import DeviceGuard, Guard, close_abandoned
from ..core.notices import say, say_once
from ..core.stream import Stream
from ..faults import attached, blame, output
from ..faults.explain import explain, is_repeat
from ..marks import waiting
from ..marks.sites import Site
from ..marks.stream_marks import all_marks, marks_of
from ..marks.tracker import Tracker
from ..nan import switch as nan
from ..session import session
from ..watching import hooks
from . import activity, last_errors, pending
from .ordering import Ordering
from .request import Plan, Request, resolve
from .timing import Stopwatch


class _Open(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.left_running: pending.Pending | None = None  # by the cell that is ending


_open = _Open()
_cuda = functools.partial(backend_for, DeviceType.CUDA)


def open_scopes() -> Sequence[Scope]:
    """Returns this thread's open blocks, outermost first."""
    return _open.scopes


def close_leaked() -> None:
    """Unwinds, after a cell, what an interrupt kept this thread's blocks from leaving.

    A block stays open if its function is running or suspended, or if it was entered by hand.
    """
    close_abandoned()
    left, _open.left_running = _open.left_running, None
    if left is not None and not left.ended:
        pending.add(left)


class Scope(Guard):
    """A guarded block that begins at `site`. A cell has an `ordering`, and waits for more."""

    def __init__(self, request: Request, site: Site, ordering: Ordering | None = None) -> None:
        super().__init__()
        self.request = request
        self.site = site
        self.ordering = ordering or Ordering()
        self.streams: list[Stream] = []
        self.substitute = False
        self.stopwatch: Stopwatch | None = None
        self.left_running: pending.Pending | None = None
        self.is_cell = ordering is not None
        self._run: activity.Run | None = None  # unless the guard around it stands for it
        self._previous: list[Stream] = []
        self._steps: object = None
        self._last_error: int | None = None  # the runtime's, as an outermost block on a GPU began
        self._owes_wait = False  # the body's work has been neither waited for nor handed over

    def _report(self, error: BaseException | None) -> None:
        explain(error)

    def _apply(self) -> None:
        if pending.exists() and not _open.scopes:
            pending.check()
        plan = resolve(self.request)
        outer = _open.scopes[-1] if _open.scopes else None
        self.substitute = plan.substitute or (outer is not None and outer.substitute)
        self._on_gpu = any(device.type is DeviceType.CUDA for device in plan.devices)
        self._undo.push("the open guards", self._withdraw)
        _open.scopes.append(self)
        self._set_device(plan)
        self._set_streams(plan)
        if outer is None or plan.after is not None:
            self.ordering.begin(self.streams, self.request.asynchronous, plan.after)
        if self.request.asynchronous:
            stop = functools.partial(setattr, selection, "streams_set", selection.streams_set)
            self._undo.push("the list of streams", stop)
            selection.streams_set = []
        if self.request.is_checked:
            self._undo.push("the checks", functools.partial(hooks.turn_checks, self, False))
            hooks.turn_checks(self, True, self.request.races)
        if self.request.nan:
            self._undo.push("--nan", functools.partial(nan.turn, self, False))
            nan.turn(self, True)
        if self._on_gpu:
            self._undo.push("the watching", functools.partial(session.guards.pop, self, None))
            session.guards[self] = self.request.trace or self.request.step
            hooks.begin()
            self._undo.push("the output", functools.partial(output.detach, self))
            if output.in_notebook():
                output.attach(self)
        self._open_tracker()
        if self._on_gpu and outer is None:
            self._last_error = last_errors.peek()
        if (
            self._on_gpu
            and self._tracker.stepping
            and not any(each._steps for each in _open.scopes)
        ):
            from ..watching.steps import Steps  # which only --step needs

            self._steps = Steps(self._undo)
        if outer is None or not set(self.streams) <= set(outer.streams):
            self._begin_run()
        if self.request.time:
            self.stopwatch = Stopwatch(self.streams)
        self._owes_wait = True

    def _begin_run(self) -> None:
        self._undo.push("the timeline", self._end_run)
        keys = tuple([(stream.device, stream.handle) for stream in self.streams])
        beside = pending.exists() and pending.running()
        is_block = not (self.is_cell or beside)
        self._run = activity.begin(self.site.cell or session.cell, keys, is_block)
        self._run.first_marks = {each: each.last_number() for each in map(marks_of, self.streams)}
        # Work with no header may be ahead of it too.
        is_behind = (
            self.is_cell
            and self._on_gpu
            and (self.request.asynchronous or any(each.next_call() for each in all_marks()))
        )
        if beside or is_behind:
            pending.time_start(self._run, self.streams)

    def _end_run(self) -> None:
        if self._run is not None:
            if self._run.start is None:
                pending.note_ends()
            self._run.note_last_marks()
            self._run.finish()

    def _hand_run_to(self, left: pending.Pending, error: BaseException | None) -> None:
        """Gives the timeline's run to the pending work, so that it ends when that work does."""
        if (run := self._run) is None:
            return
        run.note(error)
        run.note_last_marks()
        left.when_ended.append(run.finish)
        left.when_retired.append(run.note_late_failure)
        self._run = None

    def _withdraw(self) -> None:
        if self in _open.scopes:
            _open.scopes.remove(self)

    def _set_device(self, plan: Plan) -> None:
        device = plan.devices[0]
        if device.type is DeviceType.CPU:
            self._save_cuda()
        guard = DeviceGuard(device)
        self._undo.push("the current device", functools.partial(guard.leave, None))
        guard.__enter__()
        if session.running.cell is not None or ranks.engine() is not None:
            shown = functools.partial(setattr, activity, "device", activity.device)
            self._undo.push("the panel's device", shown)
            activity.device = device

    def _save_cuda(self) -> None:
        """Saves the current GPU and streams, which the body of a CPU block may switch too."""
        if driver.ready():
            self._undo.push("the current GPU", _cuda().save_device())
            self._undo.push("the GPUs' streams", _cuda().save_streams(None))
        elif not detect.cuda_started():
            self._undo.push("the current GPU", lambda: _cuda().reset() if driver.ready() else None)

    def _set_streams(self, plan: Plan) -> None:
        for kind in {device.type for device in plan.devices}:
            self._undo.push("the current streams", backend_for(kind).save_streams(None))
        self._previous = [backend_for(d.type).get_stream(d) for d in plan.devices]
        self.streams = plan.streams or self._previous
        for stream, previous in zip(self.streams, self._previous, strict=True):
            # One library's own current stream becomes every library's.
            if plan.streams or (stream.device.type is DeviceType.CUDA and stream.owner):
                backend = backend_for(stream.device.type)
                if plan.after is None and not self._may_overlap(previous):
                    backend.order(stream, previous)
                backend.set_stream(stream)
        outer = selection.guarded_streams
        restore = functools.partial(setattr, selection, "guarded_streams", outer)
        self._undo.push("the guarded streams", restore)
        selection.guarded_streams = (*self.streams, *outer)

    def _may_overlap(self, previous: Stream) -> bool:
        """Whether the earlier stream holds just an --async cell, as under `%device --async`."""
        if not self.request.asynchronous or previous.name == "default":
            return False
        return any(previous in each.streams for each in pending.running())

    def _open_tracker(self) -> None:
        self._tracker = tracker = Tracker(self.streams, explain, self.request.step)
        self._undo.push("the marks", tracker.close)
        tracker.open(Site(self.site.cell, self.site.file))
        if self.request.trace and not all(
            backend_for(stream.device.type).writes_counters(stream) for stream in self.streams
        ):
            say_once("no marks", "this driver cannot write marks, so --trace runs as --step.")
            tracker.stepping = True
            tracker.step()
        if self.site.lines:
            tracker.advance(self.site)

    def abandon(self, error: BaseException | None) -> None:
        try:
            if self._owes_wait and not isinstance(error, Exception):
                self._hand_over(error)
        finally:
            self.leave(error)

    def leave(self, error: BaseException | None) -> None:
        self._owes_wait = False
        if error is not None and self._run is not None:
            self._run.note(error)
        super().leave(error)

    def _finish(self, error: BaseException | None) -> None:
        self._finish_work(error)
        if error is None and self.request.nan:
            nan.finish()

    def _finish_work(self, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, Exception):
            self._hand_over(error)
            return
        if self.request.asynchronous:
            self._leave_running(error)
        elif error is None:
            self.wait()
        else:
            self._wait_despite(error)
        if error is None and self._last_error is not None:
            last_errors.look(self._last_error, bool(session.checks))

    def _leave_running(self, error: BaseException | None) -> None:
        self._tracker.advance(None, step=False)
        with contextlib.suppress(LaunchError):  # the fault is reported at the next chance
            if self.stopwatch is not None:
                self.stopwatch.stop()
        used = [*self.streams, *(selection.streams_set or ()), *self.ordering.streams()]
        self.left_running = _open.left_running = pending.Pending(
            list(dict.fromkeys(used)), self.ordering.mentioned(), self.ordering.arrays
        )
        self._hand_run_to(self.left_running, error)

    def _wait_despite(self, error: Exception) -> None:
        """Waits although the body has failed, so that no later cell races with its work."""
        try:
            self.wait(report_repeat=False)
        except LaunchError as also:
            if attached.is_explained(also) and also.code != getattr(error, "code", object()):
                error.add_note(f"Work queued before this error failed too: {also}")
                if self._run is not None:
                    self._run.note(also)

    def _hand_over(self, error: BaseException | None) -> None:
        """Makes whatever comes next wait for the work, which goes on after an interrupt."""
        self._tracker.advance(None, step=False)
        for stream, previous in zip(self.streams, self._previous, strict=True):
            with contextlib.suppress(LaunchError):
                backend_for(stream.device.type).order(previous, stream)
        left = pending.Pending(self.streams, None)
        self._hand_run_to(left, error)
        pending.add(left)
        sites = [marks_of(stream).queued() for stream in self.streams] if self.is_cell else []
        if busy := next((site.with_lines() for site in sites if site and not site.is_older), None):
            inside = blame.inside(busy)
            head = f"{busy.place()} is still running. Later guarded cells will wait for it."
            say("\n  ".join([head, *inside]))

    def wait(self, report_repeat: bool = True) -> None:
        """Waits for the block's work so far, interruptibly, and raises its failure."""
        self._tracker.advance(None, step=report_repeat)
        try:
            if self.stopwatch is not None:
                self.stopwatch.stop()
            if self._on_gpu:
                output.attach(self)
            if waiting.for_streams(self.streams, self.site, self.is_cell, all_gpus=self.is_cell):
                self._tracker.settle()
            if self._on_gpu:
                output.flush()
        except LaunchError as error:
            if report_repeat or not is_repeat(error):
                explain(error)
            raise
