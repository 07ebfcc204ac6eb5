"""The reports of everyday errors, whose own text does not lead to their fix."""

import re
import sys
from pathlib import Path

from ..backends.cuda import detect, driver, inventory, nvml, packages
from ..core import codes
from ..core.report import Certainty, Event, Evidence, Kind, Line, Report
from ..core.sizes import MOST_STATIC_SHARED
from ..core.symbols import demangled
from ..libraries.library import BuildError, Mistake
from ..libraries.registry import LIBRARIES
from ..libraries.torch import builds, mixed_devices
from ..marks import embedded, sources, stacks
from ..session import session
from . import building, locating, out_of_memory, raising, refusals, remedies, survival
from .building import optional
from .locating import Verdict
from .survival import Gpus

_WITH_A_SCREEN = (*codes.REFUSED_LAUNCH, codes.NO_BINARY, codes.PTX_TOO_NEW)
_MOST_BUILD_ERRORS = 4
_WRITTEN_FROM_STRINGS = ("cuda.cu", "main.cpp")  # by load_inline
_TOO_MUCH_SHARED = re.compile(r"'(\w+)' uses too much shared data \((\w+) bytes, (\w+) max")


def of_mistake(error: BaseException, mistake: Mistake) -> Report:
    """Returns the report of an error that has no CUDA code."""
    report = Report(Kind.MISTAKE, str(error).strip().partition("\n")[0])
    verdict = raising.origin_of(error, [])
    if mistake is Mistake.MIXED_DEVICES:
        frames = [
            mixed_devices.FailedFrame(frame, source, stacks.is_installed(frame.f_code.co_filename))
            for frame, source in sources.failed_expressions(error)
            if stacks.packages[frame.f_globals.get("__name__")] not in stacks.PLUMBING
        ]
        facts, fix = mixed_devices.explain(error, frames)
        report.remedies = [fix]
        if facts:
            report.evidence = [Evidence(report.headline)]
            report.headline, *report.details = facts
    elif mistake is Mistake.FORK:
        _forked(report, error, verdict)
    elif mistake is Mistake.UNREACHABLE_ARRAY:
        _unreachable_array(report, error)
    elif mistake is Mistake.CPU_BUILD:
        gpus = inventory.gpus()
        report.details, report.remedies = builds.for_the_cpu(
            gpus[0].name if gpus else None, packages.torch_commands, session.shell is not None
        )
    else:
        _too_much_shared(report, error)
    return building.complete(report, verdict)


def of_compile_errors(error: BaseException, errors: list[str]) -> Report:
    """Returns the report of a kernel that did not compile."""
    kind = Kind.MISTAKE if errors else Kind.OTHER
    report = Report(kind, "a kernel did not compile", details=errors)
    return building.complete(report, raising.origin_of(error, []))


def of_build_errors(error: BaseException, errors: list[BuildError]) -> Report:
    """Returns the report of a C++ extension that did not compile."""
    report = Report(Kind.MISTAKE if errors else Kind.OTHER, "the extension did not compile")
    for each in errors[:_MOST_BUILD_ERRORS]:
        line = _line_of(each) if each.file else None
        place = f", in {sources.place_of(line)}" if line else ""
        report.events.append(Event(each.message + place, line))
    if errors[_MOST_BUILD_ERRORS:]:
        report.notes.append(f"the compiler has {len(errors) - _MOST_BUILD_ERRORS} more errors.")
    verdict = raising.origin_of(error, [])
    verdict.blame.excerpt = None
    return building.complete(report, verdict)


def _line_of(error: BuildError) -> Line:
    """Returns the line that a compiler means, in the user's cell if it was written there."""
    file = Path(error.file)
    # It is read afresh, since the next build overwrites it.
    lines = file.read_text(errors="replace").split("\n") if file.is_file() else []
    text = "".join(lines[error.line - 1 : error.line]).strip()
    is_a_copy = text and file.name in _WRITTEN_FROM_STRINGS
    if is_a_copy and (found := embedded.holder_of(lines, error.line - 1, sys._getframe())):
        return Line("", found[0], found[2], text, found[1])
    return Line("", error.file, error.line, text, None)


