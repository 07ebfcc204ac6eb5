"""Pickles variables without their arrays' bytes, and functions without their globals."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from ..core.stream import Stream
from ..libraries import recognise
from ..runtime import mentions, streams
from .layouts import Layout, layout_of

_NAMESPACE = "namespace"
_FUNCTION_STATE = (
    "__defaults__ __kwdefaults__ __dict__ __annotations__ __doc__ __qualname__ __module__"
)
_CACHED = type(functools.cache(len))


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """`known` gives, by id, the position of each object that the other side has already."""

    def __init__(self, namespace: dict[str, Any], known: Mapping[int, int] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._namespace = namespace
        self._known = known or {}
        self._positions: dict[int, int] = {}
        self.arrays: list[Any] = []
        self.layouts: list[Layout] = []
        self.definitions: list[object] = []  # functions, classes and kernels
        self.modules: list[types.ModuleType] = []
        self.functions: list[types.FunctionType] = []  # those whose globals are the namespace

    def data(self) -> bytes:
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> object:
        if value is self._namespace:
            return _NAMESPACE
        if id(value) in self._known:
            return "known", self._known[id(value)]
        if id(value) not in self._positions:
            if (layout := layout_of(value)) is None:
                return None
            self._positions[id(value)] = len(self.arrays)
            self.arrays.append(value)
            self.layouts.append(layout)
        return "array", self._positions[id(value)]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType and value.__globals__ is self._namespace:
            self.definitions.append(value)
            self.functions.append(value)
            return _reduce_function(value)
        if kind is _CACHED and value.__module__ == "__main__":
            self.definitions.append(value)
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is Stream and value in streams.called(value.name):
            return streams.stream, (value.name, value.device)
        if _is_a_handle(value):
            raise TypeError(f"a {kind.__name__} is a handle that only this process can use")
        if isinstance(value, types.ModuleType):
            self.modules.append(value)
        elif recognise.is_raw_kernel(value) or (isinstance(value, type) and _is_notebooks(value)):
            self.definitions.append(value)
        return super().reducer_override(value)

    def globals_used(self, since: int) -> set[str]:
        return {n for f in self.functions[since:] for n in mentions.names_in(f.__code__)}

    def sources(self) -> dict[str, list[str]]:
        """So that tracebacks and reports can quote the functions."""
        files = {function.__code__.co_filename for function in self.functions}
        return {file: linecache.getlines(file) for file in files}


def _is_notebooks(kind: type) -> bool:
    return kind.__module__ == "__main__"


def _is_a_handle(value: object) -> bool:
    """Some of these would pickle, and then use or destroy an address that means nothing."""
    kind = type(value)
    of_cupy = str(kind.__module__).startswith(("cupy.cuda.stream", "cupy.cuda.memory"))
    return recognise.is_stream(value) or (of_cupy and not isinstance(value, BaseException))


def _reduce_function(function: types.FunctionType) -> tuple[Any, ...]:
    """The other side's copy gets that side's namespace, so that it sees what the cell assigns."""
    contents = {}
    for position, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # still empty
            contents[position] = cell.cell_contents
    state = {name: getattr(function, name) for name in _FUNCTION_STATE.split()}
    shell = function.__code__, function.__globals__, function.__name__
    return _new_function, shell, (state, contents), None, None, _fill_function


def _new_function(code: types.CodeType, namespace: dict[str, Any], name: str) -> object:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, namespace, name, None, cells)


def _fill_function(function: Any, saved: tuple[dict[str, Any], dict[int, object]]) -> None:
    state, contents = saved
    for name, value in state.items():
        setattr(function, name, value)
    for position, value in contents.items():
        function.__closure__[position].cell_contents = value


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


class Unpacker(pickle.Unpickler):
    def __init__(
        self, data: bytes, namespace: dict[str, Any], arrays: Sequence[Any], known: Sequence[Any]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._namespace = namespace
        self._tables = {"array": arrays, "known": known}

    def persistent_load(self, token: Any) -> object:
        return self._namespace if token == _NAMESPACE else self._tables[token[0]][token[1]]


def why_not(value: object, namespace: dict[str, Any], known: Mapping[int, int]) -> str | None:
    """What keeps the value from travelling, if anything."""
    try:
        Packer(namespace, known).dump(value)
    except Exception as error:
        return reason(error)
    return None


def reason(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
