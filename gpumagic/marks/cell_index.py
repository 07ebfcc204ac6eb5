"""An index of the notebook's cells, so that finding a text does not slow down as they add up."""

import collections
import re
import threading
from collections.abc import Iterable
from typing import Any

from ..session import session

_WORD = re.compile(r"\w+")
# A line's first or last word may be joined to an escape, or be a part of a longer one.
_INNER_WORD = re.compile(r"(?<=\W)\w+(?=\W)")


class _Index:
    """The cells of one history. Each is read once, when the next question comes."""

    def __init__(self, history: Any) -> None:
        self._history = history
        self._lock = threading.Lock()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._read = 1  # In[0] is empty
        self._last_read: object = None
        self.by_code: dict[str, int] = {}  # the newest cell with each transformed text
        self.by_text: dict[str, int] = {}  # the same for each text as it was typed
        self.texts_by_word: dict[str, set[str]] = collections.defaultdict(set)

    def catch_up(self) -> None:
        typed, transformed = self._history.input_hist_raw, self._history.input_hist_parsed
        with self._lock:
            is_kept = self._read <= len(typed) and typed[self._read - 1] is self._last_read
            if self._read > 1 and not is_kept:  # %reset has emptied the history
                self._start_afresh()
            for number in range(self._read, min(len(typed), len(transformed))):
                text = typed[number]
                if text not in self.by_text:
                    for word in _WORD.findall(text):
                        self.texts_by_word[word].add(text)
                self.by_text[text] = self.by_code[transformed[number].strip()] = number
                self._read, self._last_read = number + 1, text


_indexes: dict[object, _Index] = {}


def _index() -> _Index:
    history = session.shell.history_manager
    if history not in _indexes:
        _indexes[history] = _Index(history)
        session.undo.callback(_indexes.clear)
    _indexes[history].catch_up()
    return _indexes[history]


def cell_with_code(code: str) -> int | None:
    """Returns the newest cell that IPython transformed into that code."""
    return _index().by_code.get(code.strip())


def cells_that_may_hold(line: str) -> list[tuple[int, str]]:
    """Returns the number and text of each cell with the line's words, newest first."""
    index = _index()
    words = _INNER_WORD.findall(line) or _WORD.findall(line)
    sets = sorted((index.texts_by_word.get(word, set()) for word in words), key=len)
    texts: Iterable[str] = sets[0].intersection(*sets[1:]) if sets else ()
    return sorted(((index.by_text[text], text) for text in texts), reverse=True)
