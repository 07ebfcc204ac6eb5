"""Reports: from an exception to its record, whose lines the exception then carries."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..backends.cuda import driver, inventory
from ..core import codes, errors, ranks
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..libraries import recognise
from ..libraries.error_text import NO_CODE
from ..marks import sites, stream_marks, tracker
from ..marks.sites import Site
from ..memory import holders, listing, walk
from ..session import session
from . import blame, evidence, history, repeats, suspects
from .blame import Finding
from .history import ErrorRecord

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
    vars(error).setdefault(_EXPLAINED, None)


def record_of(error: BaseException) -> ErrorRecord | None:
    record = vars(error).get(_EXPLAINED)
    return record if isinstance(record, ErrorRecord) else None


def set_origin(error: BaseException, finding: Finding) -> None:
    """For a raiser that knows the error's place for certain."""
    vars(error)[_ORIGIN] = finding


def _explain(error: BaseException) -> None:
    """Records a failure and completes its report, once. Other exceptions are left alone."""
    if not recognise.may_be_failure(error):
        return
    with _lock:
        if is_explained(error):
            return
        try:
            record = _record(error)
        except Exception as failure:  # nothing that a report gathers may replace the error
            mark_explained(error)
            error.add_note(_lacking("report", failure))
            return
        if record is not None:
            _attach(error, record)


errors.reporting.explain = _explain


def _attach(error: BaseException, record: ErrorRecord) -> None:
    vars(error)[_EXPLAINED] = record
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
    killed = [device for device in gpus.dead if device not in stream_marks.dead]
    verdict = ISOLATED if gpus.dead else _UNHARMED
    if killed:
        shared = "note: the cell was isolated, but CUDA died here too, as it can under MPS."
        verdict = "\n".join([shared, *_optional("list of lost variables", lambda: losses(gpus))])
    notes = [verdict if note == ISOLATED else note for note in record.notes]
    record = dataclasses.replace(record, notes=notes, sticky=bool(killed))
    _keep(record, killed)
    vars(error).pop("__notes__", None)
    _attach(error, record)
    return verdict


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
    return repeats.is_repeat(error) and stream_marks.dead.issuperset(probe().dead)


def _record(error: BaseException) -> ErrorRecord | None:
    own = error if isinstance(error, LaunchError) else None
    code = recognise.cuda_code(error)
    origin: Finding | None = vars(error).pop(_ORIGIN, None)
    log = _optional("driver log", functools.partial(evidence.driver_log, code)) if code else []
    gpus = probe() if code is not None else Gpus({}, [])
    if code == NO_CODE and not (code := next(iter(gpus.dead.values()), None)):
        return None
    dead = [device for device in gpus.dead if device not in stream_marks.dead]
    sticky = bool(dead or (gpus.dead and not gpus.alive))
    sticky |= code in codes.FATAL or bool(own and own.sticky)
    if sticky and not dead and (first := history.fatal((own and own.device) or _current_gpu())):
        history.count_repeat(again_in_sight=True)
        return _repeat(first, gpus)
    asserts = _optional("assert text", lambda: evidence.asserts(code, dead))
    finding = (
        origin or (blame.after_fault(dead, code) if dead else None) or _where_raised(sticky, gpus)
    )
    if own is not None:
        head, details = own.messages, own.notes
    elif code is not None:
        head, details = [codes.headline(code)], []
    else:
        head, details = ["a kernel did not compile"], recognise.compile_errors(error) or []
    device = (own and own.device) or finding.device or (dead[0] if len(dead) == 1 else None)
    stream = (own and own.stream) or finding.stream
    site = finding.site
    notes = [*details, *asserts, *log, *_advice(code, sticky, gpus), *finding.notes]
    if code == codes.OUT_OF_MEMORY and not sticky and session.namespace and not session.isolated:
        on_gpu = device.index if device and device.type is DeviceType.CUDA else None
        notes += _optional(
            "list of memory",
            lambda: listing.notes(holders.census(session.namespace, error), on_gpu),
        )
    record = ErrorRecord(
        messages=[*head, *finding.messages, *_noticed(site), *location(device, stream)],
        notes=sorted(notes, key=lambda line: line.startswith("help:")),
        code=code,
        sticky=sticky,
        device=device,
        stream=stream,
        kernel=site.kernel if site else None,
        cell=site.cell if site else None,
        lines=site.lines if site else None,
    )
    _keep(record, dead)
    return record


