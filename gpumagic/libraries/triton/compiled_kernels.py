"""Triton's compiled kernels: their PTX and their tensors."""

import ast
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ...ptx import CannotInstrumentError, Pointer
from ..substitution import CompiledKernel, Handles, Program, Spelling
from ..torch.extents import extent_of
from .arguments import unwrapped

_SCRATCH_POINTERS = 2  # which come after the user's parameters
_BEFORE_THE_MASK = {"load": 1, "store": 2}  # positional arguments; an atomic has 2 as well


@dataclass
class _Compiled(CompiledKernel):
    """A kernel whose `key` is Triton's CompiledKernel."""

    key: Any
    owns_shared_memory = True
    spelling = Spelling(
        barrier="tl.debug_barrier()",
        atomic_add="tl.atomic_add({} + offsets, value)",
        block_number="tl.program_id({number})",
        intended="write with tl.atomic_xchg({} + offsets, value)",
    )

    def program(self) -> Program:
        return Program(self.key.asm["ptx"], self.key.name)

    def original(self) -> Handles:
        return Handles(self.key.module, self.key.function)

    def help_with(self, line: str, is_guarded: bool) -> str | None:
        if is_guarded and not _has_unmasked_call(line):
            return "its mask lets this element through. Check the offsets, the strides and the mask"
        return (
            "this access has no mask, and a block is larger than what is left. Pass "
            "mask=offsets < n, or for a block pointer, boundary_check"
        )


def _has_unmasked_call(line: str) -> bool:
    """Whether a line's accesses lack masks. Triton guards some stores for reasons of its own."""
    try:
        calls = [node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return False
    names = ((ast.unparse(call.func).rpartition(".")[2], call) for call in calls)
    return any(
        len(call.args) <= _BEFORE_THE_MASK.get(name, 2)
        and "mask" not in {k.arg for k in call.keywords}
        for name, call in names
        if name in _BEFORE_THE_MASK or name.startswith("atomic_")
    )


def _parameters(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    """Yields the parameters that an argument becomes. A constexpr, or an int of 1, is none."""
    if isinstance(kind, tuple):
        for position, (inner, item) in enumerate(zip(kind, value, strict=True)):
            yield from _parameters(f"{name}[{position}]", inner, item)
    elif kind.startswith("tensordesc"):
        raise CannotInstrumentError("it takes a tensor descriptor")
    elif kind != "constexpr":
        yield name, kind, value


def _is_timed() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "triton.testing" or (frame.f_code.co_name, module) == (
            "_bench",
            "triton.runtime.autotuner",
        ):
            return True
        frame = frame.f_back
    return False


def of_launch(kernel: Any, grid: Sequence[int], values: Sequence[Any]) -> CompiledKernel:
    given = zip(kernel.src.signature.items(), values, strict=True)
    flat = [each for (name, kind), value in given for each in _parameters(name, kind, value)]
    arrays, trusted = [], [Pointer(len(flat) + n) for n in range(_SCRATCH_POINTERS)]
    for position, (name, kind, value) in enumerate(flat):
        if extent := extent_of(unwrapped(value)):
            arrays.append(extent.as_argument(Pointer(position), name, with_base=True))
        elif kind.startswith("*"):
            trusted.append(Pointer(position))
    return _Compiled(
        name=kernel.name,
        key=kernel,
        arrays=arrays,
        trusted=trusted,
        grid=[grid[0] * kernel.metadata.num_ctas, *grid[1:]],
        block=(32 * kernel.metadata.num_warps, 1, 1),
        shared=kernel.metadata.shared,
        cooperative=getattr(kernel.metadata, "launch_cooperative_grid", False),
        is_timed=_is_timed(),
    )
