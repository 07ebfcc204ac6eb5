"""The macros that a source gets from its `#include "…"` lines."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import UsageError
from .preprocessor import Include, Macro, preprocess
from .reading import MIB, read_source
from .tokens import tokenize

MAX_DEPTH = 32
MAX_HEADERS = 500
MAX_TOTAL_SIZE = 16 * MIB


@dataclass
class Headers:
    """A run's `-I` folders, and the headers that it has parsed."""

    folders: Sequence[Path] = ()
    _parsed: dict[str, list[Macro | Include]] = field(default_factory=dict)

    def parse(self, text: str) -> list[Macro | Include]:
        if text not in self._parsed:
            self._parsed[text] = preprocess(tokenize(text)[0]).definitions
        return self._parsed[text]


class Includes:
    """The headers of one source. Each is read once, which also ends cycles.

    `written` has a notebook's files by real path. `skipped` gains why a header was left unread.
    """

    def __init__(
        self, headers: Headers, source: Path, written: dict[str, str], skipped: dict[str, str]
    ) -> None:
        self._headers = headers
        self._source = source
        self._written = written
        self._skipped = skipped
        self._seen = {real_path(source)}
        self._size = 0

    def macros(self, name: str) -> Iterator[Macro]:
        """The macros of a header that the source includes, and of those that it includes."""
        return self._follow(name, self._source.parent, 1)

    def _follow(self, name: str, beside: Path, depth: int) -> Iterator[Macro]:
        path = self._find(name, beside)
        if path is None or (real := real_path(path)) in self._seen:
            return
        try:
            text = self._read(real, depth)
        except (OSError, UsageError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            self._skipped.setdefault(str(reason), name)
            return
        for item in self._headers.parse(text):
            if isinstance(item, Include):
                yield from self._follow(item.name, path.parent, depth + 1)
            else:
                yield item

    def _find(self, name: str, beside: Path) -> Path | None:
        for folder in (beside, *self._headers.folders):
            path = folder / name
            if os.path.isfile(path) or real_path(path) in self._written:
                return path
        return None

    def _read(self, real: str, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise UsageError(f"past the limit of {MAX_DEPTH} nested includes")
        if len(self._seen) > MAX_HEADERS:
            raise UsageError(f"past the limit of {MAX_HEADERS} headers")
        self._seen.add(real)
        text = self._written[real] if real in self._written else read_source(Path(real))
        if self._size + len(text) > MAX_TOTAL_SIZE:
            raise UsageError(f"past the limit of {MAX_TOTAL_SIZE // MIB} MiB of headers")
        self._size += len(text)
        return text


def real_path(path: Path) -> str:
    """The path without links, or "" for a name that no file can have."""
    try:
        return os.path.realpath(path)
    except ValueError:
        return ""
