"""Renders a report as the short screen that replaces a traceback, in a notebook or a terminal."""

import os
import re
import shutil
import sys
import textwrap
from typing import Any, NamedTuple

from ..core.report import Blame, Event, Excerpt, Kind, Line, Report
from ..core.sizes import size_text
from ..marks import sources
from . import folding, message_stack

_MOST_LINES = 25
_FEWEST_FRAMES = 3
_NOTEBOOK_WIDTH = 80  # fits beside JupyterLab's side bar in a window of 1,100 pixels
_NARROWEST = 40
# Only the 16 basic colours, which notebooks and terminals adapt to their own theme.
# Cyan is too faint on a light theme, and bold green on a dark one.
RED, _GREEN, _BOLD = "31", "32", "1"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Screen(NamedTuple):
    """What is shown for an uncaught error."""

    name: str  # of the exception's class
    report: Report
    afterword: list[str]  # the notes that others have added to the exception


class Style(NamedTuple):
    """What an output can show."""

    width: int | None  # None for a file or a pipe, whose reader wraps the lines
    has_colour: bool
    has_magics: bool  # such as %tb

    def paint(self, text: str, colour: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self.has_colour and text else text


def style_of(shell: Any) -> Style:
    """Returns the style of a shell's errors, or with None, that of a script's stderr."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    width = None
    if hasattr(shell, "kernel"):
        columns = os.environ.get("COLUMNS", "")
        width = int(columns) if columns.isdigit() else _NOTEBOOK_WIDTH
    elif is_terminal:
        width = shutil.get_terminal_size().columns
    if shell is None:
        has_colour = is_terminal and os.environ.get("TERM") != "dumb"
    else:
        has_colour = str(shell.colors).lower() != "nocolor"
    return Style(
        width=width and max(width, _NARROWEST),
        has_colour=has_colour and not os.environ.get("NO_COLOR"),
        has_magics=shell is not None,
    )


def render(screen: Screen, style: Style) -> str:
    """Returns the screen. It folds as many callers as it takes to stay within 25 lines."""
    report = screen.report
    head = _labelled(f"{screen.name}: {report.headline}", len(screen.name), RED, style)
    for detail in [*report.details, message_stack.activity(report.blame)]:
        head += _wrapped(detail, style, indent=2)
    memory = [
        line
        for size, holder in report.memory
        for line in _wrapped(f"{size_text(size):>10}  {holder}", style, hanging=12)
    ]
    events = [line for event in report.events for line in _event(event, style)]
    advice = _advice(screen, style)
    for most_frames in range(message_stack.MOST_FRAMES, _FEWEST_FRAMES - 1, -1):
        where = events + _blame(report.blame, most_frames, style) + _device(report, style)
        text = "\n\n".join("\n".join(part) for part in (head, where, memory, advice) if part)
        if text.count("\n") < _MOST_LINES:
            break
    return text


def _visible(text: str) -> str:
    """Escapes control characters, so that a user's text cannot move the cursor or set colours."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text).expandtabs(4)


def _wrapped(text: str, style: Style, indent: int = 0, hanging: int = 2) -> list[str]:
    """Wraps a text between words. Its later lines, such as commands, stay as they are."""
    if not text:
        return []
    first, *rest = _visible(text).split("\n")
    indent += len(first) - len(first.lstrip())
    lines = textwrap.wrap(
        first.lstrip(),
        style.width or sys.maxsize,
        initial_indent=" " * indent,
        subsequent_indent=" " * max(hanging, indent + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines + rest


def _labelled(text: str, length: int, colour: str, style: Style) -> list[str]:
    """Wraps a text, and colours its first characters."""
    first, *rest = _wrapped(text, style, hanging=6)
    return [style.paint(first[:length], colour) + first[length:], *rest]


def _advice(screen: Screen, style: Style) -> list[str]:
    report, lines = screen.report, []
    for text in report.remedies:
        lines += _labelled(message_stack.remedy(text), len("help:"), _BOLD, style)
    notes = [each.text for each in report.evidence if each.is_best] + report.notes
    outcome = [report.outcome, _more(report) if style.has_magics else ""]
    for text in filter(None, [*notes, " ".join(filter(None, outcome))]):
        lines += _labelled(message_stack.note(text), len("note:"), _BOLD, style)
    for text in screen.afterword:
        lines += _wrapped(str(text), style)
    return lines


def _more(report: Report) -> str:
    """Says where the rest of the story is."""
    if report.kind is Kind.OUT_OF_MEMORY:
        return "%tb shows the full traceback, and %gpu memory lists every holder."
    if report.kind is Kind.MISTAKE:
        return "%tb shows the full traceback."
    if report.kind is Kind.REPEAT:
        return "%gpu error shows the first report."
    return "%gpu error shows all the evidence." if report.kind is Kind.FATAL else ""


def _device(report: Report, style: Style) -> list[str]:
    """Returns the device and the stream, unless they go without saying."""
    lines = []
    if report.device is not None and report.kind not in (Kind.REPEAT, Kind.OUT_OF_MEMORY):
        device = message_stack.device_of(report)
        if report.stream not in (None, "default"):
            lines.append(f'on stream "{report.stream}" of {device}')
        elif report.device.index or report.kind in (Kind.FATAL, Kind.OTHER):
            lines.append(f"on {device}")
    lines += filter(None, [report.process])
    return [line for text in lines for line in _wrapped(text, style, indent=2)]


def _event(event: Event, style: Style) -> list[str]:
    lines = [style.paint(each, _GREEN) for each in _wrapped(event.text, style, indent=2)]
    if event.line is not None and event.line.text:
        number, text = event.line.line, sources.shown(event.line.text)
        lines += _excerpt(
            Excerpt(number, [f"    {text}"], range(number, number + 1), event.is_cuda), style
        )
    return lines + _wrapped(event.details, style, indent=2)


def _blame(blame: Blame, most_frames: int, style: Style) -> list[str]:
    """Returns the innermost line in its context, and a line for each of its callers."""
    excerpt = blame.excerpt  # until it has been shown
    lines: list[str] = []

    def add_text(texts: list[str]) -> None:
        lines.extend(line for text in texts for line in _wrapped(text, style, indent=2))

    def add_place(heading: str, lead: str, source: str, is_cuda: bool) -> None:
        nonlocal excerpt
        if excerpt is None:
            lines.append(_caller(lead, source, is_cuda, style))
        else:
            lines.extend(style.paint(each, _GREEN) for each in _wrapped(heading, style, indent=2))
            lines.extend(_excerpt(excerpt, style))
            excerpt = None

    def add_frames(frames: list[Line], most: int, in_kernel: bool) -> None:
        is_cuda = in_kernel and blame.excerpt is not None and blame.excerpt.is_cuda
        for row in folding.folded(frames, most):
            if isinstance(row, int):
                add_text([f"... {row} more frames"])
                continue
            heading = sources.place_of(row)
            if row.function != "<module>":
                is_kernel = in_kernel and row is frames[-1]
                heading += f", in kernel {row.function}" if is_kernel else f", in {row.function}"
            add_place(heading, sources.frame_of(row), sources.shown(row.text), is_cuda)

    add_text(blame.clues)
    add_frames(blame.kernel_frames, min(most_frames, 4), in_kernel=True)
    add_text([blame.gpu_thread])
    add_frames(blame.frames, most_frames, in_kernel=False)
    add_text(blame.blocks)
    if blame.statement is not None:
        lead = f"{blame.certainty.value} {blame.statement.place}"
        add_place(lead, lead, blame.statement.text, is_cuda=False)
    add_text(blame.noticed)
    return lines


def _caller(lead: str, source: str, is_cuda: bool, style: Style) -> str:
    lead = _visible(lead)
    source = _clipped(_visible(source), len(lead) + 5, style)
    if not source:
        return f"  {style.paint(lead, _GREEN)}"
    return f"  {style.paint(lead, _GREEN)}:  {_highlighted(source, is_cuda, style)}"


def _clipped(source: str, used: int, style: Style) -> str:
    """Cuts a line of source between words, so that it fits behind `used` columns."""
    if style.width is None or used + len(source) <= style.width:
        return source
    kept = source[: max(style.width - used - 3, 0)].rpartition(" ")[0].rstrip()
    return f"{kept} ..." if kept.strip() else ""


def _excerpt(excerpt: Excerpt, style: Style) -> list[str]:
    digits = max(len(str(excerpt.first + len(excerpt.lines) - 1)), 2)
    texts = [_visible(line) for line in excerpt.lines]
    if min(len(text) - len(text.lstrip()) for text in texts if text.strip()) > 4:
        texts = textwrap.indent(textwrap.dedent("\n".join(texts)), "    ").split("\n")
    rows = []
    for number, text in enumerate(texts, excerpt.first):
        is_marked = number in excerpt.marked
        margin = f"  {'--->' if is_marked else '    '} {number:>{digits}}  "
        if is_marked:  # the blamed line is shown whole
            inner = style._replace(width=style.width and style.width - len(margin))
            parts = _wrapped(text, inner) or [""]
        else:
            parts = [_clipped(text, len(margin), style)]
        for part in parts:
            source = _highlighted(part, excerpt.is_cuda, style)
            rows.append(style.paint(margin, _BOLD if is_marked else _GREEN) + source)
            margin = " " * len(margin)
    return rows


def _highlighted(source: str, is_cuda: bool, style: Style) -> str:
    if not style.has_colour:
        return source
    # Imported here, since most programs never show a report.
    from pygments import format, formatters, lexers, token

    colours = {
        token.Token: "",
        token.Keyword: "green",
        token.Operator.Word: "magenta",
        token.Name.Builtin: "green",
        token.Name.Function: "blue",
        token.Name.Class: "blue",
        token.Number: "green",
        token.String: "red",
        token.Comment: "faint",
    }
    lexer = lexers.get_lexer_by_name("cuda" if is_cuda else "python", stripnl=False)
    formatter = formatters.TerminalFormatter(colorscheme={t: (c, c) for t, c in colours.items()})
    return str(format(lexer.get_tokens(source), formatter)).replace("\n", "")
