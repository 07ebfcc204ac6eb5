"""Exceptions in variables, which plain pickles get wrong."""

from typing import Any

_CAUSES = ("__cause__", "__context__")


def _is_python(kind: type, method: str) -> bool:
    return hasattr(getattr(kind, method), "__code__")


def reduce(error: BaseException) -> tuple[Any, ...] | None:
    """Returns how to rebuild an exception without its own `__init__`, or None if it needs no help.

    A pickle would call that with `args`, which are often not what it takes.
    """
    kind = type(error)
    pickles_itself = _is_python(kind, "__reduce__") or _is_python(kind, "__reduce_ex__")
    if pickles_itself or not _is_python(kind, "__init__"):
        return None
    parts = error.__reduce__()
    return _rebuilt, (kind, parts[1]), *parts[2:]


def _rebuilt(kind: type, args: tuple[Any, ...]) -> Any:
    base: Any = next(
        each
        for each in kind.__mro__
        if issubclass(each, BaseException)
        and not (_is_python(each, "__init__") or _is_python(each, "__new__"))
    )
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def left_out(error: BaseException) -> dict[str, Any]:
    """Returns the attributes that an exception's pickle lacks, in the order to set them."""
    fields = {name: each for name in _CAUSES if (each := getattr(error, name)) is not None}
    if fields:  # setting a cause sets this too
        fields["__suppress_context__"] = error.__suppress_context__
    if isinstance(error, AttributeError | NameError):
        fields["name"] = error.name
    return fields | ({"obj": error.obj} if isinstance(error, AttributeError) else {})
