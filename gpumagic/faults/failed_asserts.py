"""Takes the lines of failed device asserts out of a process's output, and counts them.

The driver writes a line to stderr for each GPU thread. PyTorch's CUDA_KERNEL_ASSERT_PRINTF writes
another to stdout, with a message that may hold the bad value. The caller does the locking.
"""

import collections
import re
from dataclasses import dataclass, field

_THREAD = r"(?P<place>.*?): block: \[[\d,]+\], thread: \[[\d,]+\]"
_PREFIX = "[CUDA_KERNEL_ASSERT] "
_ON_STDERR = re.compile(rf"{_THREAD} Assertion (?P<condition>.*) failed\.?\s*")
_ON_STDOUT = re.compile(rf"{_THREAD}: Assertion failed: (?P<condition>`.*?`): (?P<message>.*)")
_LINE_NUMBER = re.compile(r"(:\d+): .*")
_STDOUT, _STDERR = 1, 2
_MOST_SHOWN = 3


@dataclass
class _Assert:
    """One assert in a kernel's source, however many threads failed it."""

    place: str
    message: str = ""
    lines: collections.Counter[int] = field(default_factory=collections.Counter)  # by descriptor


_seen: dict[tuple[str, str], _Assert] = {}  # by file and line, and condition


def waiting() -> bool:
    """Returns whether any assert has been counted and not yet taken."""
    return bool(_seen)


def fold(descriptor: int, text: str) -> tuple[str, str]:
    """Returns the text without its asserts, and apart from it an end that may begin one."""
    *lines, rest = text.split("\n")
    if descriptor == _STDERR:
        kept = "".join(f"{line}\n" for line in lines if not _count(descriptor, line))
        return (kept, rest) if _seen or ": block: [" in rest else (kept + rest, "")
    kept = "".join(map(_stdout_without_assert, lines))
    start = rest.find(_PREFIX)
    if start < 0:
        sizes = range(len(_PREFIX) - 1, -1, -1)
        start = len(rest) - next(size for size in sizes if rest.endswith(_PREFIX[:size]))
    return kept + rest[:start], rest[start:]


def _stdout_without_assert(line: str) -> str:
    """Returns what to keep of a line. An earlier `printf` may have left it unfinished."""
    before, prefix, rest = line.partition(_PREFIX)
    return before if prefix and _count(_STDOUT, rest) else f"{line}\n"


def _count(descriptor: int, line: str) -> bool:
    """Counts the line if it is an assert's, and returns whether it is."""
    pattern = _ON_STDERR if descriptor == _STDERR else _ON_STDOUT
    if "Assertion" not in line or not (match := pattern.fullmatch(line)):
        return False
    # The two formats need not spell the function's name alike.
    key = _LINE_NUMBER.sub(r"\1", match["place"]), match["condition"]
    found = _seen.setdefault(key, _Assert(match["place"]))
    found.lines[descriptor] += 1
    found.message = found.message or match.groupdict().get("message", "").strip()
    return True


def take() -> list[str]:
    """Returns a line for each assert that was counted, and forgets them."""
    found = list(_seen.items())[:_MOST_SHOWN]
    _seen.clear()
    return [_describe(condition, each) for (_, condition), each in found]


def _describe(condition: str, found: _Assert) -> str:
    count = max(found.lines.values())
    threads, one = (f"{count} GPU threads", "One of them") if count > 1 else ("1 GPU thread", "It")
    text = f"Assertion {condition} failed in {threads}, at {_short(found.place)}"
    return f"{text}. {one} says: {found.message}" if found.message else text


def _short(place: str) -> str:
    """Drops the folder, and the name of the file that CuPy compiles from, which say nothing."""
    place = re.sub(r"^\S*\.(?:cubin|ptx)\.cu:(\d+)", r"the kernel's line \1", place)
    return re.sub(r"^\S*/(\S+:\d+):.*", r"\1", place)
