"""From an exception to its report, which is recorded once and which the exception then carries."""

import re
import threading

from ..backends.cuda import driver
from ..core import codes
from ..core.backend import backend_for
from ..core.collector import collector_paused
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..core.health import health
from ..core.report import Evidence, Kind, Report
from ..libraries import recognise
from ..libraries.error_text import NO_CODE
from ..memory import whole_gpu
from ..session import session
from . import (
    attached,
    building,
    everyday,
    evidence,
    fatal,
    history,
    message_stack,
    repeats,
    survival,
)
from .survival import Gpus

DEADLY = (*codes.FATAL, NO_CODE)
_ELSEWHERE = "CUDA has not died in this process, so the fault may be a worker process's."
_UNSTARTED = re.compile("_STATUS_(NOT_INITIALIZED|ALLOC_FAILED|INTERNAL_ERROR)")

lock = threading.RLock()


def explain(error: BaseException | None) -> None:
    """Records a failure and completes its report, once. Other exceptions are left alone."""
    if error is None or not (recognise.may_be_failure(error) or attached.report_of(error)):
        return
    with lock, collector_paused():
        if attached.is_explained(error):
            return
        try:
            _explain(error)
        except Exception as failure:  # nothing that a report gathers may replace the error
            attached.mark_explained(error)
            error.add_note(message_stack.note(building.lacking("report", failure)))


class explaining:
    """A block that explains whichever error leaves it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        explain(error)


def record(error: BaseException, report: Report, killed: list[Device] | None = None) -> None:
    """Records a new failure, and attaches its report. `killed` are the GPUs that died of it."""
    if report.sticky:
        health.add(report, killed or [])
        session.once(repeats.silence_destructors)
    history.add(attached.attach(error, report))


def _explain(error: BaseException) -> None:
    if draft := attached.report_of(error):  # a check has made it
        record(error, draft)
    elif mistake := recognise.mistake(error):
        record(error, everyday.of_mistake(error, mistake))
    elif (errors := recognise.compile_errors(error)) is not None:
        record(error, everyday.of_compile_errors(error, errors))
    elif (messages := recognise.build_errors(error)) is not None:
        record(error, everyday.of_build_errors(error, list(messages)))
    elif recognise.cuda_code(error) in DEADLY and (death := health.take_unreported()):
        death.report = fatal.raised_at_last(death.report, error)
        history.amend_fatal(attached.attach(error, death.report))
    else:
        _explain_cuda_error(error)


def _explain_cuda_error(error: BaseException) -> None:
    report = _draft(error)
    gpus = Gpus({}, []) if report.code is None else survival.probe()
    if report.code == NO_CODE:
        report.code = next(iter(gpus.dead.values()), None) or _if_full(error)
        if report.code is None:
            return
    if report.code is not None and not isinstance(error, LaunchError):
        report.headline = codes.headline(report.code)
        is_remote = type(error.__cause__).__name__.endswith("RemoteTraceback")
        if report.code in codes.FATAL and not gpus.dead and (is_remote or gpus.alive):
            attached.mark_explained(error)
            error.add_note(message_stack.note(_ELSEWHERE))
            return

    killed, origin = gpus.newly_dead(), attached.origin_of(error)
    are_all_dead = gpus.dead and not gpus.alive
    if not (killed or are_all_dead or report.sticky or report.code in codes.FATAL):
        record(error, everyday.complete(report, error, gpus, origin))
    elif killed or health.latest is None:
        record(error, fatal.complete(report, error, gpus, origin), killed)
    else:
        device = report.device or _current_gpu()
        first = health.dead.get(device, health.latest) if device else health.latest
        history.count_repeat(again_in_sight=True)
        attached.attach(error, fatal.repeat(first.report, gpus, device))


def _draft(error: BaseException) -> Report:
    """Returns a report with what the error itself says, and the driver's log."""
    report = Report(Kind.OTHER, "", code=recognise.cuda_code(error))
    if isinstance(error, LaunchError):
        report.headline, *report.details = error.messages
        report.sticky, report.device, report.stream = error.sticky, error.device, error.stream
        report.notes, report.remedies = list(error.remarks), list(error.fixes)
    if report.code:  # before any query adds to the log
        with building.optional(report, "driver log"):
            report.evidence = [Evidence(line) for line in evidence.driver_log(report.code)]
    return report


def is_repeat(error: LaunchError) -> bool:
    """Whether it only repeats a fatal error that has been reported."""
    if health.unreported is not None or not repeats.is_repeat(error):
        return False
    return not survival.probe().newly_dead()


def _if_full(error: BaseException) -> int | None:
    """Returns the code for out of memory if that is why cuBLAS or cuDNN could not start."""
    gpu = _current_gpu() if _UNSTARTED.search(str(error)) else None
    return codes.OUT_OF_MEMORY if gpu and whole_gpu.is_nearly_full(gpu.ordinal) else None


def _current_gpu() -> Device | None:
    return backend_for(DeviceType.CUDA).get_device() if driver.ready() else None
