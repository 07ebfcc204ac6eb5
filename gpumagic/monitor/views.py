"""Static views, as text for terminals and as HTML that needs no script and no style sheet."""

import textwrap
import time
from collections.abc import Sequence
from html import escape

from ..core.errors import render
from ..faults.history import ErrorRecord
from ..runtime.activity import NEVER_RAN
from .timeline import Bar
from .wording import (
    MISSING,
    RESTART,
    SHARES,
    EngineWords,
    ErrorWords,
    GpuWords,
    StatusWords,
    clock,
    describe_error,
)

Rows = Sequence[Sequence[str]]

_NO_ERROR = "No error recorded."
_NO_STREAMS = "No streams in use."
_MOST_UNFOLDED = 9
# Jupyter's style sheet would squeeze a table into a narrow view. These make it scroll there.
_TABLE = "margin:8px 0;table-layout:auto;width:max-content;max-width:none"
_CELL = "text-align:left;padding:3px 18px 3px 8px;white-space:nowrap;max-width:none"
_ENGINE_BOX = "margin:8px 0;padding:6px 10px;border:1px solid #8885;border-radius:6px"
_ERROR_BOX = "margin:8px 0;padding:2px 10px;border-left:3px solid var(--jp-error-color1,#d32f2f)"


class ErrorView:
    """An error's record, or the lack of one, for `display`."""

    def __init__(self, record: ErrorRecord | None, dead: bool = False) -> None:
        self._words = describe_error(record, dead=dead) if record else None
        self._restart = RESTART if dead and not (record and record.sticky) else ""

    def __repr__(self) -> str:
        return _error_text(self._words, self._restart)

    def _repr_html_(self) -> str:
        return _html_root(_error_html(self._words, self._restart))


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def status_text(words: StatusWords) -> str:
    parts = [
        f"Current device: {words['device']}",
        f"{_text_table(_gpu_rows(words))}\n{words['gpu_note']}".strip(),
        _text_table(_process_rows(words)),
        _text_table(_stream_rows(words)) or _NO_STREAMS,
        _error_text(words["error"], words["restart"]),
    ]
    if cluster := words["cluster"]:
        parts += [f"Engines: {cluster['summary']}", *map(_engine_text, cluster["engines"])]
    return "\n\n".join(filter(None, parts))


def status_html(words: StatusWords, taken: float | None = None) -> str:
    """Returns the status as HTML. It outlives its cell, so it says when it was `taken`."""
    as_of = f", as of {date(taken)}" if taken else ""
    rows = _process_rows(words)
    processes = _html_table(rows)
    if len(rows) > _MOST_UNFOLDED:
        processes = _html_fold(f"Processes ({len(rows) - 1})", processes)
    return _html_root(
        f"<div>Current device: <b>{escape(words['device'])}</b>{escape(as_of)}</div>",
        _html_table(_gpu_rows(words)),
        _html_line(words["gpu_note"]),
        processes,
        _html_table(_stream_rows(words)) or _html_line(_NO_STREAMS),
        _error_html(words["error"], words["restart"]),
        _cluster_html(words),
    )


def frozen_html(
    words: StatusWords,
    bars: Sequence[Bar],
    earlier: Sequence[ErrorWords],
    now: float,
    outcomes: Sequence[str],
) -> str:
    """The status, with the timeline, the earlier errors, and what the last buttons did."""
    return _html_root(
        *map(_html_line, [f"Frozen at {date(now)}", *outcomes]),
        status_html(words),
        _html_fold(f"Earlier errors ({len(earlier)})", "".join(map(_error_html, earlier))),
        _html_fold("Timeline", _html_table(_bar_rows(words, bars, now))),
    )


def _html_fold(title: str, html: str) -> str:
    return f"<details><summary>{title}</summary>{html}</details>" if html else ""


def _bar_rows(words: StatusWords, bars: Sequence[Bar], now: float) -> Rows:
    rows = [
        (
            "" if bar.cell is None else f"In[{bar.cell}]",
            words["streams"][bar.row]["name"],
            words["streams"][bar.row]["device"],
            clock(bar.start) if bar.start else "",
            _took(bar, now),
            _result(bar),
        )
        for bar in bars
    ]
    return [("Cell", "Stream", "Device", "Started", "Took", "Result"), *rows] if rows else []


def _took(bar: Bar, now: float) -> str:
    if bar.start is None or bar.outcome == NEVER_RAN:
        return ""
    seconds = f"{(bar.end or now) - bar.start:.2f} s"
    if bar.is_bound:
        return f"at most {seconds}"
    return seconds if bar.end else f"unfinished after {seconds}"


