"""Chooses a report's remedies, from the kind of failure and the switches that are on."""

import enum
import re
import sys
from collections.abc import Collection

from ..core import codes
from ..core.report import Kind, Report
from ..libraries.hook_points import Problem, Unwatched
from ..libraries.registry import LIBRARIES
from ..marks import tracker
from ..marks.sites import Site
from ..session import session

_CAUGHT_INSIDE = (700, codes.ASSERT, 716, 717, 719)  # bad accesses, and a trap
_EXCLUDED = re.compile(r"\s+(--trace|--async|--after[\s=]+\S+|#.*)")  # beside --step or --trace


class Gap(enum.Enum):
    """A gap in the evidence, which a switch could close at the next run."""

    NO_SINGLE_CAUSE = enum.auto()
    UNWATCHED_WORK = enum.auto()
    TIMED_CALLS = enum.auto()
    COALESCED_CALLS = enum.auto()
    LOOP = enum.auto()  # the blamed statement is a block with no marks inside


def choose(report: Report, site: Site | None, gaps: Collection[Gap]) -> list[str]:
    """Returns a report's remedies: its own fixes or else its code's cause, and the next step."""
    fixes = report.remedies
    if not fixes and report.code is not None:
        fixes = [_likely_cause(report, site) or codes.explain(report.code).cause]
    if (report.has_nan or _asserts_on_nan(report)) and not session.nan_users:
        command = _next_time(turn_on("nan")) if report.sticky else turn_on("nan")
        return [*fixes, f"{command} names the operation where a NaN began"]
    if report.kind is not Kind.FATAL:
        return fixes
    steps = _use_check(report, site)
    if not (steps and site and site.call):  # one next step is enough, and --check is the cheaper
        steps += _use_finer_marks(gaps, _cell_to_run_again(site))
    if Gap.UNWATCHED_WORK in gaps:
        steps += _for_unwatched_work(site)
    return fixes + (steps or _use_isolate(site))


def _asserts_on_nan(report: Report) -> bool:
    return report.code == codes.ASSERT and any("`nan`" in each.text for each in report.evidence)


def problem_of(site: Site | None) -> Problem | None:
    """Returns what a check has found wrong with the site's launch."""
    findings = site.call.findings if site and site.call else ()
    return next((each for each in findings if isinstance(each, Problem)), None)


def _calls(site: Site | None) -> list[tuple[str, bool]]:
    """Returns the name of each call at the site, and whether it is a kernel."""
    if site is not None and site.coalesced is not None:
        return [place[:2] for place in site.coalesced.places.values()]
    return [(site.kernel, not site.call or site.call.is_kernel)] if site and site.kernel else []


def _likely_cause(report: Report, site: Site | None) -> str | None:
    """Returns why the site's calls fail with the report's code, if more is known than the code."""
    if report.code != codes.ASSERT:
        problem = problem_of(site)
        return f"{problem.what}. {problem.fix}" if problem and problem.is_limit else None
    calls = _calls(site)
    operations = [name for name, is_kernel in calls if not is_kernel]
    if calls and not operations and not (site and site.coalesced):
        return "the kernel's own assert did not hold"
    text = "".join(each.text for each in report.evidence)
    return next(
        filter(None, (each.errors.assert_cause(operations, text) for each in LIBRARIES)), None
    )


def turn_on(switch: str) -> str:
    """Returns the command that turns --check, --races or --nan on here."""
    if not session.namespace:
        return f"gpumagic run --{switch}"
    if session.isolated:
        return f"--{switch}"
    return "%gpu check on" if switch == "check" else f"%gpu check {switch}"


def _next_time(command: str) -> str:
    return (
        f"after the restart, {command}" if session.namespace and not session.isolated else command
    )


