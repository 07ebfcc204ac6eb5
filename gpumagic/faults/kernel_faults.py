"""The report of a fault inside a kernel: what happened, in which thread, and the likely fix."""

from typing import NamedTuple

from ..core.errors import BoundsError, LaunchError
from ..core.report import Blame, Evidence, Kind, Report
from ..marks import sources
from ..ptx import NULL_BELOW, Event, Variable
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
    words = _access(fault) if place.width else _ending(fault)
    report = Report(Kind.CAUGHT, f"kernel {fault.kernel} {words.what}", remedies=[words.fix])
    report.blame = Blame(kernel_frames=fault.lines, gpu_thread=_threads(fault))
    if fault.lines:
        report.blame.excerpt = locating.excerpt_of(fault.lines[0], is_cuda=fault.is_cuda)
    else:
        report.blame.clues = ["at a line that is not known"]
    if fault.earlier_access is not None:
        report.notes.append(
            "another thread had a bad access further up, which may be the cause, "
            + sources.describe(fault.earlier_access)
        )
    if words.kind is BoundsError and (count := len(set(place.roots))) > 1:
        report.notes.append(f"its pointer may be to any of {count} arrays. This is the nearest.")
    if place.width:
        report.evidence = [Evidence("those accesses were skipped.")]
    changed = " and ".join(fault.outputs) if len(fault.outputs) in (1, 2) else "its arrays"
    report.outcome = f"CUDA is still usable, but {changed} may hold a partial result."
    return words.kind, report


def _threads(fault: KernelFault) -> str:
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
    first, last = target.offset + place.used[0], target.offset + place.used[-1]
    if first in target.bounds and last in target.bounds:
        return _misaligned(fault, f"byte {target.offset} of {target.name}")
    what, fix = _overrun(fault, target, first)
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
    element, name = f"{target.name}[{index}]", target.name
    if " " in target.name:
        element, name = f"element {index} of {target.name}", "it"
    elements = "1 element" if target.size == 1 else f"{target.size:,} elements"
    if target.is_view:
        what = f"{element}, {side} the array that it is a view of"
    elif index < 0:
        what = f"{element}, {side} its {elements}"
    else:
        what = f"{element}, but {name} has {elements}"
    if starts_inside and width > target.step:
        return what, (
            f"one access of {width} bytes takes several elements, and the last runs over. Treat "
            "the array's tail one element at a time"
        )
    return what, _likely_fix(fault, target, index)


def _likely_fix(fault: KernelFault, target: Target, index: int) -> str:
    variable, size = fault.record.variable, target.size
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
        return f"its dynamic shared memory has {fault.dynamic_shared:,} bytes. Give the launch more"
    if variable is None and fault.librarys_fix:
        return fault.librarys_fix
    whose, threads = ("block", fault.block_threads) if variable else ("grid", fault.grid_threads)
    if size and index == size and fault.record.threads == 1 and threads != size + 1:
        return f"the last valid index is {size - 1}. Look for <= in place of <, or for x[i + 1]"
    if size <= index < threads and index == fault.record.thread % threads and threads > 1:
        return (
            f"the {whose} has {threads:,} threads for {size:,} elements. Test the "
            f"index first, as in `if (i < n)`"
        )
    if size and not target.is_view:
        return (
            f"valid indices are 0 to {size - 1}. Check the sizes and strides that this index is "
            "made of"
        )
    return "check the sizes and strides that this index is made of"