def complete(report: Report, error: BaseException, gpus: Gpus, origin: Verdict | None) -> Report:
    """Completes the report of an error that CUDA has survived."""
    verdict, code = origin or raising.origin_of(error, gpus.alive), report.code
    if origin is None and _may_be_older(error, code) and (site := refusals.take(code)):
        noticed = raising.where_noticed(error, site)
        origin = verdict = locating.at_site(site, Certainty.CAUSED)
        verdict.blame.noticed += [noticed] if noticed else []
    report.device = report.device or verdict.device
    if code is not None and driver.ready():
        report.outcome = survival.still_usable(gpus)
    if code in _WITH_A_SCREEN:
        report.kind = Kind.MISTAKE
    is_explained = code == codes.OUT_OF_MEMORY or remedies.problem_of(verdict.site) is not None
    report.evidence = [Evidence(each.text, not is_explained) for each in report.evidence]
    if origin is None and _may_be_older(error, code):
        verdict.blame.certainty = Certainty.NOTICED
        verdict.doubts.append(
            "it may be older than this line: CUDA keeps a refused launch's error for whoever asks "
            "next. gpumagic lint finds an extension's launches that are not checked."
        )
    if code == codes.OUT_OF_MEMORY:
        with optional(report, "list of memory"):
            out_of_memory.complete(report, error)
    with optional(report, "hint"):
        if code == codes.NOT_INITIALIZED and detect.cuda_started():
            _forked(report, error, verdict)
        elif code == codes.NO_BINARY:
            _architectures(report)
        elif code == codes.PTX_TOO_NEW:
            _versions(report)
    return building.complete(report, verdict)


def _may_be_older(error: BaseException, code: int | None) -> bool:
    """Whether the error is the runtime's last, which anybody's refused launch may have left."""
    is_refusal = code in (*codes.REFUSED_LAUNCH, codes.NO_BINARY)
    return is_refusal and builds.is_from_shared_runtime(error)


def _forked(report: Report, error: BaseException, verdict: Verdict) -> None:
    when = session.cuda_started or (f"in In[{session.cell}]" if session.cell else "earlier")
    report.kind, report.headline = Kind.MISTAKE, "a forked child process cannot use CUDA"
    report.details = [f"CUDA started {when}, before the child was forked"]
    report.remedies = [
        'keep the child on the CPU, or start it with "spawn", as in '
        'DataLoader(..., multiprocessing_context="spawn"). Its code must then be in a .py file'
    ]
    raising.add_childs_frames(verdict.blame, error)


def _unreachable_array(report: Report, error: BaseException) -> None:
    problems = (each.errors.unreachable_array(error) for each in LIBRARIES)
    if (problem := next(filter(None, problems), None)) is None:
        report.kind = Kind.OTHER
        return
    report.evidence = [Evidence(report.headline)]
    report.headline, report.remedies = problem.what, [problem.fix]


def _too_much_shared(report: Report, error: BaseException) -> None:
    if (found := _TOO_MUCH_SHARED.search(str(error))) is None:
        report.kind = Kind.OTHER
        return
    size, most = int(found[2], 0), int(found[3], 0)
    report.headline = (
        f"kernel {demangled(found[1])} declares {size:,} bytes of shared memory, but a block "
        f"may declare {min(most, MOST_STATIC_SHARED):,}"
    )
    fix = "make its shared arrays smaller, such as one tile for each block"
    if most > MOST_STATIC_SHARED:
        fix += f". Only dynamic shared memory can be raised, to {most:,}"
    report.remedies = [fix]


def _architectures(report: Report) -> None:
    ordinal = report.device.index if report.device else 0
    gpu = next((each for each in inventory.gpus() if each.ordinal == ordinal), None)
    if not (gpu and gpu.card and (capability := nvml.capability(gpu.card))):
        return
    fact = f"cuda:{ordinal} ({gpu.name}) is sm_{capability[0]}{capability[1]}"
    fix = "build the kernel for that architecture"
    if builds.is_loaded() and (built := packages.torch_architectures()):
        more, fix = builds.without_an_image(built, capability, packages.runs_on(built, capability))
        fact += more
    report.details.append(fact)
    report.remedies = [fix]


def _versions(report: Report) -> None:
    if not (version := detect.driver_cuda_version()):
        return
    built = [f"NVRTC {packages.version(name)}" for name in packages.nvrtc_wheels().values()]
    if torch_cuda := packages.torch_cuda():
        built.append(f"PyTorch's CUDA {torch_cuda}")
    fact = f"the driver reads PTX up to CUDA {version // 1000}.{version % 1000 // 10}"
    report.details.append(f"{fact}; installed are {' and '.join(built)}" if built else fact)
