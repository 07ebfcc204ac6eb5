"""Decodes an instrumented kernel's record into a finding: its array, its lines and its thread."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from types import FrameType

from ..core.report import Line
from ..core.symbols import demangled
from ..faults.findings import Coordinates, KernelFault, Target
from ..libraries.arrays import is_dense
from ..libraries.substitution import CompiledKernel, KernelArray
from ..ptx import Event, Fault, Stray, Variable
from ..ptx.syntax import Location
from . import declarations, kernel_lines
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
    if place.axes:
        target = _indexed(fault, kernel, plan, lines)
    block, thread = divmod(fault.thread, math.prod(kernel.block))
    finding = KernelFault(
        kernel=kernel.name,
        record=fault,
        lines=lines,
        is_cuda=bool(plan.program.source),
        thread=coordinates(thread, kernel.block),
        block=coordinates(block, kernel.grid) if kernel.grid else (block, 0, 0),
        block_shape=tuple(kernel.block),
        grid_threads=math.prod(kernel.block) * math.prod(kernel.grid or [0]),
        dynamic_shared=kernel.shared,
        target=target,
        librarys_fix=kernel.help_with(lines[0].text if lines else "", place.guarded),
        outer_loop=next(iter(kernel_lines.of(place.around, plan.program, frame)), None),
    )
    written = plan.code.accessed(*_WRITES)
    finding.outputs = tuple(_name(each) for each in kernel.arrays if each.pointer in written)
    return finding


def finding_of_stray(
    stray: Stray, kernel: CompiledKernel, plan: Plan, frame: FrameType | None
) -> KernelFault:
    """Returns the finding for an access that was made, outside its view or its allocation."""
    array = next(each for each in kernel.arrays if each.pointer == stray.pointer)
    fault = Fault(stray.place, stray.place.lines, 0, 0, array.address + stray.offset)
    finding = finding_of(fault, kernel, plan, frame)
    own = array._replace(bounds=array.view or array.guess or array.bounds)
    finding.target = in_argument(own, fault.value, fault.place.item)
    finding.thread = None
    return finding


def updated_in_place(kernel: CompiledKernel, plan: Plan) -> list[str]:
    """Returns the arguments that the kernel adds to, or writes although it reads them too."""
    code = plan.code
    read = [each for each in kernel.arrays if each.pointer in code.accessed(Event.READ)]

    def is_updated(array: KernelArray) -> bool:
        is_read = any(each.address == array.address for each in read)  # perhaps by another name
        is_written = array.pointer in code.accessed(Event.WRITE)
        return (is_read and is_written) or array.pointer in code.accumulated()

    return [each.name for each in kernel.arrays if is_updated(each)]


def _kernel_lines(
    fault: Fault, target: Target | None, kernel: CompiledKernel, plan: Plan, frame: FrameType | None
) -> list[Line]:
    """Returns the fault's lines. The compiler may have moved an access to another line."""
    locations = fault.lines
    if fault.place.event is Event.ASSERT and len(fault.place.roots) > 1 and locations:
        # Several asserts have been merged into one call, which is given the line.
        locations = (locations[0]._replace(line=fault.value >> 16), *locations[1:])
    callers = locations[len(fault.place.lines) :]
    candidates = itertools.chain([locations], (each + callers for each in fault.place.related()))
    return lines_of_access(candidates, target, fault.place.event is Event.READ, kernel, plan, frame)


def lines_of_access(
    candidates: Iterator[tuple[Location, ...]],
    target: Target | None,
    is_read: bool,
    kernel: CompiledKernel,
    plan: Plan,
    frame: FrameType | None,
) -> list[Line]:
    """Returns the first candidate's lines, or a later one's if only that accesses the target."""
    lines = kernel_lines.of(next(candidates), plan.program, frame)
    if target is None:
        return lines
    name = re.compile(rf"\b{re.escape(target.name)}\b")

    def accesses_it(lines: list[Line]) -> bool:
        texts = (_NOT_READ.sub(r"\1", each.text) if is_read else each.text for each in lines)
        return any(map(name.search, texts))

    known = {each.name for each in kernel.arrays} | set(map(demangled, plan.code.variables))
    indexed = {"".join(found) for each in lines for found in _ACCESSED.findall(each.text)}
    if accesses_it(lines) or indexed - known:  # another name may stand for the array
        return lines
    others = (kernel_lines.of(each, plan.program, frame) for each in dict.fromkeys(candidates))
    return next(filter(accesses_it, others), lines)


