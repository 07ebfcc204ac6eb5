"""Finds the bad value behind a failed assert, in the snapshots of marked calls' indices."""

from collections.abc import Collection

from ..core.device import Device
from ..libraries.hook_points import BadValue
from ..marks import snapshots
from ..marks.sites import Site


def find(dead: Collection[Device]) -> tuple[snapshots.IndexSnapshot, BadValue] | None:
    """Returns the oldest call that was given a bad value, and has not been seen to end well."""
    for snapshot, spans in snapshots.arrived():
        if snapshot.marks.device not in dead:
            continue
        # A driver may go on writing marks after an assert. Then only refused ones are missing.
        waiting = snapshot.marks.queued()
        marks_have_stopped = waiting is not None and waiting is not snapshot.marks.first_refused
        if not (marks_have_stopped and snapshot.call_has_ended()) and (
            bad := snapshot.note.judge(spans)
        ):
            return snapshot, bad
    return None


def why_unknown(site: Site | None) -> list[str]:
    """Returns the note on why the blamed operation's bad value is not known."""
    reason = site.call.not_kept if site and site.call else ""
    if site and site.coalesced and not all(place[1] for place in site.coalesced.places.values()):
        reason = "calls whose marks are coalesced get none"
    return [f"no copy of the indices was kept: {reason}"] if reason else []
