"""The end of a report: what state CUDA is in, and what to do next."""

from collections.abc import Callable

from ..backends.cuda import driver
from ..core import codes
from ..libraries.hook_points import Problem
from ..libraries.registry import LIBRARIES
from ..marks.sites import Site
from ..session import session
from .aftermath import Gpus, after_import, losses, next_run, still_usable

ISOLATED = "note: the cell was isolated, so no variable has changed."
_CAUGHT_INSIDE = (700, codes.ASSERT, 716, 717, 719)  # bad accesses, and a trap
_ISOLATE = ". After the restart, a retry under %%device --isolate loses nothing"


def lacking(part: str, failure: Exception) -> str:
    reason = str(failure).partition("\n")[0]
    return f"note: gpumagic has no {part} for this error ({type(failure).__name__}: {reason})"


def optional(part: str, gather: Callable[[], list[str]]) -> list[str]:
    """Gathers notes that the report can do without, or returns one that says why not."""
    try:
        return gather()
    except Exception as failure:
        return [lacking(part, failure)]


def closing(
    code: int | None, sticky: bool, gpus: Gpus, cause: str | None, remedy: str
) -> list[str]:
    """The note on the state of CUDA, and the help."""
    if code is None:
        return []
    cause = f"help: {cause or codes.explain(code).cause}"
    if session.isolated:
        return [ISOLATED, *(cause + remedy).split("\n")]
    if sticky:
        cause += remedy
        return [*optional("list of lost variables", lambda: losses(gpus)), *cause.split("\n")]
    return [still_usable(gpus), cause] if driver.ready() else [cause]


def _problem(site: Site | None) -> Problem | None:
    findings = site.call.findings if site and site.call else ()
    return next((each for each in findings if isinstance(each, Problem)), None)


def limit(site: Site | None) -> str | None:
    """Returns the limit that made the driver refuse the site's launch, with its fix."""
    found = _problem(site)
    return f"{found.what}. {found.fix}" if found and found.is_limit else None


def _calls(site: Site | None) -> list[tuple[str, bool]]:
    """Returns the name of each call at the site, and whether it is a kernel."""
    if site is None or site.coalesced is None:
        return [(site.kernel, not site.call or site.call.is_kernel)] if site and site.kernel else []
    return [place[:2] for place in site.coalesced.places.values()]


def use_check(site: Site | None, code: int | None, is_explained: bool, has_batch: bool) -> str:
    """Returns the advice to use --check, where that would have refused the call."""
    if session.checks:
        return ""
    how = next_run("--check")
    if has_batch:
        batch = f"{after_import()}gpumagic.last_error().indices holds that batch"
        held = "" if session.isolated or session.namespace else " In an except block,"
        return f"\nhelp:{held} {batch}. {how} keeps CUDA alive"
    if code == codes.ASSERT and is_explained and not all(kernel for _, kernel in _calls(site)):
        return f". {how} names it, and CUDA survives"
    found = _problem(site)
    if not found and code in _CAUGHT_INSIDE and site and (calls := site.call or site.coalesced):
        return (
            f". {how} names the line inside the kernel, and CUDA survives" * calls.can_look_inside
        )
    return (
        f". In this launch, {found.what}. {how} refuses that"
        if found and not found.is_limit
        else ""
    )


def use_isolate(site: Site | None) -> str:
    """Returns the advice to use --isolate, if a cell's own statement is known to have faulted."""
    is_placed = site and site.cell and site.lines and not (site.call and site.call.thread)
    return _ISOLATE if is_placed and session.namespace and not session.isolated else ""


def assert_cause(site: Site | None, asserts: list[str]) -> str | None:
    """Returns in plain words why an assert fails in the site's calls, or with that text."""
    calls = _calls(site)
    operations = [name for name, is_kernel in calls if not is_kernel]
    if calls and not operations and not (site and site.coalesced):
        return "the kernel's own assert did not hold"
    causes = (library.assert_cause(operations, "".join(asserts)) for library in LIBRARIES)
    return next(filter(None, causes), None)