def _name(array: KernelArray) -> str:
    return array.name or f"argument {array.pointer.parameter + 1}"


def coordinates(number: int, sizes: Sequence[int]) -> Coordinates:
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])


def _target(fault: Fault, kernel: CompiledKernel, plan: Plan) -> Target | None:
    """Returns the array that was accessed."""
    if (variable := fault.variable) is not None:
        return in_variable(variable, fault.value, fault.place.item, kernel, plan)
    array = _nearest(fault, kernel)
    return array and in_argument(array, fault.value, fault.place.item)


def _nearest(fault: Fault, kernel: CompiledKernel) -> KernelArray | None:
    """Returns the argument that an address is nearest to, of those that it may come from."""
    return min(
        (each for each in kernel.arrays if each.pointer in fault.place.roots),
        key=lambda each: max(each.bounds.start - fault.value, fault.value - each.bounds.stop),
        default=None,
    )


def _variable_name(variable: Variable, kernel: CompiledKernel, plan: Plan) -> str:
    name = kernel.variable_name(variable, plan.code.variables)
    return (demangled(variable.name) if name is None else name) or _SPACES.get(variable.space, "")


def in_variable(
    variable: Variable, offset: int, item: int, kernel: CompiledKernel, plan: Plan
) -> Target:
    """Returns the target of an access to `item` bytes, at an offset in a variable."""
    name, size = _variable_name(variable, kernel, plan), variable.size or kernel.shared
    step = min(item, variable.alignment) if variable.size else item
    shape = plan.code.shapes.get(variable)
    shape = shape or declarations.shape_of(name, plan.program.source, variable.size // step)
    if shape:
        step = size // math.prod(shape)  # of a vector or a struct
    strides = tuple(step * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    target = Target(name, offset, range(size), size // step, step)
    return target._replace(shape=shape, strides=strides)


def in_argument(array: KernelArray, address: int, item: int) -> Target:
    """Returns the target of an access to `item` bytes, through an argument."""
    bounds = array.bounds
    if array.guess is not None and bounds.stop == array.guess.stop:  # which is the likelier
        bounds = array.guess
    if array.is_address and array.step == 1:  # its type is not known
        array = array.counted_in("", item)
    has_shape = array.shape and is_dense(array.shape, array.strides, array.step)
    return Target(
        name=_name(array),
        offset=address - array.address,
        bounds=range(bounds.start - array.address, bounds.stop - array.address),
        size=array.size,
        step=array.step,
        is_view=array.view is not None,
        is_inside_an_allocation=array.is_address and array.address != bounds.start,
        is_null=array.is_null,
        is_on_the_host=array.is_on_the_host,
        shape=array.shape if has_shape else (),
        strides=array.strides,
        unit=array.unit,
        address=array.address,
    )


def _indexed(fault: Fault, kernel: CompiledKernel, plan: Plan, lines: list[Line]) -> Target:
    """Returns the array whose axis an index has left. It may be a view that the kernel has made."""
    shape, item = tuple(each.length for each in fault.axes), fault.place.item
    variable = fault.variable if len(fault.place.roots) == 1 else None
    name, is_whole = "an array", True
    indexed = {"".join(found) for each in lines[:1] for found in _ACCESSED.findall(each.text)}
    if variable is not None and variable.space == "local":
        names = indexed.intersection(kernel.local_arrays())
        name = names.pop() if len(names) == 1 else "a local array"
    elif variable is not None:
        name = _variable_name(variable, kernel, plan)
        is_whole = math.prod(shape) * item == (variable.size or kernel.shared)
    elif array := _nearest(fault, kernel):
        name, is_whole = _name(array), array.shape == shape
    if not is_whole:
        aliases = indexed - {each.name for each in kernel.arrays}
        name = aliases.pop() if len(aliases) == 1 and name not in indexed else f"a view of {name}"
    size = math.prod(shape)
    return Target(name, 0, range(size * item), size, item)
