"""Blame: what the marks prove after a fatal fault, and what they leave open."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..core import codes
from ..core.device import Device, DeviceType
from ..marks import tracker
from ..marks.sites import Site
from ..marks.stream_marks import StreamMarks, all_marks
from . import suspects

_OLDER = "before {} had started on the GPU: the fault is older"
_USE_STEP = "help: --step waits after each statement, and names the cause"


@dataclass
class Finding:
    """The middle of a report. `site` is set only if there is exactly one."""

    messages: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    site: Site | None = None
    device: Device | None = None
    stream: str | None = None


def at_site(site: Site, verb: str, device: Device | None, stream: str | None) -> Finding:
    doing = "launching" if verb == "raised" else "running"
    kernel = [f"while {doing} kernel {site.kernel}"] if site.kernel else []
    messages = [*kernel, *site.context(), f"{verb} by {site.describe()}"]
    return Finding(messages, [], site, device, stream)


def after_fault(dead: Collection[Device], code: int | None) -> Finding | None:
    """None if no guard was open and no mark was on its way, so that nothing is known."""
    around = tracker.current()
    if around is not None and around.streams[0].device.type is not DeviceType.CUDA:
        around = None
    if around is not None and around.stepping and (stepped := _from_step(around, dead)):
        return stepped
    own = [marks for marks in all_marks() if marks.device in dead]
    if code == codes.ASSERT and own and not any(marks.queued() for marks in own):
        return _unplaced(around, dead)
    unfinished = [(marks, site) for marks in own if (site := marks.unfinished())]
    if around is None and not unfinished:
        return None
    return _from_marks(unfinished, around, dead)


def _unplaced(around: tracker.Tracker | None, dead: Collection[Device]) -> Finding:
    """A driver may go on writing marks after a failed assert, so only a missing one is proof."""
    doubt = "no mark is missing, so the marks cannot place it"
    site = around.since_last_wait() if around and around.site else None
    if around is None or site is None or around.streams[0].device not in dead:
        finding = Finding([doubt])
    else:
        stream, alone = around.streams[0], len(around.streams) == 1
        finding = at_site(
            site, "queued", *((stream.device, stream.name) if alone else (None, None))
        )
        finding.notes.append(f"note: {doubt} for certain: older or unmarked work is a suspect too")
    finding.notes.append(_USE_STEP)
    return finding


def _from_step(around: tracker.Tracker, dead: Collection[Device]) -> Finding | None:
    site = around.since_last_step()
    if site is None or site.blurred:
        return None
    if site.lines is None:
        return Finding([_OLDER.format(_block(site))])
    others = suspects.beside([(s.device, s.handle) for s in around.streams], dead)
    # The wait proves the statement, but not which stream or GPU it used.
    stream = around.streams[0] if len(around.streams) == 1 and not others.gpus else None
    stream = stream if stream and stream.device in dead else None
    finding = at_site(
        site,
        "queued" if others.threads else "caused",
        stream.device if stream else None,
        stream.name if stream and not others.streams else None,
    )
    _doubt(finding, others.threads)
    return finding


def _from_marks(
    unfinished: list[tuple[StreamMarks, Site]],
    around: tracker.Tracker | None,
    dead: Collection[Device],
) -> Finding:
    started = [(marks, site) for marks, site in unfinished if site.lines is not None]
    waiting = [(marks, site) for marks, site in unfinished if site.lines is None]
    marked = [(s.device, s.handle) for s in around.streams] if around else []
    marked += [(marks.device, marks.handle) for marks, _ in unfinished]
    others = [name for kind in suspects.beside(marked, dead) for name in kind]
    if started:
        finding = _running(started)
        others += [f"another thread on {_name(marks)}" for marks, _ in started if marks.shared]
        others += [f"older work on {_name(marks)}" for marks, site in started if site.blurred]
        # A stream that never started was still on older work, or waiting for one that had.
        others += [f"older work on {_name(marks)}" for marks, _ in waiting if not marks.kept]
    elif any(marks.first_refused is site for marks, site in waiting):
        return Finding([_OLDER.format(_block(waiting[0][1]))])
    elif waiting:
        marks, entry = waiting[0]
        finding = Finding([f"before {_block(entry)} had started on {_name(marks)}"])
        finding.messages.append("so the fault is older, or came from work without marks")
    else:
        finding = Finding(["no marked work was unfinished, so it came from work without marks"])
    _doubt(finding, others)
    site = finding.site
    if site is None or others:
        finding.notes.append(_USE_STEP)
    elif site.is_block():
        finding.notes.append("help: --trace also marks the statements inside loops and blocks")
    return finding


def _running(started: list[tuple[StreamMarks, Site]]) -> Finding:
    if len(started) == 1:
        marks, site = started[0]
        return at_site(site, "queued", marks.device, marks.name)
    listed = [f"  {_name(marks)}: {site.describe()}" for marks, site in started]
    return Finding(["while several streams had unfinished work:", *listed])


def _doubt(finding: Finding, others: list[str]) -> None:
    if not others:
        return
    lead = "suspects without marks"
    if finding.site:
        lead = "that was running, but work without marks is a suspect too"
    finding.notes.append(f"note: {lead}: {', '.join(others)}")


def _block(entry: Site) -> str:
    return entry.place() if entry.cell is not None else "the guarded block"


def _name(marks: StreamMarks) -> str:
    return f'stream "{marks.name}" of {marks.device}'
