"""CuPy 13.6 and 14. Its device is the driver's current context, and its streams are its own."""

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...core import codes
from .. import error_text
from ..arrays import Buffer, Extent, Layout, PoolUse
from ..hook_points import Launch, Target, Unwatched, Watch
from ..library import Adapter, Bind, Errors, Library, Memory, Mistake, Transfer, Watching, lineage
from . import allocations, extents, kernels, redzones
from .adapter import CuPyAdapter

_HANDLES = tuple(f"cupy.cuda.{name}" for name in ("stream", "memory", "function", "graph"))
_MOST_COMPILE_ERRORS = 5
_COMPILE_ERROR = r"(?m)^(.*?)\((\d+)\): (?:catastrophic )?error[^:\n]*: (.*)$"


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


class CuPyWatching(Watching):
    """How CuPy's calls are watched and checked."""

    def intercept(self, module: Any, watch: Watch) -> None:
        kernels.intercept(module, watch)

    def locate(self, function: Any, keywords: dict[str, Any]) -> Target | None:
        if not is_raw_kernel(function):
            return None
        return kernels.locate(function.name, keywords.get("stream"))

    def describe(self, function: Any, args: Any, keywords: dict[str, Any]) -> Launch | None:
        from . import launches

        return launches.describe_raw((function, *args), keywords)

    def follow_checks(self, module: Any, on: bool) -> None:
        if hasattr(module, "RawKernel"):  # it may still be in the middle of its import
            if redzones.turn(module, on):
                allocations.forget_older_arrays()
            if on:
                kernels.name_unwatched()

    def unwatched(self, module: Any) -> Unwatched | None:
        return Unwatched(["a CuPy operation", "a CuPy kernel made before gpumagic was loaded"])

    def extent(self, value: Any) -> Extent | None:
        return extents.extent_of(value)

    def kernel_name(self, function: Any) -> str | None:
        return str(function.name) if is_raw_kernel(function) else None


class CuPyErrors(Errors):
    """How CuPy's errors are recognised."""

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
                notes.append(f"{text}\n    line {line} | {source[int(line) - 1].strip()}")
            else:
                notes.append(f"{text}, in {file}, line {line}")
        return notes[:_MOST_COMPILE_ERRORS]

    def mistake(self, error: Any) -> Mistake | None:
        return error_text.too_much_shared(error)


class CuPyMemory(Memory):
    """How CuPy holds GPU memory."""

    def limit_reached(self, error: Any) -> str | None:
        is_limited = "limit set to" in str(error)
        return "CuPy's pool has a limit: raise it with its set_limit()" if is_limited else None

    def is_gpu_array(self, value: Any) -> bool | None:
        return bool(lineage(value) & {"cupy._ndarray_base", "cupy.MemoryPointer"}) or None

    def buffer(self, array: Any) -> Buffer | None:
        if "cupy._ndarray_base" in lineage(array):
            array = sys.modules["cupy._core.core"]._ndarray_base.data.__get__(array)
        memory = array.mem if "cupy.MemoryPointer" in lineage(array) else None
        if redzones.has_redzones(memory):  # under --check, the middle of a larger block
            memory = vars(memory)["block"].mem
        return None if memory is None else Buffer(memory.device_id, memory.ptr, memory.size)

    def pool_use(self, index: int) -> PoolUse | None:
        pools = _pools()
        return PoolUse(sum(p.used_bytes() for p in pools), sum(p.free_bytes() for p in pools))

    def allocations(self, index: int) -> list[range]:
        return allocations.on_gpu(index)

    def may_have_run_out_on(self, index: int, error: Any) -> bool:
        # The error names no GPU, but it gives the size of the pool that failed.
        return any(f"so far: {pool.total_bytes():,} bytes" in str(error) for pool in _pools())

    def has_emptied_cache(self, error: Any) -> bool:
        return "cupy.OutOfMemoryError" in lineage(error) and len(_pools()) == 1

    def release(self, index: int) -> None:
        if plans := sys.modules.get("cupy.fft._cache"):
            plans.get_plan_cache().clear()  # FFT plans keep work areas in the pool
        for pool in _pools():
            pool.free_all_blocks()


class CuPyTransfer(Transfer):
    """How CuPy's arrays and state travel to the isolated worker."""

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


class CuPy(Library):
    """What is known about CuPy."""

    name, module, packages = "CuPy", "cupy", kernels.PACKAGES
    streams = ("cupy._BaseStream",)
    tools = ("Kernel", "cupy.RawModule", "cupy.Function", "cupy.ufunc", "cupy.Device")

    watching = CuPyWatching()
    errors = CuPyErrors()
    memory = CuPyMemory()
    transfer = CuPyTransfer()

    def adapt(self, module: Any, wake: Callable[[Adapter], None], bind: Bind) -> None:
        wake(CuPyAdapter(module, bind))

    def stream_handle(self, stream: Any) -> int | None:
        return getattr(stream, "ptr", None)

    def borrows_handle(self, stream: Any) -> bool:
        return type(stream).__name__ == "ExternalStream"