def _result(bar: Bar) -> str:
    if bar.end is not None:
        return bar.outcome or "done"
    return "running" if bar.start else "waiting"


def _engine_title(engine: EngineWords) -> str:
    place = f" ({engine['place']})" if engine["place"] else ""
    return f"{engine['title']}{place}: {engine['state']}"


def _engine_text(engine: EngineWords) -> str:
    reading = status_text(engine["status"]).replace("\n\n", "\n") if engine["status"] else ""
    body = "\n".join(filter(None, [engine["problem"], reading]))
    return f"{_engine_title(engine)}\n{textwrap.indent(body, '  ')}"


def _cluster_html(words: StatusWords) -> str:
    if not (cluster := words["cluster"]):
        return ""
    boxes = [
        f'<div style="{_ENGINE_BOX}"><b>{escape(_engine_title(engine))}</b>'
        f"{_html_line(engine['problem'])}"
        f"{status_html(engine['status']) if engine['status'] else ''}</div>"
        for engine in cluster["engines"]
    ]
    return f"<div>Engines: <b>{escape(cluster['summary'])}</b></div>{''.join(boxes)}"


def _gpu_rows(words: StatusWords) -> Rows:
    rows = [
        (
            gpu["device"] + (" (current)" if gpu["current"] else ""),
            gpu["name"] + (f" ({gpu['index']})" if gpu["index"] else ""),
            gpu["memory"] + _split_text(gpu),
            gpu["utilization"],
            gpu["temperature"],
            gpu["power"],
        )
        for gpu in words["gpus"]
    ]
    return [("GPU", "Name", "Memory", "Utilization", "Temp", "Power"), *rows] if rows else []


def _process_rows(words: StatusWords) -> Rows:
    rows = []
    for gpu in words["gpus"]:
        unknown = [(MISSING, MISSING, MISSING, MISSING, False)] if gpu["processes"] is None else []
        for pid, user, command, memory, is_this in gpu["processes"] or unknown:
            rows.append(
                (gpu["device"], f"{pid} (this one)" if is_this else pid, user, command, memory)
            )
    return [("GPU", "Process", "User", "Command", "Memory"), *rows] if rows else []


def _split_text(gpu: GpuWords) -> str:
    parts = [f"{name} {size}" for name, (size, _) in zip(SHARES, gpu["split"], strict=False)]
    return f" ({', '.join(parts)})" if any(size != "0 B" for size, _ in gpu["split"][:2]) else ""


def _stream_rows(words: StatusWords) -> Rows:
    rows = [
        (s["name"], s["device"], s["priority"], f"{s['state']} {s['work']}".strip())
        for s in words["streams"]
    ]
    return [("Stream", "Device", "Priority", "State"), *rows] if rows else []


def _text_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _error_text(error: ErrorWords | None, restart: str) -> str:
    if error is None:
        return restart or _NO_ERROR
    stack = render(error["messages"], error["notes"])
    return f"{restart}\n{error['title']} ({error['verdict']}):\n{stack}".lstrip()


def _html_root(*parts: str) -> str:
    # The classes keep MathJax from reading a message's dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _html_line(text: str) -> str:
    return f'<div style="margin:6px 0;opacity:.7">{escape(text)}</div>' if text else ""


def _html_row(tag: str, row: Sequence[str]) -> str:
    cells = "".join(f'<{tag} style="{_CELL}">{escape(text)}</{tag}>' for text in row)
    return f"<tr>{cells}</tr>"


def _html_table(rows: Rows) -> str:
    if not rows:
        return ""
    head, body = _html_row("th", rows[0]), "".join(_html_row("td", row) for row in rows[1:])
    table = f'<table style="{_TABLE}"><thead>{head}</thead><tbody>{body}</tbody></table>'
    return f'<div style="overflow-x:auto">{table}</div>'


def _error_html(error: ErrorWords | None, restart: str = "") -> str:
    warning = f'<div style="{_ERROR_BOX}"><b>{restart}</b></div>' if restart else ""
    if error is None:
        return warning or _html_line(_NO_ERROR)
    stack = escape(render(error["messages"], error["notes"]))
    return (
        f'{warning}<div style="{_ERROR_BOX}">'
        f"<b>{escape(error['title'])}</b> ({escape(error['verdict'])})"
        f'<pre style="margin:4px 0;white-space:pre-wrap">{stack}</pre></div>'
    )
