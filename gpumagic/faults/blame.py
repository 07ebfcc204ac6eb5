"""Reads the marks after a fatal fault, and says what they prove and what they leave open."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ..core.device import Device
from .lanes import Lane, lanes
from .sites import Site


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


def from_marks(dead: Collection[Device], suspects: Sequence[str]) -> Finding:
    """`suspects` names the streams and threads that may have had work with no marks."""
    unfinished = [
        (lane, site) for lane in lanes() if lane.device in dead and (site := lane.unfinished())
    ]
    started = [(lane, site) for lane, site in unfinished if site.lines is not None]
    waiting = [(lane, site) for lane, site in unfinished if site.lines is None]
    suspects = [*suspects, *(f'another thread on "{a.name}"' for a, _ in started if a.shared)]
    if len(started) == 1:
        lane, site = started[0]
        finding = at_site(site, "queued", lane.device, lane.name)
        if site.blurred:
            suspects.append(f'other work on "{lane.name}" before the same mark')
    elif started:
        listed = [f"  {_lane(lane)}: {site.describe()}" for lane, site in started]
        finding = Finding(["while several streams had unfinished work:", *listed])
    elif waiting:
        finding = _older(waiting)
    else:
        finding = Finding(["no marked work was unfinished, so it came from work without marks"])
    if started:
        # A stream that never started was still on older work, or waiting for one that had.
        suspects += [f"older work on {_lane(lane)}" for lane, _ in waiting]
    if suspects:
        lead = "that is what was running, but these are suspects too" if started else "suspects"
        finding.notes.append(f"note: {lead}, as they have no marks: {', '.join(suspects)}")
    return finding


def _older(waiting: list[tuple[Lane, Site]]) -> Finding:
    _, entry = waiting[0]
    name = entry.place() if entry.cell is not None else "this block"
    return Finding([f"{name} had not started on the GPU: the fault is older"])


def _lane(lane: Lane) -> str:
    return f'stream "{lane.name}" of {lane.device}'
