"""A fault inside a kernel, in words: what happened, where, in which thread, and the likely fix."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..core.errors import BoundsError, LaunchError, make_brief, render
from ..libraries.hook_points import Launch
from ..libraries.substitution import CompiledKernel
from ..marks import folding, sources, stacks
from ..marks.sites import Call, KernelStack, Site
from ..marks.sources import Line
from ..ptx import NULL_BELOW, Event, Fault, Variable, demangled
from ..session import session
from . import kernel_lines
from .check import Description
from .instrumented import Plan

_MOST_KERNEL_LINES, _MOST_PYTHON_LINES = 4, 5
_USABLE = "CUDA is still usable."
_SPACES = {"shared": "a shared array", "const": "a constant array", "global": "a global array"}
# The name in p[i], p->a, *p, tl.load(p) or atomicAdd(p).
_ACCESSED = re.compile(
    r"(\w+)\s*(?:\[|->)|(?:(?:^|[-+=,;({]|return)\s*\*|(?:load|store|ldg|atomic\w*)\()[\s(&]*(\w+)"
)
# An array that is declared, or assigned to as in p[i] = 0. Only its index is read.
_NOT_READ = re.compile(r"__shared__[^;]*;|\w+(\[[^\[\]]*\])\s*=(?!=)")


class _Verdict(NamedTuple):
    """What a fault is, in the pieces of its report."""

    what: str  # follows the kernel's name
    they: str  # follows the count of threads
    note: str
    help: str
    kind: type[LaunchError] = LaunchError


class _Target(NamedTuple):
    """The array that an access has left. `offset` is in bytes, from its first element."""

    name: str
    offset: int
    bounds: range  # as offsets too
    size: int
    step: int
    is_view: bool = False
    is_null: bool = False

    @property
    def is_strided(self) -> bool:
        """Whether its memory has gaps or repeats, so that an offset in it is no index."""
        return not self.is_view and not 0 <= self.size * self.step - len(self.bounds) < self.step


def error_of(
    fault: Fault, kernel: CompiledKernel, plan: Plan, call: Description[Launch]
) -> LaunchError:
    lines = _kernel_lines(fault, kernel, plan, call)
    verdict = _judge(fault, kernel, plan, call, lines)
    error = verdict.kind(f"kernel {kernel.name} {verdict.what}", device=call.device)
    error.messages += _place(fault, kernel, call, lines, verdict)
    error.notes += _earlier(fault, plan, call, lines)
    if verdict.kind is BoundsError and (count := len(set(fault.place.roots))) > 1:
        error.notes.append(
            f"note: its pointer may be to any of {count} arrays. This is the nearest"
        )
    error.notes += [f"note: {verdict.note} {_USABLE}", f"help: {verdict.help}"]
    call.findings.append(KernelStack(lines))
    make_brief(error)
    return error


def _earlier(fault: Fault, plan: Plan, call: Description[Launch], lines: list[Line]) -> list[str]:
    """Returns the note on another thread's bad access further up, from which this may follow."""
    place = fault.earliest
    found = kernel_lines.of(place.lines, plan.program, call.line) if place.width else []
    if place is fault.place or not found or found[:1] == lines[:1]:
        return []
    return [
        f"note: another thread had a bad access further up, which may be the cause, "
        f"{sources.describe(found[0])}"
    ]


def describe_interrupt(
    interrupt: BaseException,
    fault: Fault,
    kernel: CompiledKernel,
    plan: Plan,
    call: Description[Launch],
) -> None:
    """Gives the interrupt that has stopped a kernel the text of that kernel's report."""
    error = error_of(fault, kernel, plan, call)
    interrupt.args = (render(error.messages, error.notes),)
    make_brief(interrupt)


