"""The end of a report: what state CUDA is in, and what to do next."""

from collections.abc import Callable

from ..backends.cuda import driver
from ..core import codes
from ..core.device import Device
from ..libraries.registry import LIBRARIES
from ..marks.sites import Site
from ..session import session
from . import evidence
from .aftermath import Gpus, losses, next_run, still_usable

ISOLATED = "note: the cell was isolated, so no variable has changed."
_ISOLATE = ". After the restart, --isolate survives a retry"


def lacking(part: str, failure: Exception) -> str:
    reason = str(failure).partition("\n")[0]
    return f"note: gpumagic has no {part} for this error ({type(failure).__name__}: {reason})"


def optional(part: str, gather: Callable[[], list[str]]) -> list[str]:
    """Notes that the report can do without."""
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
        return [ISOLATED, cause + remedy]
    if sticky:
        cause += remedy or (_ISOLATE if session.namespace else "")
        return [*optional("list of lost variables", lambda: losses(gpus)), cause]
    return [still_usable(gpus), cause] if driver.ready() else [cause]


def limit(error: BaseException) -> str | None:
    return next((text for each, text in evidence.limits.items() if each is error), None)


def use_check(
    site: Site | None, code: int | None, is_explained: bool, device: Device | None
) -> str:
    """The advice to use --check, where that would have refused the call."""
    if site is None or session.checks:
        return ""
    calls = [(site.kernel, site.call.is_kernel)] if site.call else []
    calls += [place[:2] for place in site.shared.places.values()] if site.shared else []
    how = next_run("--check", device)
    if code == codes.ASSERT and is_explained and any(not is_kernel for _, is_kernel in calls):
        return f". {how} names it, and CUDA survives"
    misfit = next((evidence.misfits[name] for name, _ in calls if name in evidence.misfits), None)
    return f". In one of its launches, {misfit}. {how} refuses that" if misfit else ""


def assert_cause(site: Site | None, asserts: list[str]) -> str | None:
    operation = site.kernel if site and site.call and not site.call.is_kernel else None
    if site and site.kernel and not operation:
        return "the kernel's own assert did not hold"
    causes = (library.assert_cause(operation, "".join(asserts)) for library in LIBRARIES)
    return next(filter(None, causes), None)
