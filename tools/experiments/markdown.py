"""The pieces of Markdown that parts yield. Each is whole, so a part can be ended after any."""

import re
import textwrap

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_THREAD = re.compile(r"(block|thread): \[[\d,]+\]")


class Failure(str):
    """Text that also makes its part count as failed. The part goes on."""


def row(*cells: object) -> str:
    texts = (" ".join(str(cell).split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(texts)} |"


def heading(*titles: str) -> str:
    return f"{row(*titles)}\n{'|---' * len(titles)}|"


def block(text: str, most: int = 60) -> str:
    """A program's output, with each device assert once, and without its middle if it is long."""
    lines: list[str] = []
    asserts: set[str] = set()
    for line in _COLOUR.sub("", text).strip("\n").splitlines():
        if _THREAD.search(line):
            if (any_thread := _THREAD.sub("", line)) in asserts:
                continue
            asserts.add(any_thread)
        lines.append(line)
    if (extra := len(lines) - most) > 1:
        lines[most // 3 : most // 3 + extra] = [f"[{extra} more lines are in log.txt]"]
    return "\n" + textwrap.indent("\n".join(lines) or "[no output]", "    ") + "\n"


def yes_or_no(answer: object) -> str:
    return "yes" if answer else "no"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"
