"""The report of a race, of barriers that do not match, or of unwritten shared memory."""

from ..core.report import Event, Kind, Line, Report
from ..marks import sources
from ..ptx import shadow
from ..ptx.shadow import Divergence, Race
from .findings import Participant, RaceFinding

_STORE, _LOAD = shadow.Kind.STORE, shadow.Kind.LOAD
_DONE = {_LOAD: "read", _STORE: "written"}


def report_of(finding: RaceFinding) -> Report:
    if isinstance(finding.record, Race):
        report = _race(finding, finding.record)
    elif isinstance(finding.record, Divergence):
        report = _divergence(finding)
    else:
        report = _unwritten(finding)
    report.headline = f"in kernel {finding.kernel}, {report.headline}"
    report.outcome = "CUDA is still usable, but the kernel's results cannot be trusted."
    return report


def _event(text: str, who: Participant, finding: RaceFinding) -> Event:
    if not who.lines:
        return Event(f"{text}, at a line that is not known")
    line, *callers = who.lines
    through = "".join(f"called {sources.describe(each)}" for each in callers[-1:])
    return Event(f"{text}, {sources.place_of(line)}", line, through, finding.is_cuda)


def _threads(first: Participant, second: Participant) -> tuple[str, str]:
    block = "the same block" if first.block == second.block else f"block {second.block}"
    return f"thread {first.thread} of block {first.block}", f"thread {second.thread} of {block}"


def _element(finding: RaceFinding) -> str:
    if (target := finding.target) is None:
        return "the same memory"
    if _is_a_scalar(finding) and " " not in target.name:
        return target.name
    index = target.offset // target.step
    position = target.position(index) if len(target.shape) > 1 else (index,)
    return target.element(*position)


def _is_a_scalar(finding: RaceFinding) -> bool:
    target = finding.target
    return target is not None and target.size == 1 and not target.address and not target.shape


def _name(finding: RaceFinding) -> str:
    return finding.target.name if finding.target and " " not in finding.target.name else "x"


def _race(finding: RaceFinding, race: Race) -> Report:
    first, second = sorted((finding.first, finding.second), key=lambda p: p.site.kind is _LOAD)
    how = "with no barrier between them"
    if first.block != second.block:
        how = "from different blocks, which nothing orders"
    report = Report(Kind.CAUGHT, f"two threads access {_element(finding)} {how}")
    for who, thread in zip((first, second), _threads(first, second), strict=True):
        done = _DONE.get(who.site.kind, "updated atomically")
        report.events.append(_event(f"{done} by {thread}", who, finding))
    report.remedies = [_fix(finding, first, second, is_shared=race.element.variable is not None)]
    report.notes = [
        f"if this race is intended, {finding.spelling.intended.format(_name(finding))}."
    ]
    return report


def _fix(finding: RaceFinding, first: Participant, second: Participant, is_shared: bool) -> str:
    """Returns the likely fix. `first` writes."""
    spelling, name = finding.spelling, _name(finding)
    atomic = spelling.atomic_add.format(name)
    if _is_a_scalar(finding):
        atomic = atomic.replace("[i]", "")
    is_one_line = first.lines == second.lines
    is_one_update = first.site.is_update and second.site.is_update and is_one_line
    if axis := _ignored_block_axis(first, second):
        number = spelling.block_number.format(axis=axis, number="xyz".index(axis))
        return (
            f"the index does not depend on {number}, so each block takes the same elements. Add "
            f"it, or if the blocks are meant to add up, use {atomic}"
        )
    if is_one_update:
        return (
            f"each thread reads {name} and writes it back, so updates get lost. Use an atomic: "
            f"for a sum, {atomic}"
        )
    if first.site.kind is _STORE and second.site.kind is _STORE and is_one_line:
        return (
            "they store different values. Give each thread its own element, or let only one store"
        )
    is_in_place = not is_shared and (first.site.kind, second.site.kind) == (_STORE, _LOAD)
    if is_in_place and (is_one_line or first.block != second.block):
        return (
            f"{name} is read while other threads overwrite it. Write the results to a second array"
        )
    if first.block != second.block:
        return "no barrier orders blocks. Move one of the two accesses into a kernel of its own"
    return _where_to_wait(finding, first, second)


def _ignored_block_axis(first: Participant, second: Participant) -> str:
    """Returns an axis on which the blocks differ, if the index uses the thread but not that."""
    indices = first.site.indices | second.site.indices
    axes = [axis for axis, a, b in zip("xyz", first.block, second.block, strict=True) if a != b]
    if "data" in indices or not any(each.startswith("tid") for each in first.site.indices):
        return ""
    return axes[0] if axes and not any(f"ctaid.{axis}" in indices for axis in axes) else ""


def _where_to_wait(finding: RaceFinding, first: Participant, second: Participant) -> str:
    barrier, everyone = finding.spelling.barrier, "where every thread of the block reaches it"
    if not (first.lines and second.lines) or first.lines[-1].file != second.lines[-1].file:
        return f"put {barrier} between the two accesses, {everyone}"
    # The outermost lines that differ are in one function.
    pairs = zip(reversed(first.lines), reversed(second.lines), strict=False)
    one, other = next((pair for pair in pairs if pair[0] != pair[1]), (first.lines[0],) * 2)
    upper, lower = sorted((one, other), key=lambda each: each.line)
    if upper == lower:
        return (
            f"if line {upper.line} is in a loop, end each turn with {barrier}. If it reads what "
            f"another thread writes in the same turn, read into a variable, call {barrier}, "
            "and then write"
        )
    if between := next((e for e in finding.barriers if _lies_between(e, upper, lower)), None):
        return (
            f"the barrier at line {between.line} is not enough. If it is in a branch, move it to "
            f"{everyone}. If a loop returns to line {upper.line}, put another after line "
            f"{lower.line}"
        )
    return f"put {barrier} between lines {upper.line} and {lower.line}, {everyone}"


def _lies_between(line: Line, upper: Line, lower: Line) -> bool:
    return line.file == upper.file and upper.line < line.line < lower.line


def _divergence(finding: RaceFinding) -> Report:
    first, second = sorted(
        (finding.first, finding.second), key=lambda p: p.lines[0].line if p.lines else 0
    )
    report = Report(Kind.CAUGHT, "only some threads of a block reach a barrier")
    for who, thread in zip((first, second), _threads(first, second), strict=True):
        whom = "its whole warp" if who.site.kind is shadow.Kind.WARP_SYNC else "its block"
        report.events.append(_event(f"{thread} waits for {whom}", who, finding))
    report.remedies = [
        f"every thread that has not returned must reach the same {finding.spelling.barrier}. Move "
        "it out of the branch, or out of a loop whose length differs between threads"
    ]
    if shadow.Kind.WARP_SYNC in (first.site.kind, second.site.kind):
        report.remedies = [
            "let all 32 lanes reach the warp's instruction, or give it the mask of those that do"
        ]
    return report


def _unwritten(finding: RaceFinding) -> Report:
    store = finding.second
    report = Report(Kind.CAUGHT, f"{_element(finding)} is read, but nothing has written it")
    report.events = [
        _event("it is read from shared memory", finding.first, finding),
        _event(
            f"its value reaches an output by thread {store.thread} of block {store.block}",
            store,
            finding,
        ),
    ]
    report.remedies = [
        "shared memory starts with any values. Write every element that is read, as with 0 beyond "
        f"the edge of the data or before a sum, and then call {finding.spelling.barrier}"
    ]
    return report
