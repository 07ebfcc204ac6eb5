"""A watched call: a mark before it, a mark after it, and the stack that made it.

Watching is not guarding. It sets no device, and only under --check or --step does it wait or raise.
"""

import functools
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

from ..core import codes
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import drop_own_frames
from ..core.stream import Stream
from ..libraries import recognise
from ..libraries.seams import Seam, Target
from ..marks import sites, stacks, stream_marks, tracker
from ..marks.sites import Call, SharedCalls, Site
from ..marks.stream_marks import StreamMarks
from ..session import session
from . import budget, readiness
from .budget import Budget, Place


class _Thread(threading.local):
    inside = False  # a watched call, whose own inner calls are a part of it


_thread = _Thread()
_budget = Budget()
# The streams with calls that await a mark, and the objects that keep those streams alive.
_sharing: dict[StreamMarks, object] = {}
# The GPU guards that are open on any thread, each with whether it lifts the budget.
guards: dict[object, bool] = {}


def watched(function: Callable[..., Any], seam: Seam, explicit: bool = False) -> Callable[..., Any]:
    """`explicit` is for `launch()`, which is watched even where nothing else is."""
    hidden, locate = stacks.PLUMBING.union(seam.packages), seam.locate

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        outermost, marked, target = False, None, None
        try:
            if (session.watch or guards or explicit or session.checks) and not _thread.inside:
                try:
                    target = locate(args, kwargs)
                except Exception:  # the library has the better words for it
                    target = None
                if target is not None:
                    _thread.inside = outermost = True
                    marked = _begin(seam, hidden, target, args, kwargs, explicit)
            result = function(*args, **kwargs)
            if marked is not None:
                marked.end()
            return result
        except BaseException as error:
            if marked is not None:
                marked.fail(error)
            if target is not None and seam.bounds is None and readiness.known:
                _explain(error, seam, target, args, kwargs)
            drop_own_frames(error)
            raise
        finally:
            if outermost:
                _thread.inside = False

    return call


def _begin(
    seam: Seam,
    hidden: frozenset[str],
    target: Target,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    explicit: bool,
) -> "_Marked | None":
    """The path of a call beyond the budget is the one to keep short."""
    name, index, handle, _ = target
    if not (readiness.known or readiness.find_out(_end_cell)):
        return None
    if not _budget.calls:  # once for each cell, since asking would cost every mark a call
        readiness.notice_resets()
    if index is None:
        index = backend_for(DeviceType.CUDA).get_device().ordinal
    marks = stream_marks.on_gpu(index, handle)
    try:
        caller: FrameType | None = sys._getframe(2)  # so no frame of ours has to be made an object
    except ValueError:  # on a library's own thread
        caller = None
    frame = caller
    while frame is not None and stacks.packages[frame.f_globals.get("__name__")] in hidden:
        frame = frame.f_back
    key = (name,) if frame is None else (name, id(frame.f_code), frame.f_lasti)
    place = _budget.places.get(key) or _budget.places.setdefault(key, Place(frame and frame.f_code))
    place.count += 1
    _budget.calls += 1
    if seam.describe and (session.checks or (place.count == 1 and not (explicit or seam.bounds))):
        made, stream = seam.describe(args, kwargs), _stream(marks)
        if made is not None and (explicit or seam.bounds or _is_users(frame)):
            from . import checking

            if not session.checks:
                checking.first_launch(made, stream, frame)
            else:
                active = tracker.current()
                found = stacks.walk(caller, hidden)
                site = _site(seam, name, args, found, place, active, explicit)
                bands = checking.check(made, site, marks, stream, caller, explicit)
                return _Marked(site, marks, active, perf_counter(), bands)
    now = perf_counter()
    if now >= place.timed_until and (
        now >= _budget.next_mark or (guards and True in guards.values())
    ):
        found = stacks.walk(caller, hidden)
        active = tracker.current()
        if not found.timed or (active and active.stepping):
            site = _site(seam, name, args, found, place, active, explicit)
            return _Marked(site, marks, active, now)
        place.timed_until = now + budget.until_next_look(perf_counter() - now)
    place.uncounted = True
    if shared := marks.shared_calls or _begin_sharing(marks, target):
        shared.last = _budget.calls
        if key not in shared.places:
            stack = () if frame is None else ((frame.f_code, frame.f_lineno),)
            shared.places[key] = name, seam.bounds is None, stack
    return None


