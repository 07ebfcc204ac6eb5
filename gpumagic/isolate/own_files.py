"""The user's .py files. Each process imports their code, but their variables travel."""

import enum
import linecache
import operator
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ..marks import stacks
from . import functions

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*|.*)", re.MULTILINE)


def is_own_module(module: object) -> bool:
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    if not isinstance(file, str) or stacks.is_installed(file):
        return False
    name = vars(module)["__name__"]
    return file.endswith(".py") and name != "__main__" and stacks.packages[name] != "gpumagic"


def is_own_class(value: object) -> bool:
    """Whether the value is a class from one of the user's files."""
    # One that is made inside a function does not count, and is pickled whole.
    is_class = isinstance(value, type) and _has_a_name(value)
    return is_class and is_own_module(sys.modules.get(value.__module__))


def all_modules() -> list[types.ModuleType]:
    return list(filter(is_own_module, list(sys.modules.values())))


def named_in(text: str, package: str = "") -> list[types.ModuleType]:
    """Returns the user's loaded modules that the text's imports may mean, in functions too."""
    names = set()
    for source, listed in _IMPORT.findall(text):
        if dots := len(source) - len(source.lstrip(".")):
            source = f"{package.rsplit('.', dots - 1)[0]}.{source[dots:]}".rstrip(".")
        names |= {f"{source}.{word}".lstrip(".") for word in re.findall(r"[\w.]+|\*", listed)}
    names |= {name[: found.start()] for name in names for found in re.finditer(r"\.", name)}
    return [sys.modules[name] for name in sorted(names) if is_own_module(sys.modules.get(name))]


def reached_from(modules: Iterable[types.ModuleType], seen: set[types.ModuleType]) -> Iterator[Any]:
    """Yields the user's modules among these, and those that they import in turn.

    It skips those in `seen`, and adds the others to it.
    """
    left = list(modules)
    while left:
        if (module := left.pop()) not in seen and is_own_module(module):
            seen.add(module)
            yield module
            text = "".join(linecache.getlines(vars(module)["__file__"]))
            left += named_in(text, module.__package__ or "")
            left += [each for each in vars(module).values() if isinstance(each, types.ModuleType)]


def state_of(owner: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """A module, its classes and its functions, each with what a cell can change in it."""
    yield owner, variables_of(owner)
    for value in defined_in(owner):
        if isinstance(value, type):
            yield from state_of(value)
        elif type(value) is types.FunctionType:
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            if any(
                hasattr(each, "__dict__") or type(each) in (list, dict, set) for each in defaults
            ):
                yield value, {n: getattr(value, n) for n in ("__defaults__", "__kwdefaults__")}


def defined_in(owner: Any) -> list[Any]:
    is_class = isinstance(owner, type)
    home = (owner.__module__, f"{owner.__qualname__}.") if is_class else (owner.__name__, "")
    return [
        value
        for name, value in list(vars(owner).items())
        if isinstance(value, type | types.FunctionType | functions.CACHED)
        and (value.__module__, value.__qualname__) == (home[0], home[1] + name)
    ]


def variables_of(owner: Any) -> dict[str, Any]:
    """Returns a module's or a class's data, and the code that was put there from elsewhere."""
    if isinstance(owner, enum.EnumType):
        return {}
    return {name: value for name, value in list(vars(owner).items()) if _travels(name, value)}


def _travels(name: str, value: Any) -> bool:
    if isinstance(value, _CODE):
        if getattr(value, "__module__", None) == "__main__":
            return True
        return not name.startswith("__") and value.__name__ != name and _has_a_name(value)
    is_code = hasattr(type(value), "__get__") or hasattr(value, "__wrapped__")
    is_sentinel = type(value) is object  # whose copy would not be the one that the code knows
    return not (name.startswith("__") or name == "_abc_impl" or is_code or is_sentinel)


def _has_a_name(value: Any) -> bool:
    """Whether the other process finds it under its name."""
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    except (AttributeError, KeyError):
        return False
