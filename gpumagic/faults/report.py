"""Reports: from an exception to its record, whose lines the exception then carries."""

import dataclasses
import functools
import re
import sys
import threading
import traceback

from ..backends.cuda import driver, inventory
from ..core import codes, errors, ranks
from ..core.backend import backend_for
from ..core.collector import collector_paused
from ..core.device import Device, DeviceType
from ..core.errors import BoundsError, LaunchError
from ..libraries import recognise
from ..libraries.error_text import NO_CODE
from ..libraries.registry import LIBRARIES
from ..marks import sites, sources, stacks, stream_marks, tracker
from ..marks.sites import Site
from ..memory import holders, listing, whole_gpu
from ..session import session
from . import (
    advice,
    bad_values,
    blame,
    evidence,
    hints,
    history,
    narration,
    repeats,
    suspects,
    unwatched,
)
from .advice import ISOLATED, optional
from .aftermath import Gpus, born_dead, for_cell, losses, probe, unusable
from .blame import Finding
from .history import ErrorRecord

_EXPLAINED = "_gpumagic_explained"
_REPEAT = "this is no new error: it repeats"
_MAY_BE_OLDER = (
    "note: it may be older than this line: CUDA keeps a refused launch's error for whoever asks "
    "next. gpumagic lint finds an extension's launches that are not checked"
)
_ELSEWHERE = "note: CUDA has not died in this process, so the fault may be a worker process's."
_ORIGIN = "_gpumagic_origin"
_UNHARMED = (
    "note: the cell was isolated: the notebook's CUDA is unharmed, and no variable has changed."
)
_lock = threading.RLock()
_unmet: ErrorRecord | None = None  # a fatal fault that was found by asking, and has not been shown


def is_explained(error: BaseException) -> bool:
    return _EXPLAINED in vars(error)


def mark_explained(error: BaseException) -> None:
    vars(error).setdefault(_EXPLAINED, None)


def record_of(error: BaseException) -> ErrorRecord | None:
    record = vars(error).get(_EXPLAINED)
    return record if isinstance(record, ErrorRecord) else None


def set_origin(error: BaseException, finding: Finding) -> None:
    """Gives an error its place, where the raiser knows that for certain."""
    vars(error)[_ORIGIN] = finding


def _explain(error: BaseException) -> None:
    """Records a failure and completes its report, once. Other exceptions are left alone."""
    if not recognise.may_be_failure(error):
        return
    with _lock, collector_paused():
        if is_explained(error):
            return
        try:
            if mistake := recognise.mistake(error):
                mark_explained(error)
                error.add_note("\n".join(hints.of_mistake(error, mistake)))
                return
            record = _record(error)
        except Exception as failure:  # nothing that a report gathers may replace the error
            mark_explained(error)
            error.add_note(advice.lacking("report", failure))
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
        verdict = "\n".join([shared, *optional("list of lost variables", lambda: losses(gpus))])
    notes = [verdict if note == ISOLATED else note for note in record.notes]
    record = dataclasses.replace(record, notes=notes, sticky=bool(killed))
    _keep(record, killed)
    vars(error).pop("__notes__", None)
    _attach(error, record)
    return verdict


def is_repeat(error: LaunchError) -> bool:
    """Whether it only repeats a fatal error that has been reported."""
    return (
        _unmet is None and repeats.is_repeat(error) and stream_marks.dead.issuperset(probe().dead)
    )


