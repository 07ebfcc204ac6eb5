"""Changes to objects that both processes have, which are made in place."""

import collections
import copyreg
import types
from typing import Any, NamedTuple

from ..libraries import recognise
from . import functions, own_files

_CLASS_MACHINERY = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl"}
# In the order in which they are made: a key's hash may depend on its fields.
KINDS = ("layout", "fields", "state", "sequence", "mapping", "set")


class Change(NamedTuple):
    """What to write into one object. `written` and `removed` are as its kind's function takes."""

    target: Any
    kind: str
    written: Any
    removed: Any = ()


def apply(changes: list[Change]) -> None:
    for target, kind, written, removed in sorted(changes, key=lambda c: KINDS.index(c.kind)):
        _WRITERS[kind](target, written, removed)


def slots_of(kind: type) -> list[str]:
    return list(copyreg._slotnames(kind))  # type: ignore[attr-defined]


def fields_of(value: Any) -> dict[Any, Any]:
    """Returns an object's attributes, read past any code of its class."""
    if type(value) is types.FunctionType:
        attributes, contents = functions.state_of(value)
        return {**attributes, **contents}
    if isinstance(value, types.ModuleType) or own_files.is_own_class(value):
        return own_files.variables_of(value)
    if isinstance(value, type):
        return {k: v for k, v in vars(value).items() if k not in _CLASS_MACHINERY}
    found = {"__class__": type(value)}
    for name in (*slots_of(type(value)), "__dict__"):
        try:
            field = object.__getattribute__(value, name)
        except AttributeError:
            continue
        found |= field if name == "__dict__" else {name: field}
    return found | recognise.of(value).transfer.fields(value)


def _write_fields(target: Any, written: dict[Any, Any], removed: list[Any]) -> None:
    if type(target) is types.FunctionType:
        for name, value in written.items():
            functions.set_state(
                target, ({}, {name: value}) if type(name) is int else ({name: value}, {})
            )
        return
    if isinstance(target, type):
        for name, value in written.items():
            type.__setattr__(target, name, value)
        for name in set(removed) & set(vars(target)):
            type.__delattr__(target, name)
        return
    for name in (*written, *removed):
        member = next((vars(k)[name] for k in type(target).__mro__ if name in vars(k)), None)
        if not isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
            own = object.__getattribute__(target, "__dict__")
            own.update({name: written[name]}) if name in written else own.pop(name, None)
        elif name in written:
            member.__set__(target, written[name])
        else:
            member.__delete__(target)


def _write_sequence(target: Any, written: dict[int, Any], tail: Any) -> None:
    """Writes items into a sequence in place, by position.

    `tail` is a position and the items that take the place of all from there on.
    """
    if isinstance(target, collections.deque):
        items = list(target)
        _write_sequence(items, written, tail)
        collections.deque.clear(target)
        collections.deque.extend(target, items)
    elif isinstance(target, list):
        for position, value in written.items():
            list.__setitem__(target, position, value)
        if tail:
            list.__setitem__(target, slice(tail[0], None), tail[1])
    elif tail:  # of bytes or numbers
        target[tail[0] :] = tail[1]
    else:  # a NumPy array of objects
        for position, value in written.items():
            target.ravel("K")[position] = value


def _write_mapping(target: Any, written: list[tuple[Any, Any]], removed: list[Any]) -> None:
    base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
    for key in removed:
        if base.__contains__(target, key):
            base.__delitem__(target, key)
    for key, value in written:
        base.__setitem__(target, key, value)


def _write_set(target: set[Any], added: list[Any], removed: list[Any]) -> None:
    set.difference_update(target, removed)
    set.update(target, added)


_WRITERS: dict[str, Any] = {
    "layout": _write_fields,
    "fields": _write_fields,
    "state": lambda target, state, _: target.__setstate__(state),
    "sequence": _write_sequence,
    "mapping": _write_mapping,
    "set": _write_set,
}
