"""The variables that a cell refers to, of those that can hold data."""

import dis
import enum
import numbers
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..core.device import Device
from ..libraries import recognise
from ..memory.walk import Search

_NAME_OPERATIONS = {f"{v}_{s}" for v in ("LOAD", "STORE", "DELETE") for s in ("NAME", "GLOBAL")}
_MOST_OBJECTS = 20_000
_MAGIC_CALLS = {"run_line_magic", "run_cell_magic"}
_DATALESS = (
    *(types.ModuleType, types.FunctionType, type, types.NoneType, types.EllipsisType),
    *(numbers.Number, str, bytes, range, slice, Device),
)


def names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(_names(code)) - {"get_ipython"}


def names_in_text(text: str) -> list[str]:
    """Every word that could be a variable's name."""
    return re.findall(r"[^\W\d]\w*", text)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname in _NAME_OPERATIONS)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and not _MAGIC_CALLS.isdisjoint(code.co_names):
            yield from names_in_text(constant)  # a magic's code is still text


def data(names: frozenset[str], variables: Mapping[str, Any]) -> dict[str, Any]:
    return {n: variables[n] for n in names if n in variables and can_hold_data(variables[n])}


def can_hold_data(value: object) -> bool:
    """Whether the value can hold data.

    A module, a function, a kernel, a stream, a scalar, or nested tuples of them cannot.
    """
    left, seen = [value], set()
    while left:
        item = left.pop()
        if isinstance(item, tuple | frozenset):
            left += [] if id(item) in seen else item
            seen.add(id(item))
        elif isinstance(item, types.BuiltinFunctionType):
            left.append(item.__self__)  # `x.fill` writes to x
        elif isinstance(item, type):  # by its attributes
            members = [m for kind in item.__mro__ for n, m in vars(kind).items() if n[:1] != "_"]
            left += [m for m in members if not (callable(m) or hasattr(type(m), "__get__"))]
            left = [each for each in left if not isinstance(each, enum.Enum)]
        elif not isinstance(item, _DATALESS) and not recognise.is_tool(item):
            return True
    return False


def arrays_in(values: Iterable[object], variables: Mapping[str, Any]) -> dict[int, object] | None:
    """Returns the arrays in those values and their classes by id, or None if there is too much."""
    search = Search(variables, _MOST_OBJECTS)
    found = {id(array): array for _, array in search.find([("", v) for v in values], _is_array)}
    return found if search.complete else None


def _is_array(value: object) -> bool:
    return recognise.is_gpu_array(value) or recognise.of(value).transfer.layout(value) is not None


def may_make_streams(code: types.CodeType, variables: Mapping[str, Any]) -> bool:
    """Whether the code, or a function or a class of the notebook's, names a maker of streams."""
    own = [v for v in list(variables.values()) if type(v) is types.FunctionType or type(v) is type]
    members = [m for each in own for m in (vars(each).values() if type(each) is type else [each])]
    functions = [m for m in members if type(m) is types.FunctionType]
    left = [code, *(f.__code__ for f in functions if f.__globals__ is variables)]
    for each in left:
        left += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
    return any(name.endswith("Stream") or name == "stream" for c in left for name in c.co_names)
