"""The notebook's functions, pickled without their globals.

The other side's copy gets that side's namespace, so that it sees what the cell assigns.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

CACHED = type(functools.cache(len))

_ATTRIBUTES = (
    *("__defaults__", "__kwdefaults__", "__dict__", "__annotations__"),
    *("__doc__", "__qualname__", "__module__"),
)

State = tuple[dict[str, Any], dict[int, object]]


class EmptyCell:
    """A closure's cell, which is filled later, as it may hold the function itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_cell, ()


def state_of(function: types.FunctionType) -> State:
    """Returns a function's attributes and closure: all that a call can change but globals."""
    contents = {}
    for position, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # still empty
            contents[position] = cell.cell_contents
    return {name: getattr(function, name) for name in _ATTRIBUTES}, contents


def set_state(function: Any, state: State) -> None:
    attributes, contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for position, value in contents.items():
        function.__closure__[position].cell_contents = value


def reduce(function: types.FunctionType, cells: dict[int, EmptyCell]) -> tuple[Any, ...]:
    """Returns a function's reduction for pickle."""
    # `cells` lasts as long as the pickler, so that functions which share a cell go on doing so.
    closure = tuple(cells.setdefault(id(cell), EmptyCell()) for cell in function.__closure__ or ())
    parts = function.__code__, function.__globals__, function.__name__, None, closure
    return _new_function, parts, state_of(function), None, None, set_state


def reduce_cached(wrapper: Any) -> tuple[Any, ...]:
    return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _new_cell() -> types.CellType:
    return types.CellType()


def _new_function(*parts: Any) -> types.FunctionType:
    return types.FunctionType(*parts)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)
