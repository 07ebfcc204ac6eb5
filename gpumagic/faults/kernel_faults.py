"""The report of a fault inside a kernel: what happened, in which thread, and the likely fix."""

import math
from typing import NamedTuple

from ..core.errors import BoundsError, LaunchError
from ..core.report import Blame, Evidence, Kind, Report
from ..libraries.hook_points import Problem
from ..marks import sources
from ..ptx import NULL_BELOW, Axis, Event, Variable
from . import locating
from .findings import KernelFault, Target


class _Words(NamedTuple):
    """What a kernel did, and what to do about it."""

    what: str  # follows the kernel's name
    fix: str
    kind: type[LaunchError] = LaunchError


def report_of(fault: KernelFault) -> tuple[type[LaunchError], Report]:
    """Returns the class of a fault's error, and its report."""
    place = fault.record.place
    words = _access(fault) if place.width or place.axes else _ending(fault)
    report = Report(Kind.CAUGHT, f"kernel {fault.kernel} {words.what}", remedies=[words.fix])
    report.blame = Blame(kernel_frames=fault.lines, gpu_thread=_threads(fault))
    if fault.lines:
        report.blame.excerpt = locating.excerpt_of(fault.lines[0], is_cuda=fault.is_cuda)
    else:
        report.blame.clues = ["at a line that is not known"]
    if words.kind is BoundsError and (count := len(set(place.roots))) > 1:
        report.notes.append(f"its pointer may be to any of {count} arrays. This is the nearest.")
    if fault.thread is None and place.event is not Event.READ:
        report.notes.append("that write was made, into the allocation next to it.")
    elif fault.thread is not None and place.width:
        report.evidence = [Evidence("those accesses were skipped.")]
    changed = " and ".join(fault.outputs) if len(fault.outputs) in (1, 2) else "its arrays"
    report.outcome = f"CUDA is still usable, but {changed} may hold a partial result."
    return words.kind, report


def outside_a_view(fault: KernelFault) -> Problem:
    """Describes a write that has left a view for the array that it is a view of."""
    place, target = fault.record.place, fault.target
    assert target is not None
    first = target.offset + place.used[0]
    index = (target.bounds.stop if first in target.bounds else first) // target.step
    where = f", {sources.describe(fault.lines[0])}" if fault.lines else ""
    return Problem(
        f"it {place.event.value} {target.name}[{index}], outside a view of {target.size:,} "
        f"elements{where}\n  That changes another part of the array that it is a view of",
        "Unless that is meant, check the index and its mask.",
    )


def _threads(fault: KernelFault) -> str:
    if fault.thread is None:
        return "by a thread that was not recorded"
    others = fault.record.threads - 1
    count = f"{others:,} more" if others else "no other"
    if fault.record.is_cut_short and fault.record.place.event is not Event.LOOP:
        count += " before the launch was stopped"
    return f"by thread {fault.thread} of block {fault.block}, and {count}"


def _ending(fault: KernelFault) -> _Words:
    """Describes a failed assert, a trap, or a loop that was stopped."""
    place = fault.record.place
    if place.event is Event.ASSERT:
        texts = [each.text() for each in place.roots if isinstance(each, Variable)]
        index = fault.record.value & 0xFFFF
        return _Words(
            f"fails an assert: `{texts[index]}`" if index < len(texts) else "fails an assert",
            "the kernel's own assert did not hold. Look at what that thread was given",
        )
    if place.event is Event.TRAP:
        fix = "a trap is the kernel's own way to give up. Look at the condition that leads to it"
        return _Words("traps", fix)
    fix = "if it was not just slow, the loop's condition never became false"
    if fault.outer_loop is not None:
        fix += f", or that of the loop around it, {sources.describe(fault.outer_loop)}"
    return _Words("was stopped in a loop", fix)


