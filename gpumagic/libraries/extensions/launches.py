"""An extension's launch, its kernel and its arrays, from what the shim has recorded."""

import ctypes
import functools
import itertools
import re
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ...core import codes
from ...core.errors import LaunchError
from ...core.symbols import demangled
from ..hook_points import Launch, Problem, Sizes
from ..substitution import Substitution
from .builds import Build

_NAMES = (
    "__cudaLaunchKernel",
    "cudaLaunchKernel",
    "cudaLaunchCooperativeKernel",
    "cudaLaunchKernelExC",
)
ENTRIES = [name + suffix for name in _NAMES for suffix in ("", "_ptsz")]
_PER_THREAD_STREAM = 2
_COOPERATIVE, _ATTRIBUTE_SIZE = 2, 72  # of a launch attribute
_OF_A_LIBRARY = re.compile(r"_ZN(3cub|6thrust|2at|3c10)")


class Record(ctypes.Structure):
    """The shim's `Launch`. It begins as a cudaLaunchConfig_t."""

    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_size_t), ("stream", c_size_t)),
        *(("attributes", c_size_t), ("count", c_uint)),
        *(("kernel", c_void_p), ("arguments", ctypes.POINTER(c_void_p))),
        *((name, c_int) for name in ("entry", "is_stub", "is_made", "status")),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(library: ctypes.CDLL, name: str, *args: Any) -> None:
    if not hasattr(library, name):
        raise LaunchError(f"that needs {name}, of CUDA 12.4 or newer")
    if code := getattr(library, name)(*args):
        raise LaunchError(codes.headline(code), code=code, sticky=code in codes.FATAL)


class Kernel(NamedTuple):
    """One of an extension's kernels, in one context."""

    build: Build
    symbol: str
    module: int
    function: int
    parameter_sizes: tuple[int, ...]


class Kernels:
    """Finds the kernel behind a launch's handle."""

    def __init__(self, build: Build, runtime: ctypes.CDLL) -> None:
        self._build, self._runtime = build, runtime
        self._known: dict[tuple[int, int], Kernel] = {}

    def of(self, record: Record) -> Kernel:
        context, device = c_void_p(), c_int()
        _call(_driver(), "cuCtxGetCurrent", byref(context))
        if not context:  # the runtime binds one at a thread's first launch, and the driver does not
            _call(self._runtime, "cudaGetDevice", byref(device))
            _call(self._runtime, "cudaSetDevice", device)
            _call(_driver(), "cuCtxGetCurrent", byref(context))
        if (key := (record.kernel, context.value or 0)) not in self._known:
            self._known[key] = self._look_up(record)
        return self._known[key]

    def _look_up(self, record: Record) -> Kernel:
        function, module, name = c_void_p(), c_void_p(), ctypes.c_char_p()
        if record.is_stub:
            _call(self._runtime, "cudaGetFuncBySymbol", byref(function), c_void_p(record.kernel))
        else:
            _call(_driver(), "cuKernelGetFunction", byref(function), c_void_p(record.kernel))
        _call(_driver(), "cuFuncGetName", byref(name), function)
        _call(_driver(), "cuFuncGetModule", byref(module), function)
        symbol, sizes = (name.value or b"").decode(), tuple(_parameter_sizes(function))
        return Kernel(self._build, symbol, module.value or 0, function.value or 0, sizes)


def _parameter_sizes(function: c_void_p) -> Iterator[int]:
    offset, size = c_size_t(), c_size_t()
    for index in map(c_size_t, itertools.count()):
        try:
            _call(_driver(), "cuFuncGetParamInfo", function, index, byref(offset), byref(size))
        except LaunchError as error:
            if error.code == codes.INVALID_VALUE:  # there are no more
                return
            raise
        yield size.value


@dataclass
class NativeLaunch(Launch):
    """A launch that the C++ is in the middle of."""

    record: Any = None
    shim: Any = None
    is_raw = True

    @classmethod
    def of(cls, record: Record, kernels: Kernels, shim: ctypes.CDLL) -> Self:
        kernel = kernels.of(record)
        sizes = Sizes(tuple(record.grid), tuple(record.block), record.shared)
        return cls(demangled(kernel.symbol), kernel, (), sizes, record, shim)

    @property
    def stream(self) -> int:
        is_per_thread = ENTRIES[self.record.entry].endswith("_ptsz")
        return self.record.stream or (_PER_THREAD_STREAM if is_per_thread else 0)

    @property
    def is_cooperative(self) -> bool:
        attributes = ctypes.string_at(self.record.attributes, self.record.count * _ATTRIBUTE_SIZE)
        settings = struct.iter_unpack(f"i4xi{_ATTRIBUTE_SIZE - 12}x", attributes)
        is_set = any(key == _COOPERATIVE and value for key, value in settings)
        return is_set or "Cooperative" in ENTRIES[self.record.entry]

    def parameters(self) -> Sequence[bytes]:
        places = zip(self.record.arguments, self.kernel.parameter_sizes, strict=False)
        return [ctypes.string_at(*each) for each in places] if self.kernel.parameter_sizes else []

    def function(self) -> int:
        return int(self.kernel.function)

    def misshapen(self) -> Problem | None:
        grid, block = tuple(self.record.grid), tuple(self.record.block)
        if 0 not in grid + block:
            return None
        fix = "Round the number of blocks up, and launch nothing for an empty tensor."
        return Problem(f"its grid is {grid} and its block is {block}", fix, is_limit=True)

    def allowing_shared_memory(self, size: int) -> str:
        key = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        return f"Call cudaFuncSetAttribute({self.name}, {key}, {size})"

    def can_be_substituted(self) -> bool:
        return not self.why_not_substituted()

    def why_not_substituted(self) -> str:
        if _OF_A_LIBRARY.match(self.kernel.symbol):
            return "it is a kernel of CUB, Thrust or PyTorch"
        if sys.modules["torch"].cuda.get_allocator_backend() != "native":
            return "PyTorch is using another allocator than its own, which lists no blocks"
        return ""

    def make(self, original: Callable[[], object], substitution: Substitution) -> object:
        from . import compiled_kernels

        function = substitution.choose(lambda: compiled_kernels.of_launch(self, substitution))
        if function is None:
            return original()
        name = "cuLaunchCooperativeKernel" if self.is_cooperative else "cuLaunchKernel"
        call = _driver()["cuLaunchKernelEx" if "ExC" in ENTRIES[self.record.entry] else name]
        handles = c_void_p(function), c_void_p(self.stream)
        _call(self.shim, "make_with", byref(self.record), call, *handles)
        return None

    def make_original(self) -> None:
        _call(self.shim, "make", byref(self.record))
