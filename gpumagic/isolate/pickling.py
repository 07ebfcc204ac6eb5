"""Pickles of variables, without their arrays' bytes."""

import copyreg
import ctypes
import dataclasses
import hashlib
import importlib
import io
import linecache
import marshal
import mmap
import os
import pickle
import sys
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import cloudpickle

from ..core.stream import Stream
from ..libraries import numpy, pandas, recognise
from ..libraries.arrays import Layout
from ..libraries.cupy.kernels import reduce_watched
from ..libraries.jax import transfer as jax
from ..libraries.torch import schedulers
from ..marks import sources
from ..runtime import references, streams
from ..session import session
from . import exceptions, functions, views
from .layouts import layout_of

_NAMESPACE, _KNOWN, _ARRAY = "n", "k", "a"
ATOMS = frozenset({str, bytes, int, float, complex, bool, types.NoneType})
# The global generators, which are each process's own. Their state travels apart.
_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator"}


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler. `known` gives, by id, the key of each object that the other side has."""

    def __init__(self, namespace: dict[str, Any], known: Mapping[int, int] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._namespace = namespace
        self._known = known or {}
        self._positions: dict[int, int] = {}
        self._cells: dict[int, functions.EmptyCell] = {}
        self._metadata: set[int] = set()
        self.arrays: list[Any] = []
        self.layouts: list[Layout] = []
        self.modules: list[types.ModuleType] = []  # also those of functions and classes
        self.functions: list[types.FunctionType] = []  # those whose globals are the namespace
        self.errors: list[BaseException] = []
        self.own_names: set[str] = set()  # of the classes and functions that pickle finds by name
        self.lost: list[str] = []  # what views lose on the way
        self.buffers: list[range] = []  # the memory of bytearrays and their like
        self.with_own_state: list[Any] = []  # objects whose __getstate__ may leave things out

    def data(self) -> bytes:
        return self._file.getvalue()

    def objects(self) -> dict[int, Any]:
        """Returns all that was pickled, by the keys of their copies in `Unpacker.objects`."""
        return _table(dict(self.memo.copy().values()), self.arrays)

    def persistent_id(self, value: Any) -> str | None:
        """Returns the id of the namespace, a known object or an array, and else None.

        An id is text, since the items of a tuple would be looked up in their turn.
        """
        if type(value) in ATOMS:
            return None
        key = id(value)
        if value is self._namespace:
            return _NAMESPACE
        if key in self._known:
            return f"{_KNOWN}{self._known[key]}"
        if key not in self._positions:
            if _can_be_mapped_again(value):
                return None
            if (layout := layout_of(value)) is None:
                self._note_view(value)
                return None
            self.lost += filter(None, [views.lost_by_array(value)])
            self._positions[key] = len(self.arrays)
            self.arrays.append(value)
            self.layouts.append(layout)
        return f"{_ARRAY}{self._positions[key]}"

    def _note_view(self, value: Any) -> None:
        if type(value) is dataclasses.Field:  # its proxy is there to freeze a dict, not to share it
            self._metadata.add(id(value.metadata))
        elif id(value) in self._metadata:
            return
        elif memory := views.memory_of(value):
            self.buffers.append(memory)
        elif not numpy.is_rebuilt(value) and (lost := views.lost_by_pickle(value)):
            self.lost.append(lost)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_definition = issubclass(kind, type) or kind is types.FunctionType
        if is_definition and (name := self._name_for_pickle(value)):
            self.own_names.add(name)
        if issubclass(kind, BaseException):
            self.errors.append(value)
            if value.__traceback__ is not None:
                self.lost.append(views.TRACEBACK)
            if kind not in copyreg.dispatch_table and (own := exceptions.reduce(value)):
                return own
        if kind is memoryview:
            return views.reduce(value)
        if kind is types.FunctionType and value.__globals__ is self._namespace:
            self.functions.append(value)
            return functions.reduce(value, self._cells)
        if kind is types.FunctionType and schedulers.is_step(value):
            return schedulers.reduce(value)
        if kind is types.CodeType:  # cloudpickle drops its file's name, which reports need
            return marshal.loads, (marshal.dumps(value, 2),)  # 2: the same bytes every time
        if kind is functions.CACHED and value.__module__ == "__main__":
            return functions.reduce_cached(value)
        if kind is Stream and value in streams.called(value.name):
            return streams.stream, (value.name, value.device)
        if _can_be_mapped_again(value):
            mode, order = value.mode.replace("w", "r"), "C" if value.flags.c_contiguous else "F"
            return _map, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        if recognise.is_stream(value) or recognise.of(value).transfer.is_handle(value):
            raise TypeError(f"a {kind.__name__} holds a handle that only one process can use")
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise TypeError("it holds an open file")  # cloudpickle would swap it for a StringIO
        for module, name in _GENERATORS.items():
            if value is getattr(sys.modules.get(module), "__dict__", {}).get(name):
                return _global, (module, name)
        if isinstance(value, types.ModuleType):
            self.modules.append(value)
        elif isinstance(value, type | types.FunctionType) and value.__module__ in sys.modules:
            self.modules.append(sys.modules[value.__module__])
        elif hasattr(getattr(kind, "__getstate__", None), "__code__"):
            self.with_own_state.append(value)
        for reduce in (reduce_watched, numpy.reduce, pandas.reduce, jax.reduce):
            if own := reduce(value):
                return own
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and not is_definition and _answers_any_name(kind):
            parts = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return *parts, *[None] * (5 - len(parts)), _set_attributes
        if isinstance(value, type) and reduced is not NotImplemented:
            for part in reduced[1]:
                if isinstance(part, dict) and "__module__" in part:
                    part["__qualname__"] = value.__qualname__  # which cloudpickle cuts short
                    if "__slots__" in vars(value):  # or the copy would have a __dict__ instead
                        part["__slots__"] = vars(value)["__slots__"]
        return reduced

    def _name_for_pickle(self, definition: Any) -> str | None:
        """Returns the variable through which a pickle would find a class or a function."""
        name, *inner = definition.__qualname__.split(".")
        found = self._namespace.get(name)
        for each in inner:
            found = vars(found).get(each) if isinstance(found, type) else None
        return name if found is definition else None

    def globals_used(self, since: int) -> set[str]:
        used = {n for f in self.functions[since:] for n in references.names_in(f.__code__)}
        return used | self.own_names

    def sources(self) -> dict[str, tuple[int | None, list[str]]]:
        """Returns each file's cell and text, so that tracebacks and reports can quote functions."""
        files = {function.__code__.co_filename for function in self.functions}
        return {file: (sources.cell_of(file), linecache.getlines(file)) for file in files}