def _access(fault: KernelFault) -> _Words:
    place, address, target = fault.record.place, fault.record.value, fault.target
    null_fix = "pass an array there, or test the pointer before using it"
    if target is None:
        if 0 <= address < NULL_BELOW and not address % place.width:
            return _Words(f"{place.event.value} a null pointer", null_fix)
        return _misaligned(fault, f"the address {address % 2**64:#x}")
    if target.is_null:
        return _Words(f"{place.event.value} a null pointer through {target.name}", null_fix)
    if target.is_on_the_host:
        return _Words(
            f"{place.event.value} {target.name}, which is in host memory",
            "move that array to the GPU before you pass it, as with .cuda() or cupy.asarray()",
        )
    if place.axes:
        what, fix = _outside_an_axis(fault, target)
        return _Words(f"{place.event.value} {what}", fix, BoundsError)
    first, last = target.offset + place.used[0], target.offset + place.used[-1]
    misaligned = _misaligned(fault, f"byte {target.offset} of {target.name}")
    is_aligned = not (target.address + target.offset) % place.width
    if first in target.bounds and (last in target.bounds or not is_aligned):
        return misaligned
    what, fix = _overrun(fault, target, first)
    fix = fix if is_aligned else f"it is misaligned too: {misaligned.fix}"
    return _Words(f"{place.event.value} {what}", fix, BoundsError)


def _misaligned(fault: KernelFault, where: str) -> _Words:
    place = fault.record.place
    return _Words(
        f"{place.event.value} {place.width} bytes at {where}, which is misaligned",
        f"an access of {place.width} bytes must start at a multiple of {place.width}. Check the "
        "pointer's casts, and where a view starts",
    )


def _overrun(fault: KernelFault, target: Target, first_byte: int) -> tuple[str, str]:
    """Returns the element that an access has reached outside its array, and the likely fix."""
    variable, width = fault.record.variable, fault.record.place.width
    starts_inside = first_byte in target.bounds  # as a vector may
    offset = target.bounds.stop if starts_inside else first_byte
    if variable is not None and variable.space == "local":
        return (
            f"byte {offset} of its local arrays, which have {variable.size:,} bytes together",
            "an index ran outside an array that this thread declares. Compare it with that "
            "array's length",
        )
    index = offset // target.step
    side = "before the start of" if index < 0 else "past the end of"
    if target.is_strided and variable is None:
        return (
            f"{target.name} at offset {index}, {side} the memory that it spans",
            f"it is a strided or expanded view of {target.size:,} elements, so offsets in memory "
            "are not its indices. Check the index, and use its strides or make it contiguous",
        )
    what = _element(target, index)
    if starts_inside and width > target.step:
        return what, (
            f"one access of {width} bytes takes several elements, and the last runs over. Treat "
            "the array's tail one element at a time"
        )
    return what, _likely_fix(fault, target, index)


def _subject(target: Target, *position: int) -> tuple[str, str]:
    """Returns the words for an element of the target, and for the target after that."""
    return target.element(*position), "it" if " " in target.name else target.name


def _element(target: Target, index: int) -> str:
    """Returns the words for a flat index that is outside the target."""
    element, name = _subject(target, index)
    side = "before the start of" if index < 0 else "past the end of"
    elements = "1 element" if target.size == 1 else f"{target.size:,} elements"
    elements += f" of {target.unit}" if target.unit else ""
    if target.is_view:
        return f"{element}, {side} the array that it is a view of"
    if target.is_inside_an_allocation:
        return f"{element}, {side} the allocation that it points into"
    if index < 0:
        return f"{element}, {side} its {elements}"
    if len(target.shape) > 1 and target.size:
        return (
            f"{_subject(target, *target.position(index))[0]}, but {name} has shape {target.shape}"
        )
    return f"{element}, but {name} has {elements}"