def _kernel_lines(
    fault: Fault, kernel: CompiledKernel, plan: Plan, call: Description[Launch]
) -> list[Line]:
    locations = fault.lines
    if fault.place.event is Event.ASSERT and len(fault.place.roots) > 1 and locations:
        # Several asserts have been merged into one call, which is given the line.
        locations = (locations[0]._replace(line=fault.value >> 16), *locations[1:])
    lines = kernel_lines.of(locations, plan.program, call.line)
    if not (fault.place.width and (target := _target(fault, kernel, plan))):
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
        kernel_lines.of(each + callers, plan.program, call.line)
        for each in dict.fromkeys(fault.place.related())
    )
    return next(filter(accesses_it, others), lines)


def _folded(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 2], f"... {len(lines) - most + 1} more frames", lines[-1]]


def _coordinates(number: int, sizes: Sequence[int]) -> tuple[int, int, int]:
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])


def _place(
    fault: Fault,
    kernel: CompiledKernel,
    call: Description[Launch],
    lines: list[Line],
    verdict: _Verdict,
) -> list[str]:
    """Returns the lines inside the kernel, its thread, and the Python stack."""
    block, thread = divmod(fault.thread, math.prod(kernel.block))
    where = _coordinates(block, kernel.grid) if kernel.grid else (block, 0, 0)
    count = "no other thread did"
    if fault.threads > 1:
        count = f"{fault.threads:,} threads {verdict.they}"
    if fault.is_cut_short and fault.place.event is not Event.LOOP:
        count += " before the launch was stopped"
    inside = [sources.describe(each) for each in lines] or ["at a line that is not known"]
    return [
        *_folded(inside, _MOST_KERNEL_LINES),
        f"by thread {_coordinates(thread, kernel.block)} of block {where}; {count}",
        *_python_stack(call),
    ]


def _python_stack(call: Description[Launch]) -> list[str]:
    stack, in_cell, _, thread = stacks.walk(call.line, call.hidden)
    cell = (session.running.cell or session.cell) if in_cell or thread else None
    file = stack[-1][0].co_filename if in_cell else ""
    site = Site(cell, file, stack=stack, call=Call(thread=thread)).with_lines()
    frames = folding.folded(site.inner_lines(), _MOST_PYTHON_LINES - 1)
    return [*frames, *[f"queued by {site.describe()}"] * bool(stack)]


def _judge(
    fault: Fault, kernel: CompiledKernel, plan: Plan, call: Description[Launch], lines: list[Line]
) -> _Verdict:
    place, unfinished = fault.place, "its arrays may hold a partial result."
    if place.event is Event.ASSERT:
        texts = [each.text() for each in place.roots if isinstance(each, Variable)]
        text = "".join(f": `{each}`" for each in texts[fault.value & 0xFFFF :][:1])
        fix = "the kernel's own assert did not hold. Look at what that thread was given"
        return _Verdict(
            f"fails an assert{text}", "failed", f"those threads ended there, so {unfinished}", fix
        )
    if place.event is Event.TRAP:
        fix = "a trap is the kernel's own way to give up. Look at the condition that leads to it"
        return _Verdict("traps", "trapped", f"those threads ended there, so {unfinished}", fix)
    if place.event is Event.LOOP:
        fix = "if it was not just slow, the loop's condition never became false"
        if outer := kernel_lines.of(place.around, plan.program, call.line):
            fix += f", or that of the loop around it, {sources.describe(outer[0])}"
        return _Verdict(
            "was stopped in a loop", "were in a loop", f"it did not end, so {unfinished}", fix
        )
    return _access(fault, kernel, plan, lines[0].text if lines else "")


