"""A snapshot of one object in the worker, one level deep, and how the object has changed since."""

import array
import collections
import functools
import struct
import types
from collections.abc import Callable, Iterator
from typing import Any

from ..libraries import numpy, recognise
from ..libraries.library import lineage
from .changes import Change, fields_of, slots_of
from .layouts import layout_of
from .own_files import is_own_class, is_own_module
from .pickling import ATOMS, Known

_BUFFERS = (bytearray, array.array)
_BASES = (
    *(collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque),
    *(tuple, frozenset, *_BUFFERS, object),
)
_POINTER = struct.calcsize("P")
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


class CannotPatchError(Exception):
    """The object has changed in a way that only a new one can show."""


@functools.lru_cache(maxsize=4096)
def _base_of(kind: type) -> type | None:
    """Returns the container that a type extends, or `object`. None if C code hides state in it."""
    base = next(each for each in _BASES if issubclass(kind, each))
    pointers = len(slots_of(kind))
    for offset in ("__dictoffset__", "__weakrefoffset__"):
        pointers += getattr(kind, offset) != 0 and getattr(base, offset) == 0
    is_plain = kind.__basicsize__ <= base.__basicsize__ + pointers * _POINTER
    managed = kind.__dictoffset__ < 0 and base is object  # then the dictionary takes no room
    hides = managed and kind.__basicsize__ > base.__basicsize__ + (pointers - 1) * _POINTER
    return base if is_plain and not hides else None


def _pickles_itself(kind: type, base: type) -> bool:
    return any(getattr(kind, name, None) is not getattr(base, name, None) for name in _PICKLING)


def is_shared_by_name(value: object, namespace: dict[str, Any]) -> bool:
    """Whether each process has its own, which is no copy of the other's."""
    if type(value) is types.FunctionType:
        return value.__globals__ is not namespace
    if isinstance(value, type):
        return value.__module__ != "__main__" and not is_own_class(value)
    if isinstance(value, types.ModuleType):
        return not is_own_module(value)
    return type(value) is types.CodeType


class Snapshot:
    """What an object held. Of what only its pickle shows, it keeps a fingerprint."""

    __slots__ = ("_base", "_fields", "_items", "_known", "_layout", "_parts", "_prints", "target")

    def __init__(self, target: Any, known: Known) -> None:
        self.target, self._known = target, known
        self._layout = layout_of(target)
        kind: type = type(target)
        has_fields = isinstance(target, type | types.FunctionType | types.ModuleType)
        is_array = self._layout is not None or numpy.is_rebuilt(target)
        self._base = object if has_fields or is_array else _base_of(kind)
        opaque = self._base is None or (
            self._base is object and not (has_fields or is_array) and _pickles_itself(kind, object)
        )
        self._parts = known.fingerprints_of_parts(target) if opaque else None
        self._fields = fields_of(target) if self._base and kind not in _BASES else {}
        self._items = self._items_now()
        # What a __setstate__ made here has no original in the notebook, so it is compared by value.
        held = [*self._fields.values(), *self._values(self._items)]
        self._prints = {
            id(each): known.fingerprint(each)
            for each in held
            if type(each) not in ATOMS and id(each) not in known.keys
        }

    def _items_now(self) -> Any:
        base: Any = self._base
        target = self.target
        if base is object or base is None:
            return list(target.ravel("K")) if numpy.owns_objects(target) else None
        if base in _BASES[:3]:
            return list(base.items(target))
        return (
            base.__getitem__(target, slice(None))
            if base in _BUFFERS
            else list(base.__iter__(target))
        )

    def _values(self, items: Any) -> list[Any]:
        if items is None or self._base in _BUFFERS:
            return []
        return [each for pair in items for each in pair] if isinstance(self.target, dict) else items

    def _is_same(self, old: object, new: object) -> bool:
        if old is not new:
            return False
        if type(new) in ATOMS or id(new) in self._known.keys:
            return True
        return id(new) in self._prints and self._prints[id(new)] == self._known.fingerprint(new)

    def changes(self, can_travel: Callable[[object], bool]) -> Iterator[Change]:
        """Yields the object's changes since the snapshot, or raises CannotPatchError."""
        target = self.target
        if self._parts is not None:
            parts = self._known.fingerprints_of_parts(target)
            if parts == self._parts and (self._base is None or not hasattr(target, "__setstate__")):
                return
            if self._base is None:
                yield self._new_state(parts)
                return
        if self._layout is not None and (layout := layout_of(target)) != self._layout:
            if not (
                layout
                and (moved := recognise.of(target).transfer.moved(target, self._layout, layout))
            ):
                raise CannotPatchError
            yield Change(target, "layout", moved)
        now = fields_of(target) if type(target) not in _BASES else {}
        written = {k: v for k, v in now.items() if not self._is_same(self._fields.get(k, self), v)}
        if self._parts is not None:  # what its pickle leaves out, such as a cache, may stay behind
            written = {k: v for k, v in written.items() if None in parts or can_travel(v)}
        if (removed := [name for name in self._fields if name not in now]) or written:
            yield Change(target, "fields", written, removed)
        if self._items is not None and (change := self._item_change(self._items_now())):
            if isinstance(target, tuple | frozenset):
                raise CannotPatchError
            yield change

    def _new_state(self, parts: tuple[bytes | None, bytes | None]) -> Change:
        assert self._parts is not None
        is_array = bool(lineage(self.target) & {"numpy.ndarray", "torch.Tensor"})
        if None not in parts and parts[0] == self._parts[0] and not is_array:
            state = self._known.parts(self.target)[2:3]
            if state and state[0] is not None and hasattr(self.target, "__setstate__"):
                return Change(self.target, "state", state[0])
        raise CannotPatchError

    def _item_change(self, now: Any) -> Change | None:
        old, same = self._items, self._is_same
        if self._base in _BUFFERS:
            return (
                Change(self.target, "sequence", {}, (0, now)) if bytes(now) != bytes(old) else None
            )
        if isinstance(self.target, dict):
            return self._mapping_change(now)
        if isinstance(self.target, set | frozenset):
            kept = {id(each) for each in old} & {id(each) for each in now if same(each, each)}
            added, removed = ([e for e in items if id(e) not in kept] for items in (now, old))
            return Change(self.target, "set", added, removed) if added or removed else None
        differing = [at for at, pair in enumerate(zip(old, now, strict=False)) if not same(*pair)]
        if len(old) != len(now):
            start = min([*differing[:1], len(old), len(now)])
            return Change(self.target, "sequence", {}, (start, now[start:]))
        return (
            Change(self.target, "sequence", {at: now[at] for at in differing})
            if differing
            else None
        )

    def _mapping_change(self, now: list[tuple[Any, Any]]) -> Change | None:
        """Returns the change from the snapshot's pairs to `now`, or None if there is none."""
        # From the first key that is new or out of order, the keys are put in afresh.
        before = {id(key): (at, value) for at, (key, value) in enumerate(self._items)}
        written, kept, last = [], set(), -1
        for position, (key, value) in enumerate(now):
            at, old = before.get(id(key), (-1, None))
            if at <= last or not self._is_same(key, key):
                written += now[position:]
                break
            last = at
            kept.add(id(key))
            if not self._is_same(old, value):
                written.append((key, value))
        removed = [key for key, _ in self._items if id(key) not in kept]
        return Change(self.target, "mapping", written, removed) if written or removed else None
