"""Turns an exception into a record, and gives the exception the record's lines."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Sequence

from ..backends import codes, inventory, presence
from ..core import errors
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..libraries import recognise
from . import blame, history, lanes, notebook, sites, trail
from .blame import Finding
from .history import ErrorRecord
from .sites import Site

_EXPLAINED = "_gpumagic_explained"
_ORIGIN = "_gpumagic_origin"
_lock = threading.RLock()


def is_failure(error: BaseException) -> bool:
    """Whether it is a device's failure, as opposed to any other Python exception."""
    return (
        isinstance(error, LaunchError)
        or recognise.cuda_code(error) is not None
        or recognise.is_compile_error(error)
    )


def is_explained(error: BaseException) -> bool:
    return _EXPLAINED in vars(error)


def is_echo(error: BaseException) -> bool:
    """Whether it only repeats the fatal error, which has been reported."""
    first = history.fatal()
    code = error.code if isinstance(error, LaunchError) else recognise.cuda_code(error)
    return first is not None and code is not None and (code == first.code or code in codes.FATAL)


def set_origin(error: BaseException, finding: Finding) -> None:
    """For a raiser that knows the error's place for certain."""
    vars(error)[_ORIGIN] = finding


def explain(error: BaseException, waited: bool = False) -> None:
    """Records a failure and completes its report, once. Other exceptions are left alone.

    `waited` says that a wait or a check found it, and not the statement that is running.
    """
    if not is_failure(error):
        return
    with _lock:
        if is_explained(error):
            return
        vars(error)[_EXPLAINED] = True
        record = _record(error, waited)
    if isinstance(error, LaunchError):
        error.messages, error.notes = list(record.messages), list(record.notes)
        error.sticky, error.device, error.stream = record.sticky, record.device, record.stream
    else:
        error.add_note(str(record))


errors.explainers.append(lambda error: explain(error, waited=True))


def _record(error: BaseException, waited: bool) -> ErrorRecord:
    own = error if isinstance(error, LaunchError) else None
    code = own.code if own else recognise.cuda_code(error)
    head = own.messages if own else [codes.headline(code) if code else "a kernel did not compile"]
    origin: Finding | None = vars(error).pop(_ORIGIN, None)
    dead = _dead_devices() if code is not None else []
    sticky = bool(dead) or code in codes.FATAL or bool(own and own.sticky)
    if sticky and (first := history.fatal()) is not None:
        history.count_echo(again_in_sight=True)
        return _echo(first)
    if origin is not None:
        finding = origin
    elif dead:
        finding = _after_fault(dead)
    else:
        finding = _where_raised()
    device = (own and own.device) or finding.device or (dead[0] if len(dead) == 1 else None)
    stream = (own and own.stream) or finding.stream
    site = finding.site
    record = ErrorRecord(
        messages=[*head, *finding.messages, *_noticed(site, waited), *_location(device, stream)],
        notes=[*(own.notes if own else []), *finding.notes, *_advice(code, sticky)],
        code=code,
        sticky=sticky,
        device=device,
        stream=stream,
        kernel=site.kernel if site else None,
        cell=site.cell if site else None,
        lines=site.lines if site else None,
    )
    history.add(record)
    lanes.dead.update(dead)
    return record


def _dead_devices() -> list[Device]:
    """Probes each GPU that has a context."""
    if not presence.cuda_started():
        return []
    from ..backends import driver
    from ..backends.cuda import backend

    if not driver.usable():
        return []
    devices = [Device(DeviceType.CUDA, index) for index in range(inventory.count())]
    return [device for device in devices if backend.dead(device)]


def _after_fault(dead: Sequence[Device]) -> Finding:
    if trail.current() is None and not any(
        a.unfinished() for a in lanes.lanes() if a.device in dead
    ):
        finding = _where_raised()
        if finding.site is not None:
            finding.notes.append("note: an earlier cell may have queued it; a guard names the line")
        return finding
    return blame.from_marks(dead, [])


def _where_raised() -> Finding:
    if (open_trail := trail.current()) is None:
        cell = notebook.running.cell
        if cell is None:
            return Finding()
        return Finding([f"noticed in In[{cell}], which had no guard"], site=Site(cell, ""))
    stream = open_trail.streams[0]
    if open_trail.site is None:
        return Finding(device=stream.device, stream=stream.name)
    return blame.at_site(open_trail.site, "raised", stream.device, stream.name)


def _noticed(site: Site | None, waited: bool) -> list[str]:
    """The open annotations that are not known to have been open at the launch."""
    known = site.annotations if site else ()
    if site is not None and site.lines is not None and not waited:
        return []
    return [f"noticed during: {text}" for text in sites.annotated.get() if text not in known]


def _location(device: Device | None, stream: str | None) -> list[str]:
    lines = [f'on stream "{stream}"'] if stream is not None else []
    if device is not None:
        name = None
        if device.type is DeviceType.CUDA:
            with contextlib.suppress(errors.UsageError):
                name = inventory.name_of(device.ordinal)
        lines.append(f"on {device} ({name})" if name else f"on {device}")
    return lines


def _advice(code: int | None, sticky: bool) -> list[str]:
    if code is None:
        return []
    cause = f"help: {codes.explain(code).cause}"
    if sticky:
        until = "the Jupyter kernel restarts" if notebook.namespace else "it restarts"
        return [f"note: CUDA is unusable in this process until {until}.", cause]
    if not presence.cuda_started():
        return [cause]
    return ["note: CUDA is still usable; no restart is needed.", cause]


def _echo(first: ErrorRecord) -> ErrorRecord:
    place = "an earlier fault"
    if first.cell is not None and first.lines:
        place = f"the fault of {Site(first.cell, '', first.lines).place()}"
    hint = " %gpu error shows the first report." if notebook.namespace else ""
    return dataclasses.replace(
        first,
        messages=[first.messages[0], f"an echo of {place}, and no new error"],
        notes=[f"note: CUDA is unusable in this process until it restarts.{hint}"],
    )
