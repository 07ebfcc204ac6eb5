"""The bad value behind a failed assert, from the copies that were kept of marked calls' indices."""

from collections.abc import Collection
from typing import Any

from ..core.device import Device
from ..libraries.hook_points import BadValue
from ..marks import snapshots
from ..marks.sites import Site
from . import advice, blame, narration
from .blame import Finding


def explain(finding: Finding, dead: Collection[Device]) -> tuple[Finding, str | None, Any]:
    """Returns the finding with its bad value if there is one, the fix, and the batch."""
    try:
        found = _find(dead)
        if found is None or (site := found[0].site) is None:
            finding.notes += _why_not(finding.site)
            return finding, None, None
        (copy, bad), batch = found, found[1].batch()
    except Exception as failure:
        finding.notes.append(advice.lacking("bad value", failure))
        return finding, None, None
    if finding.site is None or finding.site.call is not site.call:
        finding = blame.at_site(site, "queued", copy.marks)
    finding.messages[:1] = [
        *bad.messages,
        f"while running {narration.headline(site, bounds=False)}",
    ]
    finding.notes = []  # the value proves the cause, so no other work is a suspect
    return finding, bad.fix, batch


def _find(dead: Collection[Device]) -> tuple[snapshots.IndexSnapshot, BadValue] | None:
    """Returns the oldest call that was given a bad value, and has not been seen to end well."""
    for copy, spans in snapshots.arrived():
        if copy.marks.device not in dead:
            continue
        # A driver may go on writing marks after an assert. Then only refused ones are missing.
        waiting = copy.marks.queued()
        may_be_it = (
            not copy.call_has_ended() or waiting is None or waiting is copy.marks.first_refused
        )
        if may_be_it and (bad := copy.note.judge(spans)):
            return copy, bad
    return None


def _why_not(site: Site | None) -> list[str]:
    """Returns the note on why the blamed operation's bad value is not known."""
    reason = site.call.not_kept if site and site.call else ""
    if site and site.coalesced and not all(place[1] for place in site.coalesced.places.values()):
        reason = "calls that share a mark get none"
    return [f"note: no copy of the indices was kept: {reason}"] if reason else []
