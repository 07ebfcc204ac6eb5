"""Decodes an instrumented kernel's record into a finding: its array, its lines and its thread."""

import math
import re
from collections.abc import Sequence
from types import FrameType

from ..core.report import Line
from ..faults.findings import Coordinates, KernelFault, Target
from ..libraries.substitution import CompiledKernel, KernelArray
from ..ptx import Event, Fault, demangled
from . import kernel_lines
from .instrumented import Plan

_WRITES = (Event.WRITE, Event.UPDATE)
_SPACES = {"shared": "a shared array", "const": "a constant array", "global": "a global array"}
# The name in p[i], p->a, *p, tl.load(p) or atomicAdd(p).
_ACCESSED = re.compile(
    r"(\w+)\s*(?:\[|->)|(?:(?:^|[-+=,;({]|return)\s*\*|(?:load|store|ldg|atomic\w*)\()[\s(&]*(\w+)"
)
# An array that is declared, or assigned to as in p[i] = 0. Only its index is read.
_NOT_READ = re.compile(r"__shared__[^;]*;|\w+(\[[^\[\]]*\])\s*=(?!=)")


def finding_of(
    fault: Fault, kernel: CompiledKernel, plan: Plan, frame: FrameType | None
) -> KernelFault:
    """Returns the finding for a recorded fault. `frame` has launched the kernel."""
    place = fault.place
    target = _target(fault, kernel, plan) if place.width else None
    lines = _kernel_lines(fault, target, kernel, plan, frame)
    block, thread = divmod(fault.thread, math.prod(kernel.block))
    finding = KernelFault(
        kernel=kernel.name,
        record=fault,
        lines=lines,
        is_cuda=bool(plan.program.source),
        thread=_coordinates(thread, kernel.block),
        block=_coordinates(block, kernel.grid) if kernel.grid else (block, 0, 0),
        block_threads=math.prod(kernel.block),
        grid_threads=math.prod(kernel.block) * math.prod(kernel.grid or [0]),
        dynamic_shared=kernel.shared,
        target=target,
        librarys_fix=kernel.help_with(lines[0].text if lines else "", place.guarded),
        outer_loop=next(iter(kernel_lines.of(place.around, plan.program, frame)), None),
    )
    written = {root for each in plan.code.places if each.event in _WRITES for root in each.roots}
    finding.outputs = tuple(_name(each) for each in kernel.arrays if each.pointer in written)
    if fault.earliest is not place and fault.earliest.width:
        earlier = kernel_lines.of(fault.earliest.lines, plan.program, frame)
        if earlier and earlier[:1] != lines[:1]:
            finding.earlier_access = earlier[0]
    return finding


def _kernel_lines(
    fault: Fault, target: Target | None, kernel: CompiledKernel, plan: Plan, frame: FrameType | None
) -> list[Line]:
    """Returns the fault's lines. The compiler may have moved an access to another line."""
    locations = fault.lines
    if fault.place.event is Event.ASSERT and len(fault.place.roots) > 1 and locations:
        # Several asserts have been merged into one call, which is given the line.
        locations = (locations[0]._replace(line=fault.value >> 16), *locations[1:])
    lines = kernel_lines.of(locations, plan.program, frame)
    if target is None:
        return lines
    name = re.compile(rf"\b{re.escape(target.name)}\b")

    def accesses_it(lines: list[Line]) -> bool:
        is_read = fault.place.event is Event.READ
        texts = (_NOT_READ.sub(r"\1", each.text) if is_read else each.text for each in lines)
        return any(map(name.search, texts))

    known = {each.name for each in kernel.arrays} | set(map(demangled, plan.code.variables))
    indexed = {"".join(found) for each in lines for found in _ACCESSED.findall(each.text)}
    if accesses_it(lines) or indexed - known:  # another name may stand for the array
        return lines
    callers = locations[len(fault.place.lines) :]
    others = (
        kernel_lines.of(each + callers, plan.program, frame)
        for each in dict.fromkeys(fault.place.related())
    )
    return next(filter(accesses_it, others), lines)


def _name(array: KernelArray) -> str:
    return array.name or f"argument {array.pointer.parameter + 1}"


def _coordinates(number: int, sizes: Sequence[int]) -> Coordinates:
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])


def _target(fault: Fault, kernel: CompiledKernel, plan: Plan) -> Target | None:
    """Returns the array that was accessed. Of several that it may be, it is the nearest."""
    place = fault.place
    if (variable := fault.variable) is not None:
        name = kernel.variable_name(variable, plan.code.variables)
        name = demangled(variable.name) if name is None else name
        step = min(place.item, variable.alignment) if variable.size else place.item
        size = variable.size or kernel.shared
        declared = rf"__(?:shared|constant|device)__[^;(]*\b{re.escape(name)}\[(\d+)\]\s*[;,=]"
        if len(lengths := set(re.findall(declared, plan.program.source))) == 1 and variable.size:
            step = max(step, size // int(*lengths))  # of a vector or a struct
        return Target(
            name or _SPACES.get(variable.space, ""), fault.value, range(size), size // step, step
        )
    arrays = [each for each in kernel.arrays if each.pointer in place.roots]
    if not arrays:
        return None
    array = min(
        arrays,
        key=lambda each: max(each.bounds.start - fault.value, fault.value - each.bounds.stop),
    )
    bounds = range(array.bounds.start - array.address, array.bounds.stop - array.address)
    return Target(
        _name(array),
        fault.value - array.address,
        bounds,
        array.size,
        array.step,
        array.is_view,
        array.is_null,
    )
