"""The check of a kernel's launch: against the limits of the GPU, and by its library's rules."""

import functools
import itertools
import math
import numbers
from typing import Any, NamedTuple

from ..backends.cuda import contexts, detect, driver
from ..core import codes
from ..core.device import Device
from ..core.sizes import MOST_STATIC_SHARED
from ..faults import caught
from ..faults.findings import RefusedLaunch
from ..libraries.hook_points import Kind, Launch, Problem
from .check import Check, Trigger

_MOST_KERNELS = 1024
_FIXES = {
    "grid": "Use fewer blocks, and let each thread loop over several elements.",
    "block": "Use a smaller block and more blocks. The grid comes before the block.",
}


class Limits(Check[Launch]):
    """Refuses a launch that would fail or compute wrong numbers, or else gives a notice of it."""

    kind, triggers = (
        Kind.KERNEL,
        (Trigger.CHECK, Trigger.LAUNCH, Trigger.FIRST, Trigger.REFUSED),
    )

    def prepare(self) -> bool:
        call, name = self.call, self.call.details.name
        if call.trigger is Trigger.LAUNCH and not call.details.is_raw:
            return False  # its library has words of its own for a wrong launch
        may_compile = call.trigger in (Trigger.CHECK, Trigger.LAUNCH)
        found = problem(call.details, call.device, may_compile)
        if found is None and call.trigger is Trigger.REFUSED and call.details.sizes:
            found = _static_memory_problem(_Compiled(call.details, call.device))
        if found is None:
            for odd in call.details.oddities(call.device) if call.trigger is Trigger.CHECK else ():
                call.give_notice(odd, "It is launched all the same.")
            return False
        call.findings.append(found)
        if call.trigger in (Trigger.CHECK, Trigger.LAUNCH):
            raise caught.error_of(RefusedLaunch(name, found), call.device)
        if call.trigger is Trigger.FIRST and not found.is_limit:
            call.give_notice(found, "It is launched all the same; --check refuses it.")
        return False


def problem(launch: Launch, device: Device, may_compile: bool = False) -> Problem | None:
    """Returns why the launch would fail, or compute wrong numbers. `device` must be current."""
    if launch.sizes is None:
        return None
    grid, block = (each if isinstance(each, tuple) else (each,) for each in launch.sizes[:2])
    limits, compiled = _device_limits(device.ordinal), _Compiled(launch, device)
    return (
        launch.misshapen()
        or _shape_problem("grid", grid, limits.grid, device)
        or _shape_problem("block", block, limits.block, device)
        or _threads_problem(compiled, block, device)
        or _shared_memory_problem(compiled, launch.sizes.shared, device)
        or launch.misfit(device, compiled.parameter_sizes, may_compile)
    )


