"""The launches of CuPy's kinds of kernel, and the sizes that CuPy would change in silence."""

import inspect
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.device import Device
from ...core.symbols import demangled
from .. import signature
from ..allocations import Allocations
from ..hook_points import Arguments, Keywords, Launch, Problem, Sizes
from ..substitution import CompiledKernel, Substitution
from . import arguments, parameter_sizes


class _Sized(Launch):
    """A launch whose grid and block the user gives."""

    def misshapen(self) -> Problem | None:
        assert self.sizes is not None
        return _shape_problem("grid", self.sizes.grid) or _shape_problem("block", self.sizes.block)


@dataclass
class RawLaunch(_Sized):
    """The launch of a RawKernel, whose arguments CuPy never compares with its signature."""

    keywords: Keywords = field(default_factory=dict)  # such as `stream`
    is_raw = True

    def parameters(self, may_compile: bool = False) -> Sequence[signature.Parameter] | None:
        """Returns the kernel's parameters, from the cheapest source that is certain of them."""
        kernel, name = self.kernel, self.kernel.name
        code = kernel.code or ""  # one from a cubin or PTX file has none
        if name.startswith("_Z"):
            return signature.of_symbol(name, code, demangled(name))
        found = signature.read(code, name, kernel.options)
        if found is None and code and may_compile:
            from . import compiled_kernels

            return signature.of_symbol(compiled_kernels.symbol_with_types(kernel), code, name)
        return found

    def names(self) -> Sequence[str]:
        return [str(each) for each in self.parameters() or ()]

    def function(self) -> int:
        return int(self.kernel.kernel.ptr)

    def misfit(
        self, device: Device, compiled: Callable[[], Sequence[int] | None], may_compile: bool
    ) -> Problem | None:
        values = self.values
        if isinstance(values, tuple | list):
            if (parameters := self.parameters(may_compile)) is not None:
                found = arguments.problem(parameters, values, device)
                if found or all(each.stars or each.type.kind != "V" for each in parameters):
                    return found
            sizes = compiled()
            return None if sizes is None else parameter_sizes.problem(sizes, values)
        if isinstance(values, numbers.Number) or hasattr(type(values), "__cuda_array_interface__"):
            fix = "Write a single argument with a comma, as in (x,)."
            return Problem("its arguments are not in a tuple", fix)
        return None

    def oddities(self, device: Device) -> list[Problem]:
        return [
            Problem(
                f"argument {position} is a transposed view, which the kernel sees in memory order",
                "If it expects rows, pass cupy.ascontiguousarray() of it.",
            )
            for position, value in enumerate(self.values if self.can_be_substituted() else (), 1)
            if isinstance(value, sys.modules["cupy"].ndarray) and _is_transposed(value)
        ]

    def can_be_substituted(self) -> bool:
        return isinstance(self.values, tuple | list)

    def make(self, original: Callable[[], object], substitution: Substitution) -> object:
        from . import compiled_kernels

        assert self.sizes is not None
        sizes, kernel = self.sizes, self.kernel
        known = Allocations(substitution)
        instrumented = substitution.choose(
            lambda: compiled_kernels.of_raw(
                kernel, sizes, self.values, self.parameters(True), known
            )
        )
        if instrumented is None:
            return original()
        cooperative = kernel.enable_cooperative_groups
        return instrumented(
            *sizes[:2], self.values, enable_cooperative_groups=cooperative, **self.keywords
        )


@dataclass
class GeneratedLaunch(Launch):
    """The launch of an ElementwiseKernel or a ReductionKernel."""

    block_size: int = 128  # CuPy's default

    def why_not_substituted(self) -> str:
        return "it has no raw argument, so CuPy itself computes its indices"

    def can_be_substituted(self) -> bool:
        return hasattr(self.kernel, "operation") and any(each.raw for each in self.kernel.params)

    def compiled(self, function: Any, types: tuple[Any, ...]) -> CompiledKernel:
        from . import compiled_kernels

        return compiled_kernels.of_elementwise(
            self.kernel, function, types, self.values, self.block_size
        )

    def names(self) -> Sequence[str]:
        return [each.name for each in self.kernel.in_params + self.kernel.out_params]


class JitLaunch(_Sized):
    """The launch of a cupyx.jit kernel."""

    def names(self) -> Sequence[str]:
        return inspect.getfullargspec(self.kernel._func).args


def describe_raw(args: Arguments, kwargs: Keywords) -> Launch | None:
    """Returns the launch, or None for a call that CuPy's TypeError will answer."""
    kernel, call = args[0], dict(zip(("grid", "block", "args"), args[1:], strict=False)) | kwargs
    if len(args) > 4 or not call.keys() >= {"grid", "block", "args"}:
        return None
    sizes = Sizes(call["grid"], call["block"], call.get("shared_mem", 0))
    keywords = {key: call[key] for key in call.keys() - {"grid", "block", "args"}}
    return RawLaunch(demangled(kernel.name), kernel, call["args"], sizes, keywords)


def describe_generated(args: Arguments, kwargs: Keywords) -> Launch:
    return GeneratedLaunch(
        args[0].name, args[0], args[1:], block_size=kwargs.get("block_size", 128)
    )


def describe_jit(args: Arguments, kwargs: Keywords) -> Launch | None:
    call = dict(zip(("grid", "block", "args", "shared_mem"), args[1:], strict=False)) | kwargs
    if not call.keys() >= {"grid", "block", "args"}:
        return None
    grid, block = (n if isinstance(n, tuple) else (n,) for n in (call["grid"], call["block"]))
    sizes = Sizes(grid, block, call.get("shared_mem", 0))
    return JitLaunch(args[0]._func.__name__, args[0], call["args"], sizes)


def _is_transposed(array: Any) -> bool:
    axes = zip(array.shape, array.strides, strict=True)
    strides = [abs(stride) for length, stride in axes if length > 1 and stride]
    return strides != sorted(strides, reverse=True)


def _shape_problem(word: str, shape: Any) -> Problem | None:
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
    for axis, size in zip("xyz", shape, strict=False):
        # CuPy raises any size below 1 to 1. Launches over empty arrays rely on that for 0.
        if not isinstance(size, numbers.Real) or size in (0, 1):
            continue
        what = f"the {word}'s {axis} size is {size}"
        if size < 0:
            return Problem(f"{what}, which CuPy would take as 1", "Give a size from 1 up.")
        if not isinstance(size, numbers.Integral):
            return Problem(f"{what}, not an int", "Divide with //, as in (n + 255) // 256.")
    return None