def _table(memo: dict[int, Any], arrays: Sequence[Any]) -> dict[int, Any]:
    table = {key: value for key, value in memo.items() if type(value) not in ATOMS}
    return table | {~position: array for position, array in enumerate(arrays)}


def _answers_any_name(kind: Any) -> bool:
    """Whether its `__getattr__` would be asked for the `__setstate__` that it does not have."""
    is_plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    has_hooks = hasattr(kind, "__setstate__") or kind in copyreg.dispatch_table
    return hasattr(kind, "__getattr__") and is_plain and not has_hooks


def _set_attributes(value: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, field in slots.items():
        object.__setattr__(value, name, field)


def _global(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _can_be_mapped_again(value: Any) -> bool:
    """Returns whether it is a whole `numpy.memmap` that the other side may map for itself.

    The worker may not write to the notebook's, so the writable ones are copied.
    """
    if type(value).__name__ != "memmap" or not isinstance(getattr(value, "base", 0), mmap.mmap):
        return False
    return bool(value.filename) and (value.mode == "r" or (session.isolated and value.mode != "c"))


def _map(*arguments: Any) -> object:
    return importlib.import_module("numpy").memmap(*arguments)


class Unpacker(pickle.Unpickler):
    """The unpickler for what a Packer wrote."""

    def __init__(
        self,
        data: bytes,
        namespace: dict[str, Any],
        arrays: Sequence[Any],
        known: Mapping[int, Any],
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._namespace = namespace
        self._tables: dict[str, Any] = {_ARRAY: arrays, _KNOWN: known}

    def persistent_load(self, token: str) -> object:
        return self._namespace if token == _NAMESPACE else self._tables[token[0]][int(token[1:])]

    def objects(self) -> dict[int, Any]:
        return _table(self.memo.copy(), self._tables[_ARRAY])


class Known:
    """Holds the worker's objects that have a counterpart in the notebook."""

    def __init__(self, namespace: dict[str, Any], objects: dict[int, Any]) -> None:
        self._namespace = namespace
        self.objects = objects
        self.keys = {id(value): key for key, value in objects.items()}
        self.trial_copies: list[object] = []  # kept until their finalizers are muted

    def fingerprint(self, value: object) -> bytes | None:
        """Returns a hash of all of a value that is not known, or None if it cannot be pickled."""
        packer = Packer(self._namespace, self.keys)
        packer.fast = True  # so that it does not matter which strings are the same object
        try:
            packer.dump(value)
        except Exception:
            return None
        digest = hashlib.blake2b(packer.data())
        for layout in packer.layouts:
            low, high = layout.extent()
            on_host = (ctypes.c_char * (high - low)).from_address(low)
            digest.update(repr(layout.shape).encode())
            digest.update(on_host if layout.gpu is None else os.urandom(16))
        return digest.digest()

    def parts(self, value: Any) -> list[Any]:
        """Returns a value's parts as `__reduce__` does: a maker, its arguments, a state, items."""
        packer = Packer(self._namespace)
        reduced = packer.reducer_override(value)
        if reduced is NotImplemented:
            reducer = packer.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        parts = [reduced] if isinstance(reduced, str) else list(reduced)
        parts[3:5] = [items and list(items) for items in parts[3:5]]
        return parts

    def fingerprints_of_parts(self, value: Any) -> tuple[bytes | None, bytes | None]:
        """Returns a fingerprint of all of a value but its state, and one of that state."""
        try:
            parts = self.parts(value)
        except Exception:
            return None, None
        return self.fingerprint([*parts[:2], *parts[3:]]), self.fingerprint(parts[2:3])


def why_not(
    value: object, namespace: dict[str, Any], known: Known | None = None, dead: Collection[int] = ()
) -> str | None:
    """Returns what keeps the value from travelling, or None. In the worker, it unpickles it too."""
    packer = Packer(namespace, known.keys if known else None)
    try:
        packer.dump(value)
        if known is not None:
            unpacker = Unpacker(packer.data(), namespace, packer.arrays, known.objects)
            unpacker.load()
            known.trial_copies += unpacker.objects().values()
    except Exception as error:
        return reason(error)
    if any(layout.gpu in dead for layout in packer.layouts):
        return "it has no GPU to return to, since the notebook's CUDA has died"
    return None


def reason(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
