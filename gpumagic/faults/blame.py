"""Blame: what the marks prove after a fatal fault, and what they leave open."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..core import codes
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.stream import Stream
from ..marks import stream_variables, tracker
from ..marks.sites import Site
from ..marks.stream_marks import StreamMarks, all_marks
from . import narration, suspects, unwatched
from .aftermath import next_run

_OLDER = "before {} had started on the GPU: the fault is older"
_LINES_PER_STREAM = 3  # of one call's stack. Calls that share a mark are all listed
_MOST_SUSPECTS = 8
_NONE_MISSING = "no mark is missing, so the marks cannot place it"

Unfinished = list[tuple[StreamMarks, Site]]


@dataclass
class Finding:
    """The middle of a report. `site` is set only if there is exactly one."""

    messages: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    site: Site | None = None
    device: Device | None = None
    stream: str | None = None


def _help(flag: str, does: str) -> str:
    return f"help: {next_run(flag).replace('After', 'after', 1)} {does}"


def use_step() -> str:
    what = (
        "PyTorch operation"
        if unwatched.can_be_stepped()
        else "top-level statement and watched call"
    )
    return _help("--step", f"waits after each {what}, and so names the cause")


def at_site(site: Site, verb: str, on: Stream | StreamMarks | None) -> Finding:
    site = site.with_lines()
    doing = "launching" if verb == "raised" else "running"
    messages = [f"while {doing} {narration.headline(site)}"] if site.kernel else []
    messages += narration.coalesced(site.coalesced) if site.coalesced else []
    messages += narration.inside(site)
    if place := site.describe():
        messages.append(f"{verb} by {place}")
    notes = []
    if site.coalesced and site.coalesced.is_timed:
        notes.append(_help("--step", "gives timed calls a mark of their own too"))
    elif site.coalesced and site.coalesced.first:
        notes.append(_help("--trace", "gives every call a mark of its own"))
    return Finding(messages, notes, site, on.device if on else None, _name(on) if on else None)


def after_fault(dead: Collection[Device], code: int | None) -> Finding | None:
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


def of_step(site: Site, marks: StreamMarks) -> Finding:
    """Returns the finding for an operation before which its stream was well, and not after."""
    others = [
        name
        for kind in suspects.beside([(marks.device, marks.handle)], [marks.device])
        for name in kind
    ]
    finding = at_site(site, "queued" if others else "caused", marks)
    _doubt(finding, others)
    return finding


def between(before: Site | None, after: Site) -> Finding:
    """Returns the finding for work between two operations, each of which --step has waited for."""
    lines = [f"after {unwatched.call(before)}"] if before else []
    notes = [
        "note: --step has not seen that work. It may be a C++ extension's, "
        "compiled code's, or another thread's or stream's"
    ]
    return Finding([*lines, f"before {unwatched.call(after)}"], notes + unwatched.helps())


def without_a_guard(dead: Collection[Device]) -> Finding:
    """Returns the finding for a fault outside any guard, while no watched call was running."""
    finding = Finding(unwatched.between(dead), unwatched.notes())
    if finding.messages:  # those calls bound only the work on their own streams
        beside = suspects.beside([(each.device, each.handle) for each in all_marks()], dead)
        others = [
            f"another thread on {_where(each)}" for each in all_marks() if each.has_several_threads
        ]
        _doubt(finding, [*others, *(name for kind in beside for name in kind)])
    if unwatched.can_be_stepped():
        finding.notes.append(use_step())
    return finding


def _unplaced(
    unfinished: Unfinished, around: tracker.Tracker | None, dead: Collection[Device]
) -> Finding:
    """Returns the finding for an assert with no mark missing. A driver may write on after one."""
    shared = [(marks, site) for marks, site in unfinished if site.coalesced]
    site = around.since_last_wait() if around and around.site else None
    if len(shared) == 1:
        finding = at_site(shared[0][1], "queued", shared[0][0])
    elif around is not None and site is not None and around.streams[0].device in dead:
        finding = at_site(site, "queued", around.streams[0] if len(around.streams) == 1 else None)
    else:
        ended = unwatched.between(dead)
        lead = ["if an assert stops the marks, as is likely, it came"] * bool(ended)
        return Finding([_NONE_MISSING, *lead, *(f"  {each}" for each in ended)], [use_step()])
    doubt = f"note: {_NONE_MISSING} for certain: older or unmarked work is a suspect too"
    finding.notes += [doubt, use_step()]
    return finding


def _from_step(
    around: tracker.Tracker, unfinished: Unfinished, dead: Collection[Device]
) -> Finding | None:
    site = around.since_last_step()
    if site is None or site.blurred:
        return None
    calls = [(marks, each) for marks, each in unfinished if each.call or each.coalesced]
    if site.is_older:
        return None if calls else Finding([_OLDER.format(_block(site))])
    if site.call and around.call_stream and around.call_stream.device in dead:
        threads = suspects.beside([], []).threads
        finding = at_site(site, "queued" if threads else "caused", around.call_stream)
        _doubt(finding, threads)
        return finding
    if any((each.coalesced or each.call is not site.call) and m.queued() for m, each in calls):
        return None  # another thread's, such as autograd's, which takes no steps
    others = suspects.beside([(s.device, s.handle) for s in around.streams], dead)
    # The wait proves the statement, but not which stream or GPU it used.
    stream = around.streams[0]
    known = len(around.streams) == 1 and stream.device in dead and not others.gpus
    finding = at_site(site, "queued" if others.threads else "caused", stream if known else None)
    finding.stream = None if others.streams else finding.stream
    _doubt(finding, others.threads)
    if not site.kernel:
        finding.notes += unwatched.notes(bool(site.annotations))
    return finding


def _from_marks(
    unfinished: Unfinished, around: tracker.Tracker | None, dead: Collection[Device]
) -> Finding:
    started = [(marks, site) for marks, site in unfinished if not site.is_older]
    waiting = [(marks, site) for marks, site in unfinished if site.is_older]
    entries = [(marks, site) for marks, site in waiting if site.file]
    marked = [(s.device, s.handle) for s in around.streams] if around else []
    marked += [(marks.device, marks.handle) for marks, _ in unfinished]
    others = [name for kind in suspects.beside(marked, dead) for name in kind]
    if calls := [(marks, site) for marks, site in started if site.call or site.coalesced]:
        # A statement on another stream is unfinished after any fault, and a call is not.
        beside = [site for _, site in started if not (site.call or site.coalesced)]
        others += [f"the rest of {site.place()}" for site in beside]
        started = calls
    if started:
        finding = _running(started)
        others += [
            f"another thread on {_where(marks)}"
            for marks, _ in started
            if marks.has_several_threads
        ]
        others += [f"older work on {_where(marks)}" for marks, site in started if site.blurred]
        # A stream that never started was still on older work, or waiting for one that had.
        others += [f"older work on {_where(marks)}" for marks, _ in waiting if not marks.kept]
    elif any(marks.first_refused is site for marks, site in entries):
        return Finding([_OLDER.format(_block(entries[0][1]))])
    elif entries:
        marks, entry = entries[0]
        finding = Finding([f"before {_block(entry)} had started on {_where(marks)}"])
        finding.messages.append("so the fault is older, or came from work without marks")
    else:
        finding = Finding(["no marked work was unfinished, so it came from work without marks"])
    _doubt(finding, list(dict.fromkeys(others)))
    site = finding.site
    is_unwatched = not (calls or (site and (site.kernel or site.blurred)))
    if is_unwatched := is_unwatched and _has_marks(unfinished):
        finding.messages[:0] = unwatched.between(dead)
        finding.notes += unwatched.notes(bool(site and site.annotations))
    if around is not None and around.stepping:
        return finding
    if site and site.coalesced and site.coalesced.is_timed:
        return finding  # which advises --step already
    if site is None or others or (is_unwatched and unwatched.can_be_stepped()):
        finding.notes.append(use_step())
    elif site.is_block() and site.cell and around is not None and not site.coalesced:
        finding.notes.append(_help("--trace", "also marks inside loops, and gives the iteration"))
    return finding


def _has_marks(unfinished: Unfinished) -> bool:
    cuda = backend_for(DeviceType.CUDA)
    return all(cuda.writes_counters(Stream("", m.device, m.handle)) for m, _ in unfinished)


def _running(started: Unfinished) -> Finding:
    if len(started) == 1:
        return at_site(started[0][1], "queued", started[0][0])
    listed = []
    for marks, site in started:
        listed.append(f"  {_where(marks)}: {site.describe()}")
        lines = at_site(site, "", None).messages[:-1]
        if not site.coalesced and (spare := len(lines) - _LINES_PER_STREAM) > 1:
            lines[_LINES_PER_STREAM:] = [f"... and {spare} more lines"]
        listed += [f"    {line}" for line in lines]
    return Finding(["while several streams had unfinished work:", *listed])


def _doubt(finding: Finding, others: list[str]) -> None:
    if not others:
        return
    if (spare := len(others) - _MOST_SUSPECTS) > 1:
        others = [*others[:_MOST_SUSPECTS], f"and {spare:,} more"]
    lead = "suspects without marks"
    if finding.site:
        lead = "that was running, but work without marks is a suspect too"
    finding.notes.append(f"note: {lead}: {', '.join(others)}")


def _block(entry: Site) -> str:
    return entry.place() if entry.cell is not None else "the guarded block"


def _name(stream: Stream | StreamMarks) -> str:
    """Returns a stream's name, which for a library's stream is that of its variable."""
    names = stream_variables.names_by_handle() if stream.name.startswith("0x") else {}
    return names.get(stream.handle, stream.name)


def _where(marks: StreamMarks) -> str:
    return f'stream "{_name(marks)}" of {marks.device}'