def _outside_an_axis(fault: KernelFault, target: Target) -> tuple[str, str]:
    """Returns the element whose index has left its axis, and the likely fix."""
    # The kernel has added the length to an index below 0.
    axes = [Axis(at - length if at < 0 else at, length) for at, length in fault.record.axes]
    number, (index, length) = next(
        each for each in enumerate(axes) if not -each[1].length <= each[1].position < each[1].length
    )
    if len(axes) == 1:
        return _element(target, index), _likely_fix(fault, target, index)
    element, name = _subject(target, *(each.position for each in axes))
    shape = tuple(each.length for each in axes)
    what = f"{element}, but {name} has shape {shape}: index {index} is outside axis {number}"
    what += f", of length {length}"
    fix = f"the last valid index on that axis is {length - 1}. "
    if _is_smaller_than_the_block(fault, shape):
        return what, _for_a_large_block(fault, name, shape)
    if index == length:
        return (
            what,
            fix + "Look for <= in place of <, for i + 1, or for a missing test",
        )
    return what, fix + "Check the index, and the order of the axes"


def _is_smaller_than_the_block(fault: KernelFault, shape: tuple[int, ...]) -> bool:
    variable = fault.record.variable
    is_static_shared = variable is not None and variable.space == "shared" and variable.size
    return bool(is_static_shared) and math.prod(shape) < math.prod(fault.block_shape)


def _for_a_large_block(fault: KernelFault, name: str, shape: tuple[int, ...]) -> str:
    block = " x ".join(str(size) for size in fault.block_shape if size > 1)
    return (
        f"the block has {block} threads, but {name} has only {' x '.join(map(str, shape))} "
        "elements. Launch a smaller block, or declare a larger shared array"
    )


def _likely_fix(fault: KernelFault, target: Target, index: int) -> str:
    variable, size = fault.record.variable, target.size
    valid = "valid flat" if len(target.shape) > 1 else "valid"
    if index < -(2**30) and size >= 2**31:
        return (
            "a 32-bit index has overflowed, since the array has over 2^31 elements. "
            "Compute it in 64 bits, casting before you multiply"
        )
    if 0 < 2**32 - index <= 2**16 and size < 2**31:
        return "an unsigned index went below 0 and wrapped round, as i - 1 does when i is 0"
    if index == -1 and not (fault.thread and fault.thread[0]):
        return "an index went below 0, as x[i - 1] does for the first thread"
    if index < -(2**20) and size < 2**20:
        return "the index is far below 0. It may come from memory that was never initialised"
    if index < 0:
        return (
            "the index is below 0. If it is read from data, skip the values that stand for none, "
            "such as -1 or PyTorch's ignored label -100. Otherwise look at what is subtracted"
        )
    if variable is not None and variable.space == "shared" and not variable.size:
        return f"its dynamic shared memory has {fault.dynamic_shared:,} bytes. Give the launch more"
    if variable is None and fault.librarys_fix:
        return fault.librarys_fix
    threads = math.prod(fault.block_shape) if variable else fault.grid_threads
    if size and index == size and fault.record.threads == 1 and threads != size + 1:
        return f"the last {valid} index is {size - 1}. Look for <= in place of <, or for x[i + 1]"
    is_threads_own = size <= index < threads and index == fault.record.thread % threads
    shape = target.shape or (size,)
    if (is_threads_own or len(shape) > 1) and _is_smaller_than_the_block(fault, shape):
        return _for_a_large_block(fault, _subject(target, index)[1], shape)
    if is_threads_own and threads > 1:
        return (
            f"the {'block' if variable else 'grid'} has {threads:,} threads for {size:,} elements. "
            "Test the index first, as in `if (i < n)`"
        )
    fix = "check the sizes and strides that this index is made of"
    if len(target.shape) > 1 and not target.is_view:
        return f"that is flat index {index}, of {size:,} elements. {fix.capitalize()}"
    if size and not (target.is_view or target.is_inside_an_allocation):
        return f"valid indices are 0 to {size - 1}. {fix.capitalize()}"
    return fix
