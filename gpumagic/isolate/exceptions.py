"""Exceptions in variables, which plain pickles get wrong."""

import contextlib
import types
from typing import Any

_CAUSES = ("__cause__", "__context__")
_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")
_SET_APART = {(AttributeError, "obj")}  # by `left_out`, if it can travel


def _is_python(kind: type, method: str) -> bool:
    return hasattr(getattr(kind, method), "__code__")


def reduce(error: BaseException) -> tuple[Any, ...] | None:
    """Returns how to rebuild an exception without its own `__init__`, or None if it needs no help.

    A pickle would call that with `args`, which are often not what it takes.
    """
    kind = type(error)
    pickles_itself = any(_is_python(kind, name) for name in _PICKLING)
    if pickles_itself or not _is_python(kind, "__init__") or _builtin_base(kind) is None:
        return None
    members = {}
    for each in kind.__mro__:
        for name, member in vars(each).items():
            if type(member) is types.MemberDescriptorType and (each, name) not in _SET_APART:
                with contextlib.suppress(AttributeError):  # an empty slot
                    # To a builtin, None is no value: an OSError would print it as its file.
                    if (value := member.__get__(error)) is not None or "__slots__" in vars(each):
                        members[name] = value
    return _empty, (kind,), {**vars(error), "args": error.args, **members}


def _builtin_base(kind: type) -> Any:
    """Returns the builtin class whose `__new__` makes an empty one, if no C code hides state."""
    bases = [each for each in kind.__mro__ if issubclass(each, BaseException)]
    in_c = [each for each in bases if type(vars(each).get("__new__")) is types.BuiltinFunctionType]
    is_plain = all(each.__module__ == "builtins" for each in in_c)
    return in_c[0] if is_plain and not issubclass(kind, BaseExceptionGroup) else None


def _empty(kind: type) -> Any:
    return _builtin_base(kind).__new__(kind)


def left_out(error: BaseException) -> dict[str, Any]:
    """Returns the attributes that an exception's pickle lacks, in the order to set them."""
    fields = {name: each for name in _CAUSES if (each := getattr(error, name)) is not None}
    if fields:  # setting a cause sets this too
        fields["__suppress_context__"] = error.__suppress_context__
    if isinstance(error, AttributeError | NameError):
        fields["name"] = error.name
    return fields | ({"obj": error.obj} if isinstance(error, AttributeError) else {})
