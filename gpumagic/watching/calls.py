"""The one way through a watched call: describe, prepare the checks, mark, launch, mark, verify.

Watching is not guarding. It sets no device, and only under --check or --step does it wait or raise.
"""

import functools
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any

from ..checks import checklist, coverage
from ..checks.check import Description, Trigger, is_captured
from ..checks.coverage import Coverage
from ..core import bugs, codes
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import LaunchError, drop_own_frames, has_report
from ..core.stream import Stream
from ..core.undo import revert_changes
from ..faults import caught, refusals, remedies
from ..faults.explain import explain
from ..libraries import recognise
from ..libraries.hook_points import Arguments, HookPoint, Keywords, Kind, Launch
from ..marks import sites, snapshots, stacks, stream_marks, tracker
from ..marks.sites import Call, Site
from ..nan import switch as nan
from ..session import session
from . import coalescing, native, readiness
from .budget import Budget, Place

_KERNEL, _MARK = Kind.KERNEL, Trigger.MARK  # an enum's member is slow to look up
_COPIED_PER_SECOND = 5e9  # bytes, over a slow bus


class _Thread(threading.local):
    inside = False  # True during a watched call, whose own inner calls are a part of it


_thread = _Thread()
_budget = Budget()


def watched(
    function: Callable[..., Any], point: HookPoint, explicit: bool = False
) -> Callable[..., Any]:
    """Wraps a function. `explicit` is for `launch()`, which is watched even if nothing else is."""
    hidden = stacks.PLUMBING.union(point.packages)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        current = None
        try:  # two, so that an interrupt in the first one's handler leaves nothing open
            try:
                wanted = session.watch or session.guards or session.checks or explicit
                if _thread.inside or not wanted:
                    return function(*args, **kwargs)
                current = _WatchedCall(point, hidden, args, kwargs, explicit)
                _thread.inside = True
                current.begin()
                if current.checks is None and nan.hooks is None:
                    result = function(*args, **kwargs)
                else:
                    result = current.launch(functools.partial(function, *args, **kwargs))
                current.end()
                _thread.inside = False
                return result
            except Exception as error:
                if current is not None:
                    current.fail(error)
                    _thread.inside = False
                raise
        except BaseException as error:
            try:
                if current is not None:
                    _thread.inside = False
                    current.close(error)
            finally:
                drop_own_frames(error)
            raise

    return native.wrap(function, call, point.native) if point.native else call