class _DeviceLimits(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    threads: int
    shared_bytes: int  # with the opt-in


@functools.cache
def _device_limits(index: int) -> _DeviceLimits:
    def limit(name: str) -> int:
        return driver.device_attribute(index, f"MAX_{name}")

    return _DeviceLimits(
        grid=tuple(limit(f"GRID_DIM_{axis}") for axis in "XYZ"),
        block=tuple(limit(f"BLOCK_DIM_{axis}") for axis in "XYZ"),
        threads=limit("THREADS_PER_BLOCK"),
        shared_bytes=max(limit("SHARED_MEMORY_PER_BLOCK"), limit("SHARED_MEMORY_PER_BLOCK_OPTIN")),
    )


# Bounded, because a kernel may take no weak reference. Each device has its own compiled copy.
@functools.lru_cache(maxsize=_MOST_KERNELS)
def _answers(kernel: object, device: Device) -> dict[str, Any]:
    return {}


class _Compiled:
    """What the driver knows about a launch's kernel."""

    def __init__(self, launch: Launch, device: Device) -> None:
        self.launch, self._device = launch, device

    def attribute(self, name: str, afresh: bool = False) -> int | None:
        if not self.launch.is_raw:
            return self.launch.attribute(name)
        known = _answers(self.launch.kernel, self._device)
        if name not in known or afresh:
            # Compiled first: a library may bind a context only once, and must not count on ours.
            function = self.launch.function()
            with contexts.bound(self._device.ordinal):  # a new thread has no context yet
                known[name] = driver.function_attribute(function, name)
        return int(known[name])

    def parameter_sizes(self) -> list[int] | None:
        known = _answers(self.launch.kernel, self._device)
        if "sizes" not in known and (detect.driver_cuda_version() or 0) >= 12040:
            function, sizes = self.launch.function(), []
            with contexts.bound(self._device.ordinal):
                for position in itertools.count():
                    code, size = driver.attempt("cuFuncGetParamInfo", function, position)
                    if code:
                        break
                    sizes.append(size)
            known["sizes"] = sizes if code == codes.INVALID_VALUE else None
        return known.get("sizes")


def _shape_problem(word: str, shape: Any, most: tuple[int, ...], device: Device) -> Problem | None:
    for axis, size, limit in zip("xyz", shape, most, strict=False):
        # Sizes that are no plain numbers are left to the library: reading an array would wait.
        if isinstance(size, numbers.Integral) and int(size) > limit:
            what = f"the {word}'s {axis} size is {size}, but {device} allows at most {limit}"
            return Problem(what, _FIXES[word], is_limit=True)
    return None


def _threads_problem(compiled: _Compiled, block: Any, device: Device) -> Problem | None:
    threads = math.prod(int(n) or 1 for n in block[:3] if isinstance(n, numbers.Integral))
    most = _device_limits(device.ordinal).threads
    if threads > most:
        return Problem(
            f"the block has {threads:,} threads, but {device} allows at most {most:,}",
            f"Use a block whose sizes multiply to {most} or less, and more blocks.",
            is_limit=True,
        )
    most = compiled.attribute("MAX_THREADS_PER_BLOCK") or most
    if threads > most:
        return Problem(
            f"the block has {threads:,} threads, but this kernel allows at most {most}",
            f"Use {most} threads or fewer. Its registers or __launch_bounds__ set that limit.",
            is_limit=True,
        )
    return None


def _static_memory_problem(compiled: _Compiled) -> Problem | None:
    """Returns a likely reason for a launch that the driver has refused. The assembler allows it."""
    if (size := compiled.attribute("SHARED_SIZE_BYTES") or 0) <= MOST_STATIC_SHARED:
        return None
    return Problem(
        f"it declares {size:,} bytes of shared memory, "
        f"but a block may declare {MOST_STATIC_SHARED:,}",
        "Make its shared arrays smaller, or use dynamic shared memory.",
        is_limit=True,
    )


def _shared_memory_problem(compiled: _Compiled, size: Any, device: Device) -> Problem | None:
    if not isinstance(size, numbers.Real) or not size or not math.isfinite(size):
        return None
    dynamic = int(float(size))
    if dynamic < 0:
        return Problem(f"shared_mem is {size}", "Give a number of bytes from 0 up.")
    static = compiled.attribute("SHARED_SIZE_BYTES") or 0
    most = _device_limits(device.ordinal).shared_bytes
    if static + dynamic > most:
        besides = f" on top of {static} static bytes" if static else ""
        return Problem(
            f"shared_mem is {dynamic} bytes{besides}, but {device} allows {most} for a block",
            f"Use a shared_mem of {most - static} or less.",
            is_limit=True,
        )
    allowed = compiled.attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
    if allowed is not None and dynamic > allowed:  # the user may have raised it since
        allowed = compiled.attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", afresh=True)
    if allowed is not None and dynamic > allowed:
        return Problem(
            f"shared_mem is {dynamic} bytes, but this kernel is set to allow {allowed}",
            f"{compiled.launch.allowing_shared_memory(dynamic)} first, on {device}.",
            is_limit=True,
        )
    return None
