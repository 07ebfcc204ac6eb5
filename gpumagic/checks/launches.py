"""The checks of a kernel's launch: its sizes, and a CuPy RawKernel's arguments."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backends.cuda import contexts, driver
from ..core.device import Device
from ..core.errors import LaunchError
from ..libraries.seams import Launch
from . import arguments, compiled, signature
from .arguments import Problem


class _DeviceLimits(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    threads: int
    shared_bytes: int  # with the opt-in


def problem(launch: Launch, device: Device) -> Problem | None:
    """Why the launch would fail, or compute wrong numbers.

    `device` must be current. The first check compiles the kernel, as its launch would.
    """
    if launch.sizes is None:
        return None
    (grid, block, shared), limits = launch.sizes, _device_limits(device.ordinal)
    if launch.raw is None:  # the others take plain numbers too
        grid, block = (size if isinstance(size, tuple) else (size,) for size in (grid, block))
    return (
        _shape_problem("grid", grid, limits.grid, device)
        or _shape_problem("block", block, limits.block, device)
        or _threads_problem(launch, block, device)
        or _shared_memory_problem(launch, shared, device)
        or (_arguments_problem(launch.raw, launch.values, device) if launch.raw else None)
    )


def refuse_if_wrong(launch: Launch, device: Device) -> None:
    if found := problem(launch, device):
        error = LaunchError(f"{launch.name} was not launched: {found.what}", device=device)
        error.notes.append(f"help: {found.fix}")
        raise error


def parameter_names(launch: Launch) -> Sequence[str]:
    if (kernel := launch.raw) is None or kernel.code is None:
        return launch.names()
    return [str(each) for each in signature.read(kernel.code, kernel.name, kernel.options) or ()]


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


def _attribute(function: int, device: Device, name: str) -> int:
    key = getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    with contexts.bound(device.ordinal):  # a new thread has no context yet
        return int(driver.call("cuFuncGetAttribute", key, function))


# Bounded, because a RawKernel takes no weak reference. Each device has its own compiled copy.
@functools.lru_cache(maxsize=1024)
def _raw_attribute(kernel: Any, device: Device, name: str) -> int:
    return _attribute(kernel.kernel.ptr, device, name)


def _fixed_attribute(launch: Launch, device: Device, name: str, unknown: int) -> int:
    if launch.raw is not None:
        return _raw_attribute(launch.raw, device, name)
    return launch.limits().get(name, unknown)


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
            return Problem(f"{what}, but {device} allows at most {limit}", fix[word], is_limit=True)
    return None


def _threads_problem(launch: Launch, block: tuple[Any, ...], device: Device) -> Problem | None:
    threads = math.prod(int(n) or 1 for n in block[:3] if isinstance(n, numbers.Integral))
    most = _device_limits(device.ordinal).threads
    if threads > most:
        return Problem(
            f"the block has {threads:,} threads, but {device} allows at most {most:,}",
            f"Use a block whose sizes multiply to {most} or less, and more blocks.",
            is_limit=True,
        )
    most = _fixed_attribute(launch, device, "MAX_THREADS_PER_BLOCK", most)
    if threads > most:
        return Problem(
            f"the block has {threads:,} threads, but this kernel allows at most {most}",
            f"Use {most} threads or fewer. Its registers or __launch_bounds__ set that limit.",
            is_limit=True,
        )
    return None


def _shared_memory_problem(launch: Launch, size: Any, device: Device) -> Problem | None:
    if not isinstance(size, numbers.Real) or not size or not math.isfinite(size):
        return None
    dynamic = int(float(size))
    if dynamic < 0:
        return Problem(f"shared_mem is {size}", "Give a number of bytes from 0 up.")
    static = _fixed_attribute(launch, device, "SHARED_SIZE_BYTES", 0)
    most = _device_limits(device.ordinal).shared_bytes
    if static + dynamic > most:
        besides = f" on top of {static} static bytes" if static else ""
        return Problem(
            f"shared_mem is {dynamic} bytes{besides}, but {device} allows {most} for a block",
            f"Use a shared_mem of {most - static} or less.",
            is_limit=True,
        )
    if launch.raw is None:
        return None
    # Never cached: the user can change it between launches.
    allowed = _attribute(launch.raw.kernel.ptr, device, "MAX_DYNAMIC_SHARED_SIZE_BYTES")
    if dynamic > allowed:
        return Problem(
            f"shared_mem is {dynamic} bytes, but this kernel is set to allow {allowed}",
            f"Set kernel.max_dynamic_shared_size_bytes = {dynamic} first, on {device}.",
            is_limit=True,
        )
    return None


def _arguments_problem(kernel: Any, values: Any, device: Device) -> Problem | None:
    # One from a cubin or PTX file has no code.
    parameters = signature.read(kernel.code, kernel.name, kernel.options) if kernel.code else None
    if isinstance(values, tuple | list):
        if parameters is None:
            return compiled.problem(kernel, values, device)
        return arguments.problem(parameters, values, device)
    if isinstance(values, numbers.Number) or hasattr(type(values), "__cuda_array_interface__"):
        return Problem(
            "its arguments are not in a tuple", "Write a single argument with a comma, as in (x,)."
        )
    return None
