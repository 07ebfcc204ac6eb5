"""A search inside the user's variables. It runs none of their code, and gives up in time."""

import collections
import gc
import itertools
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from ..libraries import recognise
from ..libraries.library import lineage

_MOST_ITEMS = 50_000  # of one container
_IPYTHONS = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|__\w+__|In|Out|exit|quit|get_ipython|open")
_EMPTY = {str, bytes, int, float, complex, bool, types.NoneType}
_OPAQUE = (types.ModuleType, types.FrameType, types.CodeType)
_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, collections.deque)


def is_users(name: object) -> bool:
    """Whether the name is a variable of the user's, and not one of IPython's."""
    return isinstance(name, str) and not _IPYTHONS.fullmatch(name)


def users_variables(namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(n, v) for n, v in list(namespace.items()) if type(v) not in _EMPTY and is_users(n)]


class Search:
    """One search. It goes breadth first, so that one huge variable hides no other."""

    def __init__(self, namespace: Mapping[str, Any], budget: int = 200_000) -> None:
        self.complete = True
        self._budget = budget
        self._seen = {id(namespace), id(namespace.get("_oh"))}

    def find(
        self, roots: Iterable[tuple[str, object]], wanted: Callable[[object], bool]
    ) -> Iterator[tuple[str, object]]:
        """The wanted objects, each with the name of the root that leads to it."""
        queue = collections.deque(roots)
        while queue:
            name, value = queue.popleft()
            is_wanted = wanted(value)
            if is_wanted:
                yield name, value
            if self._budget <= 0:
                self.complete = False
            elif id(value) not in self._seen:
                self._seen.add(id(value))
                library = recognise.of(value)
                # An array of an unknown kind may wrap a known one.
                whole = is_wanted and library.memory.is_gpu_array(value)
                items = library.memory.attached(value) if whole else self._inside(value)
                kept = [(name, item) for item in items if type(item) not in _EMPTY]
                self._budget -= 1 + len(kept) + len(items) // 20
                queue.extend(kept)

    def _inside(self, value: Any) -> list[object]:
        kind = type(value)
        if issubclass(kind, _OPAQUE) or "IPython.InteractiveShell" in lineage(value):
            return []
        if kind is types.FunctionType:  # not its globals
            return [value.__closure__, value.__defaults__]
        if issubclass(kind, type):
            attributes = type.__dict__["__dict__"].__get__(value)
            return list(attributes.values()) if attributes.get("__module__") == "__main__" else []
        for base in _CONTAINERS:
            if issubclass(kind, base) and base.__len__(value) > _MOST_ITEMS:
                items = base.values(value) if base is dict else base.__iter__(value)
                first = list(itertools.islice(items, _MOST_ITEMS))
                self.complete = self.complete and _EMPTY.issuperset(map(type, first))
                return first
        return gc.get_referents(value)


def names_holding_gpu_data(namespace: Mapping[str, Any], but_on: Collection[int] = ()) -> list[str]:
    """Returns the variables that hold GPU data, apart from data known to be on `but_on`'s GPUs."""
    variables = users_variables(namespace)
    holders = {
        name
        for name, array in Search(namespace).find(variables, recognise.is_gpu_array)
        if not (
            but_on
            and (buffer := recognise.of(array).memory.buffer(array))
            and buffer.device in but_on
        )
    }
    objects = {id(value) for name, value in variables if name in holders}  # under all their names
    return [name for name, value in variables if id(value) in objects]
