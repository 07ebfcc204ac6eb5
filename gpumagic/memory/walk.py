"""Finds objects inside the user's variables. It runs none of their code, and gives up in time."""

from __future__ import annotations

import collections
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..libraries import recognise

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 1_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, str, bytes, int, float)


def is_users(name: object) -> bool:
    """Whether the name is a variable of the user's, and not one of IPython's."""
    ipython = ("In", "Out", "exit", "quit", "get_ipython", "open")
    return isinstance(name, str) and not name.startswith("_") and name not in ipython


def _inside(value: object) -> Iterable[object]:
    for kind in (list, tuple, set, frozenset, collections.deque):
        if issubclass(type(value), kind):
            return list(itertools.islice(kind.__iter__(value), _MOST_ITEMS))  # type: ignore[arg-type]
    if issubclass(type(value), dict):
        return list(itertools.islice(dict.values(value), _MOST_ITEMS))  # type: ignore[arg-type]
    return gc.get_referents(value)[:_MOST_ITEMS]


def find(
    variables: Mapping[str, Any], wanted: Callable[[object], bool]
) -> Iterator[tuple[str, object]]:
    """The wanted objects, nearest first, each with the variable that leads to it."""
    named = [(name, value) for name, value in list(variables.items()) if is_users(name)]
    queue, seen = collections.deque(named), {id(variables)}
    for _ in range(_MOST_OBJECTS + len(named)):
        if not queue:
            break
        name, value = queue.popleft()
        if wanted(value):
            yield name, value
        elif id(value) not in seen and not issubclass(type(value), _OPAQUE):
            seen.add(id(value))
            if len(queue) < _MOST_OBJECTS:
                queue.extend((name, item) for item in _inside(value))


def names_holding_gpu_data(variables: Mapping[str, Any]) -> list[str]:
    holders = {name for name, _ in find(variables, recognise.is_gpu_array)}
    return [name for name in list(variables) if name in holders]
