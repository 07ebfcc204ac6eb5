"""What gpumagic attaches to an exception: its report, its record and its text."""

import dataclasses
from typing import Any

from ..core.errors import CASE, Error, LaunchError
from ..core.report import Report
from . import history, message_stack
from .history import ErrorRecord
from .locating import Verdict

_RECORD = "_gpumagic_explained"


@dataclasses.dataclass
class _Case:
    """The attachments that stay behind when the exception is pickled."""

    report: Report | None = None
    origin: Verdict | None = None
    messages: int = 0  # how many of an Error's come from the report
    note: str | None = None  # the one that gpumagic has added to a library's exception

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _case(error: BaseException) -> _Case:
    return vars(error).get(CASE) or _Case()


def is_explained(error: BaseException) -> bool:
    return _RECORD in vars(error)


def mark_explained(error: BaseException) -> None:
    """Notes that an error is to get no report, or no further one."""
    vars(error).setdefault(_RECORD, None)


def record_of(error: BaseException) -> ErrorRecord | None:
    record: ErrorRecord | None = vars(error).get(_RECORD)
    return record


def report_of(error: BaseException) -> Report | None:
    """Returns an error's report, with any messages that have been appended to the error since."""
    case = _case(error)
    if case.report and isinstance(error, Error) and error.messages[case.messages :]:
        noticed = [*case.report.blame.noticed, *error.messages[case.messages :]]
        blame = dataclasses.replace(case.report.blame, noticed=noticed)
        return dataclasses.replace(case.report, blame=blame)
    return case.report


def others_notes(error: BaseException) -> list[str]:
    """Returns an exception's notes, without the one that holds its report."""
    return [note for note in getattr(error, "__notes__", ()) if note is not _case(error).note]


def origin_of(error: BaseException) -> Verdict | None:
    return _case(error).origin


def set_origin(error: BaseException, origin: Verdict) -> None:
    """Gives an error its origin, where the raiser knows that for certain."""
    vars(error)[CASE] = dataclasses.replace(_case(error), origin=origin)


def set_report(error: BaseException, report: Report) -> None:
    """Gives an error its report, and that report's text. Nothing is recorded."""
    case = _Case(report)
    if isinstance(error, LaunchError):
        error.sticky, error.device, error.stream = report.sticky, report.device, report.stream
    if isinstance(error, Error):
        error.messages = message_stack.messages(report, message_stack.MOST_FRAMES)
        error.notes, case.messages = message_stack.notes(report), len(error.messages)
    elif isinstance(error, KeyboardInterrupt):  # which has no text of its own
        error.args = (message_stack.text(report),)
    else:
        case.note = message_stack.text(report)
        error.__notes__ = [*others_notes(error), case.note]
    vars(error)[CASE] = case


def attach(error: BaseException, report: Report) -> ErrorRecord:
    """Gives an error its final report. Returns the record that is made from that."""
    set_report(error, report)
    record = vars(error)[_RECORD] = ErrorRecord(
        messages=message_stack.messages(report),
        notes=message_stack.notes(report),
        code=report.code,
        sticky=report.sticky,
        device=report.device,
        stream=report.stream,
        kernel=report.kernel,
        cell=report.cell,
        lines=report.lines,
        time=report.time,
        stack=tuple(history.Frame(*line) for line in report.stack),
        indices=report.indices,
    )
    return record