class _WatchedCall:
    """One call on its way. An error of our own is kept until the call itself has succeeded.

    If the call fails too, its arguments were to blame, and the library has the better words.
    """

    checks: checklist.Checklist | None = None
    _place: Place | None = None  # None for a call that is let pass
    _site: Site | None = None  # None unless the call has marks of its own
    _snapshot: snapshots.IndexSnapshot | None = None
    _stepper: tracker.Tracker | None = None
    _bug: tuple[str, Exception] | None = None

    def __init__(
        self,
        point: HookPoint,
        hidden: frozenset[str],
        args: Arguments,
        kwargs: Keywords,
        explicit: bool,
    ) -> None:
        self._point, self._hidden, self._explicit = point, hidden, explicit
        self._args, self._kwargs = args, kwargs

    def begin(self) -> None:
        """Prepares the call's checks, and queues the mark before it or coalesces it."""
        try:
            if (place := self._locate()) is None:
                return
            now = perf_counter()
            affordable = now >= place.timed_until and (
                now >= _budget.next_mark or True in session.guards.values()
            )
            due = affordable or session.checks or self._explicit or place.count == 1
            if due and self._marks.notice_reset():  # its stream is a new one now
                self._find_stream()
            if due and checklist.wanted(self._point.kind, trigger := self._trigger(place)):
                self._check(trigger)
                now = perf_counter()
            if not ((affordable or session.checks) and self._mark_start(place, now)):
                self._coalesce(place)
        except Exception as error:
            if isinstance(error, LaunchError) and (error.code is None or self._stepper):
                raise  # a check's refusal, or the fault that --step has detected
            self._keep_bug(error, "a call was not watched")

    def _find_stream(self) -> bool:
        """Finds the call's name and its stream's marks. Returns whether it is to be watched."""
        target = self._point.locate(self._args, self._kwargs)
        if target is None or not (readiness.can_mark or readiness.find_out(_end_cell)):
            return False
        self._name, index, handle, self._owner = target
        if index is None:
            index = backend_for(DeviceType.CUDA).get_device().ordinal
        self._marks = stream_marks.on_gpu(index, handle)
        return True

    def _locate(self) -> Place | None:
        """Finds the call's stream and line. Returns None for a call that is not to be watched."""
        if not self._find_stream():
            return None
        if not _budget.calls:
            stream_marks.forget_threads()
        try:
            frame: FrameType | None = sys._getframe(3)  # so no frame of ours is made an object
        except ValueError:  # on a library's own thread
            frame = None
        # A library's own thread has no caller, and works only while another waits for it.
        if frame is not None and self._marks.thread != (thread := get_ident()):
            self._marks.note_thread(thread, bool(_budget.next_mark or self._marks.coalesced))
        self._caller, hidden, packages = frame, self._hidden, stacks.packages
        while frame is not None and packages[frame.f_globals.get("__name__")] in hidden:
            frame = frame.f_back
        self._line = frame
        place = self._place = _budget.count(self._name, frame)
        return place

    def _stream(self) -> Stream:
        return Stream(self._marks.name, self._marks.device, self._marks.handle)

    def _trigger(self, place: Place) -> Trigger:
        if not (session.checks or self._explicit or place.count == 1 or place.is_suspect):
            return _MARK
        is_users = self._explicit or self._point.is_native_launch or self._point.kind is not _KERNEL
        if not (is_users or _is_users(self._line)):
            if session.checks:
                coverage.note(self._name, Coverage.NONE, "an installed package has launched it")
            return _MARK
        if session.checks:
            return Trigger.CHECK
        return Trigger.LAUNCH if self._explicit else Trigger.FIRST

    def _check(self, trigger: Trigger) -> None:
        point = self._point
        try:
            details = point.describe(self._args, self._kwargs) if point.describe else None
        except Exception as error:
            return self._keep_bug(error)
        if details is not None:
            call = Description(
                kind=point.kind,
                stream=self._stream(),
                details=details,
                trigger=trigger,
                caller=self._caller,
                line=self._line,
                hidden=self._hidden,
            )
            self.checks = checklist.Checklist(call)
            self.checks.prepare()
            if self._place is not None and isinstance(details, Launch):
                self._place.is_suspect = bool(call.findings)
                self._place.can_look_inside = details.could_be_checked()

    def _mark_start(self, place: Place, start: float) -> bool:
        """Queues the mark before the call. Returns False for a timed one, which gets none."""
        found, active = stacks.walk(self._caller, self._hidden), tracker.current()
        stepping = active is not None and active.stepping
        if found.timed and not (stepping or session.checks):
            place.note_timer(start, perf_counter() - start)
            return False
        site = self._site = self._make_site(found, place, active)
        if active and stepping and not backend_for(DeviceType.CUDA).is_capturing(self._stream()):
            self._statement, self._stepper = active.statement, active
            active.begin_call(site, self._stream())
        if self._point.note is not None and not session.checks:
            self._keep(site)
        self._marks.begin_call(site, may_be_capturing=self._snapshot is None)
        if session.on_call is not None:
            session.on_call(self._marks, bool(self._marks.calls))
        self._seconds = perf_counter() - start
        if self._snapshot is not None:  # it may hold up the stream, behind another's download
            self._seconds += (self._snapshot.stop - self._snapshot.start) / _COPIED_PER_SECOND
        return True

    def _keep(self, site: Site) -> None:
        """Queues a copy of the call's indices, or notes why there is none."""
        marks, found = self._marks, "%config GPUMagic.keep_indices is False"
        assert self._point.note is not None and site.call is not None
        try:
            if session.keep_indices:
                note = self._point.note(self._args, self._kwargs, self._caller)
                if isinstance(note, str):
                    found = note
                elif not note.spans or is_captured(marks.device, marks.handle):
                    return
                elif isinstance(snapshot := snapshots.queue(note, site, marks), str):
                    found = snapshot
                else:
                    self._snapshot = snapshot
                    return
            site.call.not_kept = found
        except Exception as error:
            self._keep_bug(error, "a call's indices were not kept")

    def _make_site(self, found: stacks.Walk, place: Place, active: tracker.Tracker | None) -> Site:
        around = active.site if active else None
        if self._explicit and found.stack:  # launch() narrows the statement to its own line
            code, line = found.stack[-1 if found.in_cell else 0]
            cell = (session.running.cell or session.cell) if found.in_cell else None
            iterations = around.iterations if around else ()
            around = Site(cell, code.co_filename, (line, line), iterations=iterations)
        call = Call(
            is_kernel=self._point.is_kernel,
            bounds=self._point.bounds(self._args) if self._point.bounds else "",
            number=place.count,
            findings=self.checks.call.findings if self.checks else (),
            can_look_inside=place.can_look_inside,
        )
        return sites.of_call(found, self._name, call, around)

    def _coalesce(self, place: Place) -> None:
        marks, frame = self._marks, self._line
        is_first = marks.coalesced is None
        if coalesced := marks.coalesced or coalescing.begin(marks, self._owner, _budget.calls):
            coalesced.last = _budget.calls
            if place not in coalesced.places:
                stack = () if frame is None else ((frame.f_code, frame.f_lineno),)
                coalesced.places[place] = self._name, self._point.is_kernel, stack
                coalesced.is_timed |= bool(place.timed_until)
                coalesced.can_look_inside |= place.can_look_inside
            if session.on_call is not None:
                session.on_call(marks, is_first)

    def launch(self, call: Callable[[], object]) -> object:
        """Makes the call through its checks, and as an operation of --nan's if it is a kernel."""
        if self.checks is not None:
            call = functools.partial(self.checks.launch, call)
        if nan.hooks is None or self._point.kind is not _KERNEL or self._place is None:
            return call()
        return nan.hooks.run_kernel(self._name, call, [*self._args, *self._kwargs.values()])

    def end(self) -> None:
        """Queues the mark behind the call, and lets --step and the checks wait for it."""
        if self._site is not None:
            try:
                start = perf_counter()
                self._marks.end_call(self._site)
                now = perf_counter()
                _budget.charge(self._seconds + now - start, now)
            except Exception as error:
                self._keep_bug(error, "a call was not watched")
                self._marks.abandon_call(self._site, may_have_launched=True)
        if self._stepper is not None:
            self._stepper.end_call(self._statement, step=True)
            self._stepper = None
        if self.checks is not None:
            self.checks.verify()
            if self.checks.bug is not None:
                self._keep_bug(self.checks.bug)
        if self._bug is not None:
            bugs.contain(*self._bug)

    def _keep_bug(self, error: Exception, lost: str = "a call was not checked") -> None:
        if self._bug is None and recognise.cuda_code(error) not in codes.FATAL:
            self._bug = lost, error

    def fail(self, error: Exception) -> None:
        """Notes the call as the place of an error that it, or one of its checks, has raised."""
        if (place := self._place) is None:
            return
        code = recognise.cuda_code(error)
        with bugs.contained("an error's report may lack its call"):
            if self._site is not None:
                self._marks.abandon_call(self._site, may_have_launched=code in codes.FATAL)
            elif session.on_call is not None:
                session.on_call(self._marks, True)
            if self._snapshot is not None and code not in codes.FATAL:
                self._snapshot.site = None
            if code in codes.FATAL:
                self._stepper = None  # the call stays the open site, which the report names
            if code in codes.REFUSED_LAUNCH:
                self.close(error)
                self._check(Trigger.REFUSED)
                self._site = None
            if recognise.may_be_failure(error):
                found = stacks.walk(self._caller, self._hidden)
                site = self._site or self._make_site(found, place, tracker.current())
                stream_marks.note_raised(error, site, self._marks)
                caught.locate(error, site, self._marks)
                if self._point.is_native_launch and remedies.problem_of(site):
                    refusals.note(codes.INVALID_VALUE, site)  # its C++ may raise that by itself

    def close(self, error: BaseException) -> None:
        """Ends whatever an error or an interrupt has left open. It may be called again."""
        revert_changes(0)
        if self._site is not None:
            self._marks.end_call(self._site)  # the launch may have been made
        if self._stepper is not None:
            self._stepper.end_call(self._statement, step=False)
            self._stepper = None
        if self.checks is not None:
            self.checks.raised(error)
            self.checks.bug = None
            if isinstance(error, KeyboardInterrupt) and has_report(error) and self._site:
                caught.locate(error, self._site, self._marks)
                explain(error)  # the loop that it has stopped becomes the last error
        self._bug = None  # its traceback holds this call, and so the user's arrays


def _is_users(frame: FrameType | None) -> bool:
    """Whether the line is the user's own. A package may pass a strided view on purpose."""
    return frame is not None and not stacks.is_installed(frame.f_code.co_filename)


def forget_stacks() -> None:
    """Lets go of the code in the stacks of all calls so far, as the process ends."""
    global _budget
    _budget = Budget()
    snapshots.forget_calls()
    stream_marks.forget_calls()


def _end_cell() -> None:
    """Gives coalesced calls their mark, and the next cell a new budget."""
    global _budget
    if _budget.calls:
        _budget = Budget()
        with bugs.contained("some calls got no mark"):
            coalescing.end_all()