def _stream(marks: StreamMarks) -> Stream:
    return Stream(marks.name, marks.device, marks.handle)


def _is_users(frame: FrameType | None) -> bool:
    """A package may know better than the checks, as when it passes a strided view on purpose."""
    return frame is not None and not stacks.is_installed(frame.f_code.co_filename)


def _explain(
    error: BaseException, seam: Seam, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if seam.describe and recognise.cuda_code(error) in codes.REFUSED_LAUNCH:
        from . import checking

        checking.explain_refusal(error, seam.describe(args, kwargs))


def _site(
    seam: Seam,
    name: str,
    args: tuple[Any, ...],
    found: stacks.Walk,
    place: Place,
    active: tracker.Tracker | None,
    explicit: bool,
) -> Site:
    stack, in_cell, _, thread = found
    number = place.count
    if not place.uncounted:
        key = (name, *[(id(code), line) for code, line in stack])
        number = _budget.stacks.get(key, (0,))[0] + 1
        _budget.stacks[key] = number, stack
    bounds = ""
    if seam.bounds is not None:
        try:  # noqa: SIM105
            bounds = seam.bounds(args)
        except Exception:  # such as a dimension that does not exist, which the library will say
            pass
    call = Call(seam.bounds is None, bounds, number, place.uncounted, thread)
    around = active.site if active else None
    cell = (session.running.cell or session.cell) if in_cell or thread else None
    file, lines = (stack[-1][0].co_filename if in_cell else ""), None
    if explicit and stack:
        code, line = stack[-1 if in_cell else 0]
        cell, file, lines = cell if in_cell else None, code.co_filename, (line, line)
    elif around is not None:
        cell, file, lines = around[:3]
    laps = around.iterations if around else ()
    return Site(cell, file, lines, name, sites.annotated.get(), stack, laps, False, call)


class _Marked:
    """A call that has marks of its own. Under --step it has a wait on either side too."""

    __slots__ = ("_bands", "_began", "_marks", "_seconds", "_site", "_statement", "_stepper")

    def __init__(
        self,
        site: Site,
        marks: StreamMarks,
        active: tracker.Tracker | None,
        start: float,
        bands: Any = None,
    ) -> None:
        self._bands = bands
        self._site, self._marks, self._stepper = site, marks, None
        if active is not None and active.stepping and not _is_capturing(marks):
            self._stepper, self._statement = active, active.statement
            active.begin_call(site, _stream(marks))
        self._began = marks.begin_call(site)
        self._seconds = perf_counter() - start

    def end(self) -> None:
        start = perf_counter()
        if self._began:
            self._marks.end_call(self._site)
        now = perf_counter()
        _budget.charge(self._seconds + now - start, now)
        if stepper := self._stepper:
            self._stepper = None
            stepper.end_call(self._statement, step=True)
        if self._bands is not None:
            self._bands.read()

    def fail(self, error: BaseException) -> None:
        fatal = recognise.cuda_code(error) in codes.FATAL
        self._marks.abandon_call(self._site, may_have_launched=fatal)
        if self._stepper is not None and not fatal:
            self._stepper.end_call(self._statement, step=False)
        stream_marks.note_raised(error, self._site, self._marks)


def _is_capturing(marks: StreamMarks) -> bool:
    return backend_for(DeviceType.CUDA).is_capturing(_stream(marks))


def _begin_sharing(marks: StreamMarks, target: Target) -> SharedCalls | None:
    if not marks.mark_other_work():
        return None
    shared = SharedCalls(first=_budget.calls)
    statement = marks.statement() or Site(session.running.cell or session.cell, "")
    marks.begin_shared_calls(statement._replace(kernel=None, stack=(), call=None, shared=shared))
    stream = target[3]
    _sharing[marks] = None if recognise.of(stream).borrows_handle(stream) else stream
    return shared


def _end_cell() -> None:
    """Gives shared calls their mark, so that no later cell's work is taken for theirs."""
    global _budget
    if not _budget.calls:
        return
    _budget = Budget()
    if _sharing:
        readiness.notice_resets()
    while _sharing:
        marks, stream = _sharing.popitem()
        # Any other handle may have been destroyed by now.
        if marks.shared_calls and (stream is not None or marks.kept or not marks.handle):
            marks.mark_other_work()
        marks.shared_calls = None
