"""What the marks prove about the origin of a fatal fault, and what they leave open."""

import dataclasses
from collections.abc import Collection

from ..core import codes
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.report import Certainty
from ..core.stream import Stream
from ..marks import tracker
from ..marks.sites import Site
from ..marks.stream_marks import StreamMarks, all_marks
from ..session import session
from . import locating, message_stack, suspects, unwatched
from .locating import Verdict, at_site, from_clues
from .remedies import Gap

_OLDER = "before {} had started on the GPU: the fault is older"
_LINES_PER_STREAM = 3  # of one call's stack. Calls with coalesced marks are all listed
_MOST_SUSPECTS = 8
_NONE_MISSING = "no mark is missing, so the marks cannot place it"

Unfinished = list[tuple[StreamMarks, Site]]


def after_fault(dead: Collection[Device], code: int | None) -> Verdict | None:
    """Returns what the marks prove, or None if no guard was open and no watched call running."""
    around = tracker.current()
    if around is not None and around.streams[0].device.type is not DeviceType.CUDA:
        around = None
    own = [marks for marks in all_marks() if marks.device in dead]
    unfinished = [(marks, site) for marks in own if (site := marks.unfinished())]
    if around is not None and around.stepping and (step := _from_step(around, unfinished, dead)):
        return step
    if code == codes.ASSERT and own and not any(marks.queued() for marks in own):
        return _unplaced(unfinished, around, dead)
    if around is None and all(site.is_older and not site.file for _, site in unfinished):
        return None
    return _from_marks(unfinished, around, dead)


def of_step(site: Site, marks: StreamMarks) -> Verdict:
    """Returns the verdict for an operation before which its stream was well, and not after."""
    others = suspects.beside([(marks.device, marks.handle)], [marks.device]).names()
    return _proved_unless(others, site, marks)


def between(before: Site | None, after: Site) -> Verdict:
    """Returns the verdict for work between two operations, each of which --step has waited for."""
    clues = [f"after {unwatched.call(before)}"] if before else []
    verdict = from_clues(*clues, f"before {unwatched.call(after)}")
    verdict.doubts.append(
        "--step has not seen that work. It may be a C++ extension's, compiled code's, or another "
        "thread's or stream's."
    )
    verdict.gaps.add(Gap.UNWATCHED_WORK)
    return verdict


def without_a_guard(dead: Collection[Device]) -> Verdict:
    """Returns the verdict for a fault outside any guard, while no watched call was running."""
    verdict = from_clues(*unwatched.between(dead)) if dead else Verdict()
    beside = suspects.beside([(each.device, each.handle) for each in all_marks()], dead).names()
    if not (session.watch or tracker.current()):
        verdict = Verdict(doubts=["calls are not watched here, so nothing tells which one it was."])
    elif dead:
        unwatched.suspect(verdict)
        if verdict.blame.clues:  # those calls bound only the work on their own streams
            _doubt(verdict, _other_threads(all_marks()) + beside)
    if (cell := session.running.cell) is not None:
        is_open = unwatched.may_be_older(dead) or beside
        doubt = ", though an earlier cell may have queued it" if is_open else ""
        verdict.blame.noticed.append(f"noticed in In[{cell}]{doubt}")
        verdict.site = Site(cell, "")
    return verdict


def _unplaced(
    unfinished: Unfinished, around: tracker.Tracker | None, dead: Collection[Device]
) -> Verdict:
    """Returns the verdict for an assert with no mark missing. A driver may write on after one."""
    coalesced = [(marks, site) for marks, site in unfinished if site.coalesced]
    site = around.since_last_wait() if around and around.site else None
    if len(coalesced) == 1:
        verdict = at_site(coalesced[0][1], Certainty.QUEUED, coalesced[0][0])
    elif around is not None and site is not None and around.streams[0].device in dead:
        stream = around.streams[0] if len(around.streams) == 1 else None
        verdict = at_site(site, Certainty.QUEUED, stream)
    else:
        verdict = from_clues(_NONE_MISSING)
        if ended := unwatched.between(dead):
            verdict.blame.clues.append("if an assert stops the marks, as is likely, it came")
            verdict.blame.clues += [f"  {each}" for each in ended]
    if verdict.site is not None:
        verdict.doubts.append(
            f"{_NONE_MISSING} for certain: older or unwatched work could also have caused this."
        )
    verdict.gaps.add(Gap.NO_SINGLE_CAUSE)
    return verdict


def _proved_unless(others: list[str], site: Site, on: Stream | StreamMarks | None) -> Verdict:
    """Returns the verdict for a site that a wait has proved, unless there are other suspects."""
    verdict = at_site(site, Certainty.QUEUED if others else Certainty.CAUSED, on)
    _doubt(verdict, others)
    return verdict