def _keep(record: ErrorRecord, killed: list[Device]) -> None:
    history.add(record, killed)
    stream_marks.dead.update(killed)
    if record.sticky:
        session.once(repeats.silence_destructors)


class Gpus(NamedTuple):
    """The GPUs that have a context."""

    dead: dict[Device, int | None]  # with their error's code
    alive: list[Device]


def probe() -> Gpus:
    cuda = backend_for(DeviceType.CUDA)
    errors = {device: cuda.dead(device) for device in cuda.in_use()}
    dead = {device: error.code for device, error in errors.items() if error}
    return Gpus(dead, [device for device in errors if device not in dead])


def _current_gpu() -> Device | None:
    return backend_for(DeviceType.CUDA).get_device() if driver.ready() else None


def _where_raised(sticky: bool, gpus: Gpus) -> Finding:
    active, cell = tracker.current(), session.running.cell
    if sticky or active is None:
        if cell is None:
            return Finding()
        doubt = ["note: an earlier cell may have queued it. Under %%device, the line is named"]
        return Finding([f"noticed in In[{cell}]"], doubt if sticky else [], Site(cell, ""))
    stream = active.streams[0]
    if active.site is None:
        return Finding(device=stream.device, stream=stream.name)
    if stream.device.type is DeviceType.CPU:
        return blame.at_site(active.site, "raised", stream.device, stream.name)
    # The statement may have left the guard's device or stream for the call that failed.
    others = suspects.beside([(stream.device, stream.handle)], gpus.alive)
    device = None if others.gpus else stream.device
    name = None if others.gpus or others.streams else stream.name
    return blame.at_site(active.site, "raised", device, name)


def _noticed(site: Site | None) -> list[str]:
    """The annotations around a wait, if they are not known to have been open at the launch."""
    if site and site.lines and (active := tracker.current()) and active.site:
        return []
    known = site.annotations if site else ()
    return [f"noticed during: {text}" for text in sites.annotated.get() if text not in known]


def location(device: Device | None, stream: str | None) -> list[str]:
    lines = [f'on stream "{stream}"'] if stream is not None else []
    if device is not None:
        on_gpu = device.type is DeviceType.CUDA and device.index is not None
        name = inventory.name_of(device.ordinal) if on_gpu else None
        lines.append(f"on {device} ({name})" if name else f"on {device}")
    return [*lines, host] if (host := ranks.host_and_rank()) else lines


def _listed(devices: Iterable[Device]) -> str:
    return ", ".join(map(str, devices))


def _unusable(gpus: Gpus) -> str:
    until = "the Jupyter kernel restarts" if session.namespace else "it restarts"
    if not gpus.alive:
        return f"note: CUDA is unusable in this process until {until}."
    return (
        f"note: CUDA is unusable on {_listed(gpus.dead)} until {until}, "
        f"but still answers on {_listed(gpus.alive)}."
    )


def losses(gpus: Gpus) -> list[str]:
    """The note on what a fatal fault has cost."""
    alive = {device.ordinal for device in gpus.alive}
    lost = walk.names_holding_gpu_data(session.namespace, but_on=alive)
    more = len(lost) - _MOST_LOST_NAMES
    names = ", ".join(lost[:_MOST_LOST_NAMES]) + (f" and {more} more" if more > 0 else "")
    return [f"{_unusable(gpus)} Lost with it: {names}" if lost else _unusable(gpus)]


def _advice(code: int | None, sticky: bool, gpus: Gpus) -> list[str]:
    if code is None:
        return []
    cause = f"help: {codes.explain(code).cause}"
    if session.isolated:
        return [ISOLATED, cause]
    if sticky:
        cause += "; --isolate survives a retry" if session.namespace else ""
        return [*_optional("list of lost variables", lambda: losses(gpus)), cause]
    if not driver.ready():
        return [cause]
    if gpus.dead:
        return [f"note: CUDA is still usable on {_listed(gpus.alive)}.", cause]
    return ["note: CUDA is still usable; no restart is needed.", cause]


def _repeat(first: ErrorRecord, gpus: Gpus) -> ErrorRecord:
    place = "an earlier fault"
    if first.cell is not None:
        place = f"the fault {'of' if first.lines else 'noticed in'} "
        place += Site(first.cell, "", first.lines).place()
    hint = " %gpu error shows the first report." if session.namespace else ""
    return dataclasses.replace(
        first,
        messages=[first.messages[0], f"this is no new error: it repeats {place}"],
        notes=[_unusable(gpus) + hint],
    )
