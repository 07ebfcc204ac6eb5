"""Pickles of variables, without their arrays' bytes."""

import importlib
import io
import linecache
import marshal
import mmap
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from ..core.stream import Stream
from ..libraries import recognise
from ..libraries.arrays import Layout
from ..libraries.cupy import is_raw_kernel
from ..libraries.cupy_kernels import reduce_watched
from ..marks import stacks
from ..runtime import references, streams
from ..session import session
from . import functions
from .layouts import layout_of

_NAMESPACE, _KNOWN, _ARRAY = "n", "k", "a"


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler. `known` gives, by id, the position of each object that the other side has."""

    def __init__(self, namespace: dict[str, Any], known: Mapping[int, int] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._namespace = namespace
        self._known = known or {}
        self._positions: dict[int, int] = {}
        self._cells: dict[int, functions.EmptyCell] = {}
        self.watched: dict[int, str] = {}  # by id; the names of those that are met go to `met`
        self.met: list[str] = []
        self.arrays: list[Any] = []
        self.layouts: list[Layout] = []
        self.definitions: list[object] = []  # functions, classes and kernels
        self.modules: list[types.ModuleType] = []
        self.functions: list[types.FunctionType] = []  # those whose globals are the namespace

    def data(self) -> bytes:
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> str | None:
        """Text, since the items of a tuple would be looked up in their turn."""
        key = id(value)
        if value is self._namespace:
            return _NAMESPACE
        if key in self._known:
            return f"{_KNOWN}{self._known[key]}"
        if key not in self._positions:
            if (layout := layout_of(value)) is None or _can_be_mapped_again(value):
                if key in self.watched:
                    self.met.append(self.watched.pop(key))
                return None
            self._positions[key] = len(self.arrays)
            self.arrays.append(value)
            self.layouts.append(layout)
        return f"{_ARRAY}{self._positions[key]}"

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType and value.__globals__ is self._namespace:
            self.definitions.append(value)
            self.functions.append(value)
            return functions.reduce(value, self._cells)
        if kind is types.CodeType:  # cloudpickle drops its file's name, which reports need
            return marshal.loads, (marshal.dumps(value, 2),)  # 2: the same bytes every time
        if kind is functions.CACHED and value.__module__ == "__main__":
            self.definitions.append(value)
            return functions.reduce_cached(value)
        if kind is Stream and value in streams.called(value.name):
            return streams.stream, (value.name, value.device)
        if _can_be_mapped_again(value):
            mode, order = value.mode.replace("w", "r"), "C" if value.flags.c_contiguous else "F"
            return _map, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        if recognise.is_stream(value) or recognise.of(value).is_handle(value):
            raise TypeError(f"a {kind.__name__} holds a handle that only one process can use")
        if isinstance(value, types.ModuleType):
            self.modules.append(value)
        elif is_raw_kernel(value) or (isinstance(value, type) and _is_notebooks(value)):
            self.definitions.append(value)
        return reduce_watched(value) or super().reducer_override(value)

    def globals_used(self, since: int) -> set[str]:
        return {n for f in self.functions[since:] for n in references.names_in(f.__code__)}

    def sources(self) -> dict[str, tuple[int | None, list[str]]]:
        """Each file's cell and text, so that tracebacks and reports can quote the functions."""
        files = {function.__code__.co_filename for function in self.functions}
        return {file: (stacks.cell_of(file), linecache.getlines(file)) for file in files}


def _is_notebooks(kind: type) -> bool:
    return kind.__module__ == "__main__"


def _can_be_mapped_again(value: Any) -> bool:
    """A whole `numpy.memmap`. The worker may not write to the notebook's, so those are copied."""
    if type(value).__name__ != "memmap" or not isinstance(getattr(value, "base", 0), mmap.mmap):
        return False
    return bool(value.filename) and (value.mode == "r" or (session.isolated and value.mode != "c"))


def _map(*arguments: Any) -> object:
    return importlib.import_module("numpy").memmap(*arguments)


class Unpacker(pickle.Unpickler):
    """The unpickler for what a Packer wrote."""

    def __init__(
        self, data: bytes, namespace: dict[str, Any], arrays: Sequence[Any], known: Sequence[Any]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._namespace = namespace
        self._tables = {_ARRAY: arrays, _KNOWN: known}

    def persistent_load(self, token: str) -> object:
        return self._namespace if token == _NAMESPACE else self._tables[token[0]][int(token[1:])]


def why_not(
    value: object,
    namespace: dict[str, Any],
    known: Mapping[int, int] | None = None,
    objects: Sequence[Any] | None = None,
) -> str | None:
    """What keeps the value from travelling. With the known `objects`, it is unpickled too."""
    packer = Packer(namespace, known)
    try:
        packer.dump(value)
        if objects is not None:
            Unpacker(packer.data(), namespace, packer.arrays, objects).load()
    except Exception as error:
        return reason(error)
    return None


def reason(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