def _record(error: BaseException) -> ErrorRecord | None:
    own = error if isinstance(error, LaunchError) else None
    code = recognise.cuda_code(error)
    origin: Finding | None = vars(error).pop(_ORIGIN, None)
    # The call that meets such a fault gets the whole report, with the place where it was noticed.
    unmet = take_unmet() if code in (*codes.FATAL, NO_CODE) else None
    if unmet is not None:
        stream_marks.dead.difference_update(history.retract(unmet))
    log = optional("driver log", functools.partial(evidence.driver_log, code)) if code else []
    gpus = probe() if code is not None else Gpus({}, [])
    if code == NO_CODE and not (code := next(iter(gpus.dead.values()), None) or _if_full(error)):
        return None
    is_remote = type(error.__cause__).__name__.endswith("RemoteTraceback")
    if code in codes.FATAL and not (own or gpus.dead) and (is_remote or gpus.alive):
        mark_explained(error)
        error.add_note(_ELSEWHERE)
        return None
    dead = [device for device in gpus.dead if device not in stream_marks.dead]
    sticky = bool(dead or (gpus.dead and not gpus.alive))
    sticky |= code in codes.FATAL or bool(own and own.sticky)
    if sticky and not dead:
        met_on = (own and own.device) or _current_gpu()
        if first := history.fatal(met_on):
            history.count_repeat(again_in_sight=True)
            return _repeat(first, gpus, met_on)
    asserts = optional("assert text", lambda: evidence.asserts(code, dead))
    asserts = asserts or [each for each in (unmet.notes if unmet else ()) if "Assertion" in each]
    finding = origin or (blame.after_fault(dead, code) if dead else None)
    finding = finding or (_noticed_in_cell(gpus) if sticky else _where_raised(error, gpus))
    indices, fix = None, None
    if code == codes.ASSERT and dead:
        finding, fix, indices = bad_values.explain(finding, dead)
    if not sticky and not origin and hints.may_be_older(error, code):
        finding.messages = [
            re.sub("^raised (by|in) ", "noticed in ", line).replace("while launching", "in")
            for line in finding.messages
        ]
        finding.notes.append(_MAY_BE_OLDER)
    if own is not None:
        head, details = own.messages, own.notes
    elif code is not None:
        head, details = [codes.headline(code)], []
    else:
        head, details = ["a kernel did not compile"], recognise.compile_errors(error) or []
    device = (own and own.device) or finding.device or (dead[0] if len(dead) == 1 else None)
    stream = (own and own.stream) or finding.stream
    site = finding.site
    met = _met_in(error, site) if sticky else []
    cause = advice.assert_cause(site, asserts) if code == codes.ASSERT else advice.limit(site)
    cause = fix or cause
    remedy = advice.use_check(site, code, bool(cause), indices is not None)
    if remedy and site and site.call:  # one next step is enough, and that is the cheaper
        finding.notes = [note for note in finding.notes if note != blame.use_step()]
    if not remedy and sticky and not any(map(_is_help, finding.notes)):
        remedy = advice.use_isolate(site)
    notes = [
        *details,
        *met,
        *asserts,
        *log,
        *advice.closing(code, sticky, gpus, cause, remedy),
        *(for_cell(note, _cell_to_run_again(site)) for note in finding.notes),
    ]
    tailored = optional("hint", lambda: hints.of_code(code, device))
    if code == codes.OUT_OF_MEMORY and not sticky and not session.isolated:
        variables = session.namespace or vars(sys.modules["__main__"])
        on_gpu = device.index if device and device.type is DeviceType.CUDA else None
        tailored += optional(
            "list of memory",
            lambda: listing.notes(holders.census(variables, error), on_gpu, error),
        )
    if any(map(_is_help, tailored)):  # it replaces the code's own
        notes = [line for line in notes if not _is_help(line)]
    notes += tailored
    place = [*finding.messages, *_noticed(site), *location(device, stream)]
    if errors.is_brief(error):  # its text has that
        place = location(None, None)
    elif isinstance(error, BoundsError) and site and site.call:
        place = [*place[1 : len(finding.messages)], *location(None, None)]
        errors.make_brief(error)
    record = ErrorRecord(
        messages=[*head, *place],
        notes=sorted(notes, key=_is_help),
        code=code,
        sticky=sticky,
        device=device,
        stream=stream,
        kernel=site.kernel if site else None,
        cell=site.cell if site else None,
        lines=site.lines if site else None,
        stack=tuple(narration.frames(site)) if site and site.call else (),
        indices=indices,
    )
    _keep(record, dead)
    return record


def _cell_to_run_again(site: Site | None) -> int | None:
    """Returns the cell that queued the fault, or else the running one if it is guarded on a GPU."""
    if site is not None and not site.is_older:
        return site.cell
    return session.running.cell if session.guards else None


def _is_help(line: str) -> bool:
    return line.startswith("help:")


def _if_full(error: BaseException) -> int | None:
    """Returns the code for out of memory if that is why cuBLAS or cuDNN could not start."""
    unstarted = re.search("_STATUS_(NOT_INITIALIZED|ALLOC_FAILED|INTERNAL_ERROR)", str(error))
    gpu = _current_gpu() if unstarted else None
    return codes.OUT_OF_MEMORY if gpu and whole_gpu.is_nearly_full(gpu.ordinal) else None


def record_unmet_death() -> None:
    """Records a fatal fault that no call has reported, and keeps its report for `take_unmet`."""
    global _unmet
    with _lock:
        known, waiting = history.fatal(), take_unmet()
        _ask_each_gpu()
        found = history.fatal()
        _unmet = found if found and not (known and known.time == found.time) else waiting


