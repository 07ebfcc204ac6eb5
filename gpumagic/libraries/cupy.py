"""CuPy 13.6 and 14. Its device is the driver's current context, and its streams are its own."""

import collections
import importlib
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..core import codes
from ..core.device import Device, DeviceType
from ..core.stream import Stream
from ..core.undo import call_once
from . import cupy_kernels, error_text
from .arrays import Buffer, Layout, PoolUse
from .library import Adapter, Bind, Library, lineage
from .seams import Launch, Target, Watch

_HANDLES = tuple(f"cupy.cuda.{name}" for name in ("stream", "memory", "function", "graph"))
_MOST_COMPILE_ERRORS = 5
_COMPILE_ERROR = r"(?m)^(.*?)\((\d+)\): (?:catastrophic )?error[^:\n]*: (.*)$"


class _Entry:
    """A stream on CuPy's `with` stack. It goes on and comes off once, whatever interrupts."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._entered: list[object] = []
        self._left: list[object] = []

    def enter(self) -> None:
        call_once(self._entered, self._stream.__enter__)

    def leave(self) -> None:
        if self._entered:
            call_once(self._left, self._stream.__exit__, None, None, None)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stacks: dict[int, list[_Entry]] = collections.defaultdict(list)  # by GPU


class _Adapter:
    name = "CuPy"

    def __init__(self, cupy: Any, bind: Bind) -> None:
        self._cuda = cupy.cuda
        self._bind = bind
        self._entered = _Entered()

    def get_device(self) -> int:
        return int(self._cuda.runtime.getDevice())

    def follow_device(self, index: int) -> None:
        """Calls no cudaSetDevice, which the runtime would remember after the context has gone."""

    def restore_device(self, index: int) -> None:
        self._cuda.runtime.setDevice(index)

    def get_stream(self, index: int) -> tuple[int, object]:
        stream = self._cuda.get_current_stream(index)
        return stream.ptr, stream

    def set_stream(self, stream: Stream) -> None:
        index = stream.device.ordinal
        if self._cuda.get_current_stream(index).ptr == stream.handle:
            return
        # Entered, not just used: a `with` in the body returns to the top of CuPy's stack.
        entry = _Entry(self._wrap(stream))
        self._entered.stacks[index].append(entry)
        entry.enter()

    def _wrap(self, stream: Stream) -> Any:
        if isinstance(stream.owner, self._cuda.Stream):
            return stream.owner
        if stream.handle == 0:
            return self._cuda.Stream.null
        if hasattr(self._cuda.Stream, "from_external"):
            return self._cuda.Stream.from_external(stream)
        return self._cuda.ExternalStream(stream.handle, stream.device.ordinal)

    def save_stream(self, index: int) -> Any:
        return len(self._entered.stacks[index]), self._cuda.get_current_stream(index)

    def restore_stream(self, index: int, saved: Any) -> None:
        depth, stream = saved or (0, self._default())
        stack = self._entered.stacks[index]
        while len(stack) > depth:
            with self._bind(index):
                stack[-1].leave()
                stack.pop()
        if self._cuda.get_current_stream(index) is not stream:
            with self._bind(index):
                stream.use()

    def _default(self) -> Any:
        from cupy_backends.cuda import stream  # loaded with CuPy

        per_thread = stream.get_default_stream_ptr() == self._cuda.Stream.ptds.ptr
        return self._cuda.Stream.ptds if per_thread else self._cuda.Stream.null


def is_raw_kernel(value: object) -> bool:
    return type(value).__name__ == "RawKernel" and "cupy.RawKernel" in lineage(value)


def _pools() -> list[Any]:
    cupy = sys.modules.get("cupy")
    if cupy is None or not hasattr(cupy, "get_default_memory_pool"):
        return []
    default = cupy.get_default_memory_pool()
    chosen = getattr(cupy.cuda.get_allocator(), "__self__", None)  # the pool of a bound `malloc`
    is_another_pool = chosen is not default and hasattr(chosen, "used_bytes")
    return [default, chosen] if is_another_pool else [default]


class CuPy(Library):
    """What is known about CuPy."""

    name, module, packages = "CuPy", "cupy", cupy_kernels.PACKAGES
    streams = ("cupy._BaseStream",)
    tools = ("Kernel", "cupy.RawModule", "cupy.Function", "cupy.ufunc", "cupy.Device")

    def adapt(self, module: Any, wake: Callable[[Adapter], None], bind: Bind) -> None:
        wake(_Adapter(module, bind))

    def intercept(self, module: Any, watch: Watch) -> None:
        cupy_kernels.intercept(module, watch)

    def locate(self, function: Any, keywords: dict[str, Any]) -> Target | None:
        if not is_raw_kernel(function):
            return None
        return cupy_kernels.locate(function.name, keywords.get("stream"))

    def describe(self, function: Any, args: Any, keywords: dict[str, Any]) -> Launch | None:
        return cupy_kernels.describe_raw((function, *args), keywords)

    def device(self, value: Any) -> Device | None:
        return Device(DeviceType.CUDA, value.id) if type(value).__name__ == "Device" else None

    def stream_handle(self, stream: Any) -> int | None:
        return getattr(stream, "ptr", None)

    def borrows_handle(self, stream: Any) -> bool:
        return type(stream).__name__ == "ExternalStream"

    def kernel_name(self, function: Any) -> str | None:
        return str(function.name) if is_raw_kernel(function) else None

    def error_code(self, error: Any) -> int | None:
        kinds = lineage(error)
        if kinds & {"cupy_backends.CUDARuntimeError", "cupy_backends.CUDADriverError"}:
            return int(error.status)
        if "cupy.OutOfMemoryError" in kinds:
            return codes.OUT_OF_MEMORY
        return None if type(error) is RuntimeError else error_text.own_status(error)

    def compile_errors(self, error: Any) -> list[str] | None:
        if "cupy.CompileException" not in lineage(error):
            return None
        source, notes = str(error.source).splitlines(), []
        for file, line, text in re.findall(_COMPILE_ERROR, error.get_message()):
            if file.endswith(".cu") and 0 < int(line) <= len(source):
                notes.append(f"note: {text}\n    line {line} | {source[int(line) - 1].strip()}")
            else:
                notes.append(f"note: {text}, in {file}, line {line}")
        return notes[:_MOST_COMPILE_ERRORS]

    def is_gpu_array(self, value: Any) -> bool | None:
        return bool(lineage(value) & {"cupy._ndarray_base", "cupy.MemoryPointer"}) or None

    def buffer(self, array: Any) -> Buffer | None:
        if "cupy._ndarray_base" in lineage(array):
            array = sys.modules["cupy._core.core"]._ndarray_base.data.__get__(array)
        memory = array.mem if "cupy.MemoryPointer" in lineage(array) else None
        if type(memory).__name__ == "Banded":  # under --check, the middle of a larger block
            memory = vars(memory)["block"].mem
        return None if memory is None else Buffer(memory.device_id, memory.ptr, memory.size)

    def pool_use(self, index: int) -> PoolUse | None:
        pools = _pools()
        return PoolUse(sum(p.used_bytes() for p in pools), sum(p.free_bytes() for p in pools))

    def release(self, index: int) -> None:
        if plans := sys.modules.get("cupy.fft._cache"):
            plans.get_plan_cache().clear()  # FFT plans keep work areas in the pool
        for pool in _pools():
            pool.free_all_blocks()

    def is_handle(self, value: Any) -> bool:
        return str(type(value).__module__).startswith(_HANDLES) and not isinstance(value, Exception)

    def layout(self, array: Any) -> Layout | None:
        if (type(array).__module__, type(array).__name__) != ("cupy", "ndarray"):
            return None
        geometry = array.shape, array.strides, array.dtype, array.itemsize
        return Layout("cupy", array.device.id, array.data.ptr, *geometry)

    def left_behind(self) -> str | None:
        used = getattr(sys.modules.get("cupy.random._generator"), "_random_states", None)
        if not used:
            return None
        used.clear()
        return (
            "CuPy's global generator cannot be read, so this cell neither followed nor moved the "
            "notebook's. To repeat its numbers, call cupy.random.seed() inside the cell."
        )

    def empty(self, size: int, gpu: int | None) -> Any:
        return importlib.import_module("cupy").empty(size, "u1")

    def view(self, layout: Layout, owners: Sequence[Any]) -> Any:
        cupy = importlib.import_module("cupy")
        low, high = layout.extent()
        if low == high:
            return cupy.empty(layout.shape, layout.dtype)
        own = [owner.data.mem for owner in owners if isinstance(owner, cupy.ndarray)]
        memory = next((m for m in own if m.ptr <= low and high <= m.ptr + m.size), None)
        memory = memory or cupy.cuda.UnownedMemory(low, high - low, owners, layout.gpu)
        pointer = cupy.cuda.MemoryPointer(memory, layout.address - memory.ptr)
        return cupy.ndarray(layout.shape, layout.dtype, pointer, layout.strides)
