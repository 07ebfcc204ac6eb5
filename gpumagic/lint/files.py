"""The files to lint, and each finding's place in them."""

import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..core.errors import UsageError
from .finder import Finding, find_unchecked
from .notebooks import cuda_cells
from .tokens import Lines

MIB = 2**20
MAX_SOURCE_BYTES = 4 * MIB
MAX_NOTEBOOK_BYTES = 64 * MIB  # Most of a large notebook is pictures.
_SUFFIXES = (".cu", ".cuh", ".ipynb")


class Report(NamedTuple):
    """A finding at its place in a file."""

    line: int
    column: int
    message: str


def walk(paths: Iterable[Path], on_error: Callable[[OSError], object]) -> list[Path]:
    """Each named file, and the CUDA files and notebooks under each directory, once."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in _files_under(path, on_error) if os.path.isdir(path) else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _files_under(top: Path, on_error: Callable[[OSError], object]) -> Iterator[Path]:
    for folder, folders, names in os.walk(top, onerror=on_error):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(folder, name)


def lint_file(path: Path, checks: Collection[str] = ()) -> list[Report]:
    """Raises OSError or UsageError for a file that cannot be linted."""
    is_notebook = path.suffix.lower() == ".ipynb"
    text = _read(path, MAX_NOTEBOOK_BYTES if is_notebook else MAX_SOURCE_BYTES)
    findings = _notebook_findings(text, checks) if is_notebook else find_unchecked(text, checks)
    lines = Lines(text)
    return [Report(lines.line(at), lines.column(at), message) for at, message in findings]


def _read(path: Path, limit: int) -> str:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UsageError("not a regular file")
    if status.st_size > limit:
        raise UsageError(f"larger than the limit of {limit // MIB} MiB")
    # Other encodings differ only in comments and strings, whose content does not matter.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise UsageError("a binary or UTF-16 file; if it is text, save it as UTF-8")
    return text


def _notebook_findings(notebook: str, checks: Collection[str]) -> Iterator[Finding]:
    cells = list(cuda_cells(notebook))
    if sum(len(cell.source) for cell in cells) > MAX_SOURCE_BYTES:
        raise UsageError(f"its CUDA cells exceed the limit of {MAX_SOURCE_BYTES // MIB} MiB")
    for cell in cells:
        if findings := find_unchecked(cell.source, checks):
            lines, offsets = Lines(cell.source), cell.offsets_in(notebook)
            for at, message in findings:
                yield Finding(offsets[at], f"cell {cell.number}, line {lines.line(at)}: {message}")