def take_unmet() -> ErrorRecord | None:
    """Returns, once, the report that `record_unmet_death` has kept."""
    global _unmet
    with _lock:
        record, _unmet = _unmet, None
    return record


def _ask_each_gpu() -> None:
    if history.fatal() is not None:
        probe()  # so that a context which that fault has reached since is not taken for a new one
    for device in (cuda := backend_for(DeviceType.CUDA)).in_use():
        if device not in stream_marks.dead:
            _explain(cuda.dead(device) or Exception())


def _keep(record: ErrorRecord, killed: list[Device]) -> None:
    history.add(record, killed)
    stream_marks.dead.update(killed)
    if record.sticky:
        session.once(repeats.silence_destructors)


def _current_gpu() -> Device | None:
    return backend_for(DeviceType.CUDA).get_device() if driver.ready() else None


def _noticed_in_cell(gpus: Gpus) -> Finding:
    """Returns the finding for a fatal fault that the marks say nothing about."""
    finding = blame.without_a_guard(gpus.dead) if gpus.dead else Finding()
    if not (session.watch or tracker.current()):
        finding = Finding(
            [], ["note: calls are not being watched here, so nothing tells which one it was"]
        )
    if (cell := session.running.cell) is not None:
        is_open = unwatched.may_be_older(gpus.dead) or any(
            suspects.beside(
                [(each.device, each.handle) for each in stream_marks.all_marks()], gpus.dead
            )
        )
        doubt = ", though an earlier cell may have queued it" * is_open
        finding.messages.append(f"noticed in In[{cell}]{doubt}")
        finding.site = Site(cell, "")
    return finding


def _where_raised(error: BaseException, gpus: Gpus) -> Finding:
    """Returns the finding for an error that a call raised at once."""
    if (raised := stream_marks.last_raised) and raised[0]() is error:
        return blame.at_site(raised[1], "raised", raised[2])
    active, cell = tracker.current(), session.running.cell
    if active is None:
        return Finding() if cell is None else Finding([f"raised in In[{cell}]"], [], Site(cell, ""))
    stream = active.streams[0]
    if active.site is None:
        return Finding(device=stream.device, stream=stream.name)
    if stream.device.type is DeviceType.CPU:
        return blame.at_site(active.site, "raised", stream)
    # The statement may have left the guard's device or stream for the call that failed.
    others = suspects.beside([(stream.device, stream.handle)], gpus.alive)
    finding = blame.at_site(active.site, "raised", None if others.gpus else stream)
    finding.stream = None if others.streams else finding.stream
    return finding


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


def _met_in(error: BaseException, site: Site | None) -> list[str]:
    """The note on the innocent call that noticed a fatal fault."""
    hidden = stacks.PLUMBING.union(*(library.packages for library in LIBRARIES))
    met = [
        (frame.f_code, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if stacks.packages[frame.f_globals.get("__name__")] not in hidden
    ]
    more = ". %tb shows that traceback" if session.shell and not session.isolated else ""
    if not met:
        shown = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
        displayed = shown == "IPython.core.formatters"
        return [f"note: noticed while a value was displayed{more}"] if displayed else []
    if site and site.stack[:1] == (met[-1],) and site.cell in (None, session.running.cell):
        return [f"note: noticed there too{more}"]
    outermost = met[0][0]
    file = outermost.co_filename  # under %run it is a script's
    is_top_level = outermost.co_name.startswith("<") and (file[0] == "<" or sources.is_cell(file))
    in_cell = session.running.cell if is_top_level and not stacks.runs_a_file() else None
    where = sources.describe(sources.locate(*met[-1], in_cell, file))
    return [f"note: noticed later, {where}{more}"]


def repeats_earlier(record: ErrorRecord) -> bool:
    return any(message.startswith(_REPEAT) for message in record.messages[1:2])


def _repeat(first: ErrorRecord, gpus: Gpus, met_on: Device | None) -> ErrorRecord:
    place = "an earlier fault"
    if first.cell is not None:
        place = f"the fault {'of' if first.lines else 'noticed in'} "
        place += Site(first.cell, "", first.lines).place()
    hint = " %gpu error shows the first report." if session.namespace else ""
    notes = [unusable(gpus) + hint]
    if met_on in born_dead:
        notes.append(
            f"note: {met_on} was never seen to work after that fault, so its error is taken for "
            "the same one"
        )
    return dataclasses.replace(
        first,
        messages=[first.messages[0], f"{_REPEAT} {place}"],
        notes=notes,
    )