def _target(fault: Fault, kernel: CompiledKernel, plan: Plan) -> _Target | None:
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
        return _Target(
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
    name = array.name or f"argument {array.pointer.parameter + 1}"
    return _Target(
        name,
        fault.value - array.address,
        bounds,
        array.size,
        array.step,
        array.is_view,
        array.is_null,
    )


def _access(fault: Fault, kernel: CompiledKernel, plan: Plan, line: str) -> _Verdict:
    place, target, variable = fault.place, _target(fault, kernel, plan), fault.variable
    verb, skipped = place.event.value, "those accesses were skipped, so"
    is_written = any(
        each.event is not Event.READ and each.roots == place.roots for each in plan.code.places
    )
    changed = target.name if target and is_written and not variable else ""
    note = f"{skipped} {changed or 'its output'} may hold a partial result."
    if (
        target.is_null
        if target
        else 0 <= fault.value < NULL_BELOW and not fault.value % place.width
    ):
        through = f" through {target.name}" if target else ""
        fix = "pass an array there, or test the pointer before using it"
        return _Verdict(f"{verb} a null pointer{through}", "did so", note, fix)
    used = (
        range(0)
        if target is None
        else range(target.offset + place.used.start, target.offset + place.used.stop)
    )
    if target is None or (used[0] in target.bounds and used[-1] in target.bounds):
        where = (
            f"byte {target.offset} of {target.name}"
            if target
            else f"the address {fault.value % 2**64:#x}"
        )
        fix = (
            f"an access of {place.width} bytes must start at a multiple of "
            f"{place.width}. Check the pointer's casts, and where a view starts"
        )
        return _Verdict(
            f"{verb} {place.width} bytes at {where}, which is misaligned", "did so", note, fix
        )
    # Of a vector's elements, the first that is outside.
    offset = target.bounds.stop if used[0] in target.bounds else used[0]
    if variable is not None and variable.space == "local":
        what = (
            f"{verb} byte {offset} of its local arrays, which have {variable.size:,} bytes together"
        )
        fix = (
            "an index ran outside an array that this thread declares. Compare it "
            "with that array's length"
        )
        return _Verdict(what, "went out of bounds", note, fix, BoundsError)
    index = offset // target.step
    side = "before the start of" if index < 0 else "past the end of"
    whose = (
        "the array that it is a view of"
        if target.is_view
        else f"its {target.size:,} element{'s' * (target.size != 1)}"
    )
    element = (
        f"element {index} of {target.name}" if " " in target.name else f"{target.name}[{index}]"
    )
    fix = _help(fault, kernel, target, index, line)
    if target.is_strided and not variable:
        element, whose = f"{target.name} at offset {index}", "the memory that it spans"
        fix = (
            f"it is a strided or expanded view of {target.size:,} elements, so offsets in memory "
            "are not its indices. Check the index, and use its strides or make it contiguous"
        )
    elif used[0] in target.bounds and place.width > target.step:
        fix = (
            f"one access of {place.width} bytes takes several elements, and the last runs over. "
            "Treat the array's tail one element at a time"
        )
    return _Verdict(
        f"{verb} {element}, {side} {whose}", "went out of bounds", note, fix, BoundsError
    )


def _help(fault: Fault, kernel: CompiledKernel, target: _Target, index: int, line: str) -> str:
    variable, size = fault.variable, target.size
    if index < -(2**30) and size >= 2**31:
        return (
            "a 32-bit index has overflowed, since the array has over 2^31 elements. "
            "Compute it in 64 bits, casting before you multiply"
        )
    if 0 < 2**32 - index <= 2**16 and size < 2**31:
        return "an unsigned index went below 0 and wrapped round, as i - 1 does when i is 0"
    if index < 0:
        return "an index went below 0, as x[i - 1] does for the first thread"
    if variable is not None and variable.space == "shared" and not variable.size:
        return f"its dynamic shared memory has {kernel.shared:,} bytes. Give the launch more"
    if variable is None and (own := kernel.help_with(line, fault.place.guarded)):
        return own
    threads = math.prod(kernel.block) * (1 if variable else math.prod(kernel.grid or [0]))
    whose = "block" if variable else "grid"
    if size and index == size and fault.threads == 1 and threads != size + 1:
        return (
            f"the last valid index is {size - 1}. This is off by one, as with `<=` "
            f"for `<`, or x[i + 1]"
        )
    if size <= index < threads and index == fault.thread % threads and threads > 1:
        return (
            f"the {whose} has {threads:,} threads for {size:,} elements. Test the "
            f"index first, as in `if (i < n)`"
        )
    return (
        f"valid indices are 0 to {size - 1}. Check the sizes and strides that this index is made of"
        if size and not target.is_view
        else "check the sizes and strides that this index is made of"
    )
