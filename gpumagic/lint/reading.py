"""The text of a file, within the size limits, with `\\n` for every line ending."""

import stat
import tokenize
from pathlib import Path

from ..core.errors import UsageError

MIB = 2**20
MAX_SOURCE_BYTES = 4 * MIB
MAX_NOTEBOOK_BYTES = 64 * MIB  # Most of a large notebook is pictures.


def read_source(path: Path, limit: int = MAX_SOURCE_BYTES) -> str:
    _admit(path, limit)
    # Other encodings differ only in comments and strings, whose content does not matter.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise UsageError("a binary or UTF-16 file; if it is text, save it as UTF-8")
    return text


def read_python(path: Path) -> str:
    """Returns a Python file's text, obeying a coding comment.

    A file with no `<<<` reads as empty, whatever else is in it.
    """
    _admit(path, MAX_NOTEBOOK_BYTES)
    if b"<<<" not in path.read_bytes().replace(b"\0", b""):
        return ""
    try:
        with tokenize.open(path) as file:
            text = file.read()
    except (SyntaxError, ValueError, LookupError):
        text = "\0"
    return read_source(path, MAX_NOTEBOOK_BYTES) if "\0" in text else text


def _admit(path: Path, limit: int) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UsageError("not a regular file")
    if status.st_size > limit:
        raise UsageError(f"larger than the limit of {limit // MIB} MiB")