def _from_step(
    around: tracker.Tracker, unfinished: Unfinished, dead: Collection[Device]
) -> Verdict | None:
    site = around.since_last_step()
    if site is None or site.blurred:
        return None
    calls = [(marks, each) for marks, each in unfinished if each.call or each.coalesced]
    if site.is_older:
        return None if calls else from_clues(_OLDER.format(_block(site)))
    if site.call and around.call_stream and around.call_stream.device in dead:
        return _proved_unless(suspects.beside([], []).threads, site, around.call_stream)
    if any((each.coalesced or each.call is not site.call) and m.queued() for m, each in calls):
        return None  # another thread's, such as autograd's, which takes no steps
    others = suspects.beside([(s.device, s.handle) for s in around.streams], dead)
    # The wait proves the statement, but not which stream or GPU it used.
    stream = around.streams[0]
    is_known = len(around.streams) == 1 and stream.device in dead and not others.gpus
    verdict = _proved_unless(others.threads, site, stream if is_known else None)
    if others.streams:
        verdict.stream = None
    if not site.kernel:
        unwatched.suspect(verdict)
    return verdict


def _from_marks(
    unfinished: Unfinished, around: tracker.Tracker | None, dead: Collection[Device]
) -> Verdict:
    started = [(marks, site) for marks, site in unfinished if not site.is_older]
    waiting = [(marks, site) for marks, site in unfinished if site.is_older]
    entries = [(marks, site) for marks, site in waiting if site.file]
    marked = [(s.device, s.handle) for s in around.streams] if around else []
    marked += [(marks.device, marks.handle) for marks, _ in unfinished]
    others = suspects.beside(marked, dead).names()

    if calls := [(marks, site) for marks, site in started if site.call or site.coalesced]:
        # A statement on another stream is unfinished after any fault, and a call is not.
        beside = [site for _, site in started if not (site.call or site.coalesced)]
        others += [f"the rest of {site.place()}" for site in beside]
        started = calls
    if started:
        verdict = _running(started)
        others += _other_threads([marks for marks, _ in started])
        others += [f"older work on {_where(marks)}" for marks, site in started if site.blurred]
        # A stream that never started was still on older work, or waiting for one that had.
        others += [f"older work on {_where(marks)}" for marks, _ in waiting if not marks.kept]
    elif any(marks.first_refused is site for marks, site in entries):
        return from_clues(_OLDER.format(_block(entries[0][1])))
    elif entries:
        marks, entry = entries[0]
        verdict = from_clues(
            f"before {_block(entry)} had started on {_where(marks)}",
            "so the fault is older, or came from work without marks",
        )
    else:
        verdict = from_clues("no marked work was unfinished, so it came from work without marks")
    _doubt(verdict, list(dict.fromkeys(others)))

    site = verdict.site
    is_watched = calls or (site and (site.kernel or site.blurred))
    if not is_watched and _has_marks(unfinished):
        verdict.blame.clues[:0] = unwatched.between(dead)
        unwatched.suspect(verdict)
    if site is None or others:
        verdict.gaps.add(Gap.NO_SINGLE_CAUSE)
    elif site.is_block() and site.cell and around is not None and not site.coalesced:
        verdict.gaps.add(Gap.LOOP)
    return verdict


def _has_marks(unfinished: Unfinished) -> bool:
    cuda = backend_for(DeviceType.CUDA)
    return all(cuda.writes_counters(Stream("", m.device, m.handle)) for m, _ in unfinished)


def _running(started: Unfinished) -> Verdict:
    if len(started) == 1:
        return at_site(started[0][1], Certainty.QUEUED, started[0][0])
    listed = []
    for marks, site in started:
        listed.append(f"  {_where(marks)}: {site.describe()}")
        lines = inside(site)
        if not site.coalesced and (spare := len(lines) - _LINES_PER_STREAM) > 1:
            lines[_LINES_PER_STREAM:] = [f"... and {spare} more lines"]
        listed += [f"    {line}" for line in lines]
    return from_clues("while several streams had unfinished work:", *listed)


def inside(site: Site) -> list[str]:
    """Returns a site's message stack, without its top-level statement."""
    return message_stack.of_blame(dataclasses.replace(locating.blame_of(site), statement=None))


def _other_threads(streams: list[StreamMarks]) -> list[str]:
    return [f"another thread on {_where(each)}" for each in streams if each.has_several_threads]


def _doubt(verdict: Verdict, others: list[str]) -> None:
    if (spare := len(others) - _MOST_SUSPECTS) > 1:
        others = [*others[:_MOST_SUSPECTS], f"and {spare:,} more"]
    if others:
        verdict.doubts.append(f"unwatched work could also have caused this: {', '.join(others)}")


def _block(entry: Site) -> str:
    return entry.place() if entry.cell is not None else "the guarded block"


def _where(marks: StreamMarks) -> str:
    return f'stream "{locating.stream_name(marks)}" of {marks.device}'
