"""Renders a report as plain text: the message stack of exceptions, records and the panel."""

from ..core.errors import render
from ..core.report import Blame, Certainty, Kind, Line, Report
from ..core.sizes import size_text
from ..marks import sources
from . import folding

MOST_FRAMES = 13
_SUFFIXES = {1: "st", 2: "nd", 3: "rd"}
_DOING = {Certainty.RAISED: "while launching", Certainty.NOTICED: "in"}


def text(report: Report) -> str:
    """Returns the whole report, with a deep stack folded."""
    return render(messages(report, MOST_FRAMES), notes(report))


def messages(report: Report, most_frames: int | None = None) -> list[str]:
    """Returns the message stack, innermost first. With no `most_frames`, no frame is left out."""
    lines = [report.headline, *report.details]
    if report.kind is Kind.REPEAT:
        return lines
    for event in report.events:
        source = f": {sources.shown(event.line.text)}" if event.line and event.line.text else ""
        lines += filter(None, [event.text + source, event.details])
    lines += of_blame(report.blame, most_frames)
    if report.kind not in (Kind.CAUGHT, Kind.NAN):
        if report.stream is not None:
            lines.append(f'on stream "{report.stream}"')
        if report.device is not None:
            lines.append(f"on {device_of(report)}")
    return [*lines, report.process] if report.process else lines


def notes(report: Report) -> list[str]:
    """Returns the `note:` and `help:` lines beneath the message stack."""
    texts = [each.text for each in report.evidence]
    if report.memory:
        holders = "; ".join(f"{holder} ({size_text(size)})" for size, holder in report.memory)
        texts.append(f"the largest holders: {holders}")
    texts += filter(None, [report.outcome, *report.notes])
    return [*map(note, texts), *map(remedy, report.remedies)]


def note(text: str) -> str:
    return f"note: {text}"


def remedy(text: str) -> str:
    # One that ends in a block of commands gets no full stop.
    return f"help: {text}" if "\n" in text or text.endswith((".", "?")) else f"help: {text}."


def of_blame(blame: Blame, most_frames: int | None = MOST_FRAMES) -> list[str]:
    """Returns the lines that say where a failure came from."""
    lines = [*filter(None, [activity(blame)]), *blame.clues]
    lines += _frames(blame.kernel_frames, most_frames)
    lines += filter(None, [blame.gpu_thread])
    lines += _frames(blame.frames, most_frames)
    lines += blame.blocks
    if blame.statement is not None:
        place, source = blame.statement
        lines.append(f"{blame.certainty.value} {place}" + (f": {source}" if source else ""))
    return lines + blame.noticed


def _frames(frames: list[Line], most: int | None) -> list[str]:
    return [
        f"... {row} more frames, in gpumagic.last_error().stack"
        if isinstance(row, int)
        else sources.describe(row)
        for row in (frames if most is None else folding.folded(frames, most))
    ]


def activity(blame: Blame) -> str:
    """Returns a text such as `while running kernel scale (the 8th time this line ran)`."""
    if not blame.call:
        return _count(blame.count)
    return f"{_DOING.get(blame.certainty, 'while running')} {call_of(blame)}"


def call_of(blame: Blame) -> str:
    """Returns the blamed call's name, with its operands and its count."""
    words = ", ".join(filter(None, [blame.call, blame.operands]))
    return f"{words} ({_count(blame.count)})" if blame.count > 1 else words


def _count(count: int) -> str:
    if count < 2:
        return ""
    suffix = "th" if count % 100 in (11, 12, 13) else _SUFFIXES.get(count % 10, "th")
    return f"the {count:,}{suffix} time this line ran"


def device_of(report: Report) -> str:
    return f"{report.device} ({report.device_name})" if report.device_name else str(report.device)
