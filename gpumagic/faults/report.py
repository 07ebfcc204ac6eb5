"""Turns an exception into a record, and gives the exception the record's lines."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..backends import driver, inventory
from ..core import codes, errors
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..libraries import recognise
from ..memory import holders, listing, walk
from . import blame, echoes, evidence, hints, history, notebook, sites, trail
from .blame import Finding
from .hints import Hint
from .history import ErrorRecord
from .sites import Site

_EXPLAINED = "_gpumagic_explained"
_ORIGIN = "_gpumagic_origin"
ISOLATED = "note: the cell was isolated, so no variable has changed."
_UNHARMED = (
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
        try:
            record = _record(error, waited)
        except Exception as failure:  # nothing that a report gathers may replace the error
            error.add_note(_lacking("report", failure))
            return None
    _attach(error, record)
    return record


def _attach(error: BaseException, record: ErrorRecord) -> None:
    if isinstance(error, LaunchError):
        error.messages, error.notes = list(record.messages), list(record.notes)
        error.sticky, error.device, error.stream = record.sticky, record.device, record.stream
    else:
        error.add_note(str(record))


def adopt(error: BaseException, record: ErrorRecord) -> str:
    """Records the isolated worker's failure here. Returns the note on what it did to this process.

    Under MPS, processes share their faults.
    """
    gpus = probe()
    killed = [device for device in gpus.dead if device not in history.dead()]
    verdict = ISOLATED if gpus.dead else _UNHARMED
    if killed:
        shared = "note: the cell was isolated, but CUDA died here too, as it can under MPS."
        verdict = "\n".join([shared, *_optional("list of lost variables", lambda: losses(gpus))])
        echoes.silence_destructors()
    notes = [verdict if note == ISOLATED else note for note in record.notes]
    record = dataclasses.replace(record, notes=notes, sticky=bool(killed))
    history.add(record, killed)
    vars(error).pop("__notes__", None)
    mark_explained(error)
    _attach(error, record)
    return verdict


errors.explainers.append(lambda error: explain(error, waited=True))


def _lacking(part: str, failure: Exception) -> str:
    reason = str(failure).partition("\n")[0]
    return f"note: gpumagic has no {part} for this error ({type(failure).__name__}: {reason})"


def _optional(part: str, gather: Callable[[], list[str]]) -> list[str]:
    """Notes that the report can do without."""
    try:
        return gather()
    except Exception as failure:
        return [_lacking(part, failure)]


def is_repeat(error: LaunchError) -> bool:
    """Whether it only repeats a fatal error that has been reported."""
    return echoes.is_echo(error) and history.dead().issuperset(probe().dead)


def _record(error: BaseException, waited: bool) -> ErrorRecord:
    own = error if isinstance(error, LaunchError) else None
    code = recognise.cuda_code(error)
    origin: Finding | None = vars(error).pop(_ORIGIN, None)
    log = _optional("driver log", lambda: evidence.driver_log(code)) if code is not None else []
    gpus = probe() if code is not None else Gpus([], [])
    dead = [device for device in gpus.dead if device not in history.dead()]
    sticky = bool(dead or (gpus.dead and not gpus.alive))
    sticky |= code in codes.FATAL or bool(own and own.sticky)
    if sticky and not dead and (first := history.fatal((own and own.device) or _current_gpu())):
        history.count_echo(again_in_sight=True)
        return _echo(first, gpus)
    asserts = _optional("assert text", lambda: evidence.asserts(code, dead))
    finding = origin or (blame.after_fault(dead, code) if dead else None) or _where_raised(sticky)
    if own is not None:
        head, details = own.messages, own.notes
    elif code is not None:
        head, details = [codes.headline(code)], []
    else:
        head, details = ["a kernel did not compile"], evidence.compile_errors(error)
    device = (own and own.device) or finding.device or (dead[0] if len(dead) == 1 else None)
    stream = (own and own.stream) or finding.stream
    site = finding.site
    notes = [*details, *asserts, *log, *_advice(code, sticky, gpus), *finding.notes]
    if code == codes.OUT_OF_MEMORY and not sticky and notebook.namespace and not notebook.isolated:
        on_gpu = device.index if device and device.type is DeviceType.CUDA else None
        notes += _optional(
            "list of memory",
            lambda: listing.notes(holders.census(notebook.namespace, error), on_gpu),
        )
    record = ErrorRecord(
        messages=[*head, *finding.messages, *_noticed(site, waited), *location(device, stream)],
        notes=sorted(notes, key=lambda line: line.startswith("help:")),
        code=code,
        sticky=sticky,
        device=device,
        stream=stream,
        kernel=site.kernel if site else None,
        cell=site.cell if site else None,
        lines=site.lines if site else None,
    )
    history.add(record, dead)
    if sticky:
        echoes.silence_destructors()
    return record


class Gpus(NamedTuple):
    """Those that have a context."""

    dead: list[Device]
    alive: list[Device]


def probe() -> Gpus:
    found = Gpus([], [])
    if driver.ready():
        from ..backends.cuda import backend

        for device in filter(backend.in_use, inventory.devices()):
            (found.dead if backend.dead(device) else found.alive).append(device)
    return found


def _current_gpu() -> Device | None:
    return backend_for(DeviceType.CUDA).get_device() if driver.ready() else None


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


def location(device: Device | None, stream: str | None) -> list[str]:
    lines = [f'on stream "{stream}"'] if stream is not None else []
    if device is not None:
        on_gpu = device.type is DeviceType.CUDA and device.index is not None
        name = inventory.name_of(device.ordinal) if on_gpu else None
        lines.append(f"on {device} ({name})" if name else f"on {device}")
    return [*lines, host] if (host := notebook.host_and_rank()) else lines


def _listed(devices: list[Device]) -> str:
    return ", ".join(map(str, devices))


def _unusable(gpus: Gpus) -> str:
    until = "the Jupyter kernel restarts" if notebook.namespace else "it restarts"
    if not gpus.alive:
        return f"note: CUDA is unusable in this process until {until}."
    return (
        f"note: CUDA is unusable on {_listed(gpus.dead)} until {until}, "
        f"but still answers on {_listed(gpus.alive)}."
    )


def losses(gpus: Gpus) -> list[str]:
    """The note on what a fatal fault has cost."""
    alive = {device.ordinal for device in gpus.alive}
    lost = walk.names_holding_gpu_data(notebook.namespace, but_on=alive)
    more = len(lost) - _MOST_LOST_NAMES
    names = ", ".join(lost[:_MOST_LOST_NAMES]) + (f" and {more} more" if more > 0 else "")
    return [f"{_unusable(gpus)} Lost with it: {names}" if lost else _unusable(gpus)]


def _advice(code: int | None, sticky: bool, gpus: Gpus) -> list[str]:
    if code is None:
        return []
    cause = f"help: {codes.explain(code).cause}"
    if notebook.isolated:
        return [ISOLATED, cause]
    if sticky:
        cause += "; --isolate survives a retry" if notebook.namespace else ""
        return [*_optional("list of lost variables", lambda: losses(gpus)), cause]
    if not driver.ready():
        return [cause]
    if gpus.dead:
        return [f"note: CUDA is still usable on {_listed(gpus.alive)}.", cause]
    return ["note: CUDA is still usable; no restart is needed.", cause]


def _echo(first: ErrorRecord, gpus: Gpus) -> ErrorRecord:
    place = "an earlier fault"
    if first.cell is not None:
        place = f"the fault {'of' if first.lines else 'noticed in'} "
        place += Site(first.cell, "", first.lines).place()
    hint = " %gpu error shows the first report." if notebook.namespace else ""
    return dataclasses.replace(
        first,
        messages=[first.messages[0], f"an echo of {place}, and no new error"],
        notes=[_unusable(gpus) + hint],
    )
