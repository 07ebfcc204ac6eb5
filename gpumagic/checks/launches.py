"""What launch() checks before it launches a CuPy RawKernel."""

import functools
import math
import numbers
from typing import Any, NamedTuple

from ..backends.cuda import driver
from ..core.device import Device
from ..core.errors import LaunchError
from . import arguments, signature
from .arguments import Problem


class _DeviceLimits(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    threads: int
    shared_bytes: int  # with the opt-in


def check(kernel: Any, device: Device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises LaunchError if `kernel(*args, **kwargs)` would fail or compute wrong numbers.

    `device` must be current. The first check compiles the kernel, as its launch would.
    """
    call = dict(zip(("grid", "block", "args"), args, strict=False)) | kwargs
    if len(args) > 3 or not call.keys() >= {"grid", "block", "args"}:
        return  # CuPy's TypeError says what is missing.
    limits = _device_limits(device.ordinal)
    found = (
        _shape_problem("grid", call["grid"], limits.grid, device)
        or _shape_problem("block", call["block"], limits.block, device)
        or _threads_problem(kernel, call["block"], device)
        or _shared_memory_problem(kernel, call.get("shared_mem", 0), device)
        or _arguments_problem(kernel, call["args"], device)
    )
    if found:
        error = LaunchError(f"{kernel.name} was not launched: {found.what}", device=device)
        error.notes.append(f"help: {found.fix}")
        raise error


@functools.cache
def _device_limits(index: int) -> _DeviceLimits:
    handle = driver.call("cuDeviceGet", index)

    def limit(name: str) -> int:
        key = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_MAX_{name}")
        return int(driver.call("cuDeviceGetAttribute", key, handle))

    return _DeviceLimits(
        grid=tuple(limit(f"GRID_DIM_{axis}") for axis in "XYZ"),
        block=tuple(limit(f"BLOCK_DIM_{axis}") for axis in "XYZ"),
        threads=limit("THREADS_PER_BLOCK"),
        shared_bytes=max(limit("SHARED_MEMORY_PER_BLOCK"), limit("SHARED_MEMORY_PER_BLOCK_OPTIN")),
    )


def _attribute(kernel: Any, name: str) -> int:
    key = getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return int(driver.call("cuFuncGetAttribute", key, kernel.kernel.ptr))


# Bounded, because a RawKernel takes no weak reference. Each device has its own compiled copy.
@functools.lru_cache(maxsize=1024)
def _fixed_attribute(kernel: Any, device: Device, name: str) -> int:
    return _attribute(kernel, name)


def _shape_problem(word: str, shape: Any, most: tuple[int, ...], device: Device) -> Problem | None:
    if not isinstance(shape, tuple) or not shape:
        return Problem(
            f"the {word} is {shape!r}, not a tuple of sizes",
            "Write one to three sizes, as in (256,) or (16, 16).",
        )
    # Sizes that are no plain numbers are left to CuPy: reading a device array would wait.
    if any(isinstance(size, numbers.Real) and float(size) > 1 for size in shape[3:]):
        return Problem(
            f"the {word} has {len(shape)} dimensions, and CuPy would drop all but three",
            "Fold the others into x, y or z.",
        )
    for axis, size, limit in zip("xyz", shape, most, strict=False):
        # CuPy raises any size below 1 to 1. Launches over empty arrays rely on that for 0.
        if not isinstance(size, numbers.Real) or size in (0, 1):
            continue
        what = f"the {word}'s {axis} size is {size}"
        if size < 0:
            return Problem(f"{what}, which CuPy would take as 1", "Give a size from 1 up.")
        if not isinstance(size, numbers.Integral):
            return Problem(f"{what}, not an int", "Divide with //, as in (n + 255) // 256.")
        if int(size) > limit:
            fix = {
                "grid": "Use fewer blocks, and let each thread loop over several elements.",
                "block": "Use a smaller block and more blocks. The grid comes before the block.",
            }
            return Problem(f"{what}, but {device} allows at most {limit}", fix[word])
    return None


def _threads_problem(kernel: Any, block: tuple[Any, ...], device: Device) -> Problem | None:
    threads = math.prod(int(n) or 1 for n in block[:3] if isinstance(n, numbers.Integral))
    most = _device_limits(device.ordinal).threads
    if threads > most:
        return Problem(
            f"the block has {threads} threads, but {device} allows at most {most}",
            f"Use a block whose sizes multiply to {most} or less, and more blocks.",
        )
    most = _fixed_attribute(kernel, device, "MAX_THREADS_PER_BLOCK")
    if threads > most:
        return Problem(
            f"the block has {threads} threads, but this kernel allows at most {most}",
            f"Use {most} threads or fewer. Its registers or __launch_bounds__ set that limit.",
        )
    return None


def _shared_memory_problem(kernel: Any, size: Any, device: Device) -> Problem | None:
    if not isinstance(size, numbers.Real) or not size or not math.isfinite(size):
        return None
    dynamic = int(float(size))
    if dynamic < 0:
        return Problem(f"shared_mem is {size}", "Give a number of bytes from 0 up.")
    static = _fixed_attribute(kernel, device, "SHARED_SIZE_BYTES")
    most = _device_limits(device.ordinal).shared_bytes
    if static + dynamic > most:
        besides = f" on top of {static} static bytes" if static else ""
        return Problem(
            f"shared_mem is {dynamic} bytes{besides}, but {device} allows {most} for a block",
            f"Use a shared_mem of {most - static} or less.",
        )
    # Never cached: the user can change it between launches.
    allowed = _attribute(kernel, "MAX_DYNAMIC_SHARED_SIZE_BYTES")
    if dynamic > allowed:
        return Problem(
            f"shared_mem is {dynamic} bytes, but this kernel is set to allow {allowed}",
            f"Set kernel.max_dynamic_shared_size_bytes = {dynamic} first, on {device}.",
        )
    return None


def _arguments_problem(kernel: Any, values: Any, device: Device) -> Problem | None:
    if kernel.code is None:  # loaded from a cubin or PTX file
        return None
    parameters = signature.read(kernel.code, kernel.name, kernel.options)
    if parameters is None:
        return None
    if isinstance(values, tuple | list):
        return arguments.problem(parameters, values, device)
    if isinstance(values, numbers.Number) or hasattr(type(values), "__cuda_array_interface__"):
        return Problem(
            "its arguments are not in a tuple", "Write a single argument with a comma, as in (x,)."
        )
    return None
