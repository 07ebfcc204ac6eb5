"""The files to lint, and each finding's place in them."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..core.errors import UsageError
from .finder import Finding, find_unchecked
from .headers import Headers, Includes, real_path
from .notebooks import code_cells
from .python import cuda_strings
from .reading import MAX_NOTEBOOK_BYTES, MAX_SOURCE_BYTES, MIB, read_python, read_source
from .tokens import Lines

_SUFFIXES = (".cu", ".cuh", ".ipynb", ".py")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Report(NamedTuple):
    """A finding at its place in a file."""

    line: int
    column: int
    message: str


@dataclass
class Result:
    """What one file gave. `skipped` maps a reason to the first header that it left unread."""

    reports: list[Report] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    has_cuda: bool = False


def walk(paths: Iterable[Path], on_error: Callable[[OSError], object]) -> list[Path]:
    """Each named file, and the CUDA, Python and notebook files under each directory, once."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in _files_under(path, on_error) if os.path.isdir(path) else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _files_under(top: Path, on_error: Callable[[OSError], object]) -> Iterator[Path]:
    for folder, folders, names in os.walk(top, onerror=on_error):
        folders[:] = sorted(name for name in folders if not _is_left_out(Path(folder, name)))
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(folder, name)


def _is_left_out(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _PACKAGE_FOLDERS:
        return True
    return any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def lint_file(path: Path, checks: Collection[str], headers: Headers) -> Result:
    """Lints one file. Raises OSError or UsageError if it cannot be linted."""
    file = _File(checks, headers)
    if path.suffix.lower() == ".ipynb":
        text = read_source(path, MAX_NOTEBOOK_BYTES)
        findings = list(file.notebook(text, path))
    elif path.suffix.lower() == ".py":
        text = read_python(path)
        findings = list(file.python(text, path))
    else:
        text = read_source(path)
        findings = file.cuda(text, path)
    lines = Lines(text)
    file.result.reports = [Report(lines.line(at), lines.column(at), say) for at, say in findings]
    return file.result


class _File:
    """The pieces of CUDA in one file. Each `path` is where includes are looked for beside."""

    def __init__(self, checks: Collection[str], headers: Headers) -> None:
        self.result = Result()
        self._checks = checks
        self._headers = headers
        self._written: dict[str, str] = {}
        self._size = 0

    def cuda(self, source: str, path: Path) -> list[Finding]:
        self.result.has_cuda = True
        self._size += len(source)
        if self._size > MAX_SOURCE_BYTES:
            raise UsageError(f"its CUDA exceeds the limit of {MAX_SOURCE_BYTES // MIB} MiB")
        includes = Includes(self._headers, path, self._written, self.result.skipped)
        return find_unchecked(source, self._checks, includes.macros)

    def python(self, python: str, path: Path) -> Iterator[Finding]:
        for source, offsets in cuda_strings(python):
            for at, message in self.cuda(source, path):
                yield Finding(offsets[at], message)

    def notebook(self, notebook: str, path: Path) -> Iterator[Finding]:
        for cell in code_cells(notebook):
            place = path.parent / cell.file if cell.file else path
            real = real_path(place)
            before = self._written.get(real, "") if cell.appends else ""
            findings: list[Finding] = []
            if cell.language == "python":
                findings = list(self.python(cell.source, place))
            elif cell.language == "cuda":
                # An appended cell goes on from the macros and includes of the earlier ones.
                whole = self.cuda(before + cell.source, place)
                findings = [Finding(at - len(before), m) for at, m in whole if at >= len(before)]
            if cell.file:
                self._written[real] = before + cell.source + "\n"
            if findings:
                lines, offsets = Lines(cell.source), cell.offsets_in(notebook)
                for at, message in findings:
                    where = f"cell {cell.number}, line {lines.line(at)}"
                    yield Finding(offsets[at], f"{where}: {message}")
