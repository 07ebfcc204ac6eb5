"""Turns an exception into a record, and gives the exception the record's lines."""

from __future__ import annotations

import dataclasses
import threading

from ..backends import codes, driver, inventory
from ..core import errors
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..libraries import recognise
from ..memory import holders, listing, walk
from . import blame, echoes, evidence, hints, history, lanes, notebook, sites, trail
from .blame import Finding
from .hints import Hint
from .history import ErrorRecord
from .sites import Site

_EXPLAINED = "_gpumagic_explained"
_ORIGIN = "_gpumagic_origin"
UNHARMED = (
    "note: the cell was isolated: the notebook's CUDA is unharmed, and no variable has changed."
)
_MOST_LOST_NAMES = 12
_lock = threading.RLock()


def is_explained(error: BaseException) -> bool:
    return _EXPLAINED in vars(error)


def mark_explained(error: BaseException) -> None:
    vars(error)[_EXPLAINED] = True


def set_origin(error: BaseException, finding: Finding) -> None:
    """For a raiser that knows the error's place for certain."""
    vars(error)[_ORIGIN] = finding


def explain(error: BaseException, waited: bool = False) -> ErrorRecord | None:
    """Records a failure and completes its report, once. Other exceptions are left alone.

    `waited` says that a wait or a check found it, and not the statement that is running.
    """
    if not recognise.is_failure(error):
        return None
    with _lock:
        if is_explained(error):
            return None
        mark_explained(error)
        record = _record(error, waited)
    if isinstance(error, LaunchError):
        error.messages, error.notes = list(record.messages), list(record.notes)
        error.sticky, error.device, error.stream = record.sticky, record.device, record.stream
    else:
        error.add_note(str(record))
    return record


errors.explainers.append(lambda error: explain(error, waited=True))


def _record(error: BaseException, waited: bool) -> ErrorRecord:
    own = error if isinstance(error, LaunchError) else None
    code = recognise.cuda_code(error)
    origin: Finding | None = vars(error).pop(_ORIGIN, None)
    log = evidence.driver_log(code) if code is not None else []
    dead = _dead_devices() if code is not None else []
    sticky = bool(dead) or code in codes.FATAL or bool(own and own.sticky)
    if sticky and (first := history.fatal()) is not None:
        history.count_echo(again_in_sight=True)
        return _echo(first)
    finding = origin or (blame.after_fault(dead) if dead else None) or _where_raised(sticky)
    if own is not None:
        head, details = own.messages, own.notes
    elif code is not None:
        head, details = [codes.headline(code)], []
    else:
        head, details = ["a kernel did not compile"], evidence.compile_errors(error)
    device = (own and own.device) or finding.device or (dead[0] if len(dead) == 1 else None)
    stream = (own and own.stream) or finding.stream
    site = finding.site
    notes = [*details, *evidence.asserts(code), *log, *_advice(code, sticky), *finding.notes]
    if code == codes.OUT_OF_MEMORY and not sticky and notebook.namespace and not notebook.isolated:
        on_gpu = device.index if device and device.type is DeviceType.CUDA else None
        notes += listing.notes(holders.census(notebook.namespace, error), on_gpu)
    record = ErrorRecord(
        messages=[*head, *finding.messages, *_noticed(site, waited), *_location(device, stream)],
        notes=sorted(notes, key=lambda line: line.startswith("help:")),
        code=code,
        sticky=sticky,
        device=device,
        stream=stream,
        kernel=site.kernel if site else None,
        cell=site.cell if site else None,
        lines=site.lines if site else None,
    )
    history.add(record)
    if sticky:
        lanes.dead.update(dead)
        echoes.silence_destructors()
    return record


def _dead_devices() -> list[Device]:
    """Probes each GPU that has a context."""
    if not driver.ready():
        return []
    from ..backends.cuda import backend

    return [device for device in inventory.devices() if backend.dead(device)]


def _where_raised(sticky: bool) -> Finding:
    open_trail, cell = trail.current(), notebook.running.cell
    if sticky or open_trail is None:
        if cell is None:
            return Finding()
        doubt = ["note: an earlier cell may have queued it; a guarded cell's report names the line"]
        where = f"noticed in In[{cell}], outside any GPU's guard"
        return Finding([where], doubt if sticky else [], Site(cell, ""))
    stream = open_trail.streams[0]
    if open_trail.site is None:
        return Finding(device=stream.device, stream=stream.name)
    # The statement may have left the guard's device or stream for the call that failed.
    hinted = hints.about(open_trail.site, whole_cell=False)
    known = stream.device.type is DeviceType.CPU or Hint.GPUS not in hinted or inventory.count() < 2
    name = stream.name if known and Hint.STREAMS not in hinted else None
    return blame.at_site(open_trail.site, "raised", stream.device if known else None, name)


def _noticed(site: Site | None, waited: bool) -> list[str]:
    """The open annotations that are not known to have been open at the launch."""
    known = site.annotations if site else ()
    if site is not None and site.lines is not None and not waited:
        return []
    return [f"noticed during: {text}" for text in sites.annotated.get() if text not in known]


def _location(device: Device | None, stream: str | None) -> list[str]:
    lines = [f'on stream "{stream}"'] if stream is not None else []
    if device is not None:
        on_gpu = device.type is DeviceType.CUDA and device.index is not None
        name = inventory.name_of(device.ordinal) if on_gpu else None
        lines.append(f"on {device} ({name})" if name else f"on {device}")
    return [*lines, host] if (host := notebook.host_and_rank()) else lines


def _unusable() -> str:
    until = "the Jupyter kernel restarts" if notebook.namespace else "it restarts"
    return f"note: CUDA is unusable in this process until {until}."


def _advice(code: int | None, sticky: bool) -> list[str]:
    if code is None:
        return []
    cause = f"help: {codes.explain(code).cause}"
    if notebook.isolated:
        return [UNHARMED, cause]
    if sticky:
        cause += "; --isolate survives a retry" if notebook.namespace else ""
        lost = walk.names_holding_gpu_data(notebook.namespace)
        more = len(lost) - _MOST_LOST_NAMES
        names = ", ".join(lost[:_MOST_LOST_NAMES]) + (f" and {more} more" if more > 0 else "")
        return [f"{_unusable()} Lost with it: {names}" if lost else _unusable(), cause]
    if not driver.ready():
        return [cause]
    return ["note: CUDA is still usable; no restart is needed.", cause]


def _echo(first: ErrorRecord) -> ErrorRecord:
    place = "an earlier fault"
    if first.cell is not None:
        place = f"the fault {'of' if first.lines else 'noticed in'} "
        place += Site(first.cell, "", first.lines).place()
    hint = " %gpu error shows the first report." if notebook.namespace else ""
    return dataclasses.replace(
        first,
        messages=[first.messages[0], f"an echo of {place}, and no new error"],
        notes=[_unusable() + hint],
    )