def _use_check(report: Report, site: Site | None) -> list[str]:
    if session.checks:
        return []
    command = _next_time(turn_on("check"))
    if report.indices is not None:
        where = "" if session.namespace else "In an except block, "
        batch = f"{where}{_after_import()}gpumagic.last_error().indices holds that batch"
        return [f"{command} keeps CUDA alive. {batch}"]
    has_operation = not all(is_kernel for _, is_kernel in _calls(site))
    if report.code == codes.ASSERT and has_operation and _likely_cause(report, site):
        return [f"{command} names the bad value, and keeps CUDA alive"]
    if problem := problem_of(site):
        return (
            [] if problem.is_limit else [f"in this launch, {problem.what}. {command} refuses that"]
        )
    calls = site and (site.call or site.coalesced)
    if report.code in _CAUGHT_INSIDE and calls and calls.can_look_inside:
        # Only the attempt shows whether a kernel can be instrumented, so this promises nothing.
        return [f"{command} looks for the bad line inside the kernel"]
    return []


def _cell_to_run_again(site: Site | None) -> int | None:
    """Returns the cell that queued the fault, or else the running one if it is guarded on a GPU."""
    if site is not None and not site.is_older:
        return site.cell
    return session.running.cell if session.guards else None


def _use_finer_marks(gaps: Collection[Gap], cell: int | None) -> list[str]:
    header = session.headers.get(cell, "") if cell is not None else ""
    flags, active = header.partition("#")[0].split(), tracker.current()
    if "--step" in flags or (active is not None and active.stepping):
        return []

    def advise(flag: str, effect: str) -> list[str]:
        if not session.namespace:
            return [f"gpumagic run {flag} {effect}"]
        if session.isolated:
            return [f"{flag} {effect}"]
        # The cell's own header would win over a new %device.
        return [
            f"after the restart, {_EXCLUDED.sub('', header).strip() or '%device'} {flag} {effect}"
        ]

    is_tracing = "--trace" in flags or True in session.guards.values()
    can_step_operations = any(each.is_stepped for each in unwatched_in_use())
    if Gap.TIMED_CALLS in gaps:
        return advise("--step", "gives timed calls a mark of their own too")
    if Gap.COALESCED_CALLS in gaps and not is_tracing:
        return advise("--trace", "gives every call a mark of its own")
    if can_step_operations and (Gap.NO_SINGLE_CAUSE in gaps or Gap.UNWATCHED_WORK in gaps):
        return advise("--step", "waits after each PyTorch operation, and so names the cause")
    if Gap.NO_SINGLE_CAUSE in gaps:
        return advise(
            "--step", "waits after each statement and watched call, and so names the cause"
        )
    if Gap.LOOP in gaps and not is_tracing:
        return advise("--trace", "also marks inside loops, and gives the iteration")
    return []


def unwatched_in_use() -> list[Unwatched]:
    """Returns the kinds of unwatched work of each library that is in use."""
    loaded = ((each, sys.modules.get(each.module)) for each in LIBRARIES)
    return [
        found for each, module in loaded if module and (found := each.watching.unwatched(module))
    ]


def _for_unwatched_work(site: Site | None) -> list[str]:
    in_use = unwatched_in_use()
    steps = [each.help for each in in_use if each.help]
    if not any(each.is_stepped for each in in_use) and not (site and site.annotations):
        steps.append(
            f"to tell such calls apart, {_after_import()}wrap them in gpumagic.launch(), or, "
            'under a guard, in `with gpumagic.annotate("text"):`'
        )
    return steps


def _use_isolate(site: Site | None) -> list[str]:
    """Returns the advice to use --isolate, if a cell's own statement is known to have faulted."""
    is_placed = site and site.cell and site.lines and not (site.call and site.call.thread)
    if is_placed and session.namespace and not session.isolated:
        return ["after the restart, a retry under %%device --isolate loses nothing"]
    return []


def _after_import() -> str:
    """Returns the words that a notebook needs before a call of gpumagic, if it lacks the name."""
    return "import gpumagic; " if session.namespace and "gpumagic" not in session.namespace else ""


def interrupt() -> str:
    """Returns what the user calls an interrupt here."""
    return "an interrupt" if hasattr(session.shell, "kernel") or session.isolated else "Ctrl-C"


def for_endless_work(can_look_inside: bool) -> str:
    """Returns how to stop, at the next run, work that seems never to end."""
    if can_look_inside and not session.checks:
        return (
            f"Next time, after {turn_on('check')}, {interrupt()} stops a kernel that is in a loop, "
            f"and names the loop. For a deadlock at a barrier, use {turn_on('races')}."
        )
    return f"Next time, under %%device --isolate, {interrupt()} stops it."
