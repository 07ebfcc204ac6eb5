"""Tests each index of an access against its axis, where the compiler has left a marker for that.

A marker is a comment with the access's address, and then each axis's index and length.
"""

from collections.abc import Callable

from .dataflow import Dataflow
from .results import AXES_OFFSET, AXIS_SIZE, Event, Place
from .syntax import AXES_MARKER, Statement
from .tracing import Root, number


def marker(event: Event, itemsize: int, dimensions: int) -> str:
    """Returns a marker as LLVM's inline assembly, whose operands have 64 bits each."""
    operands = "".join(f", ${each + 1}" for each in range(2 * dimensions))
    return f"// {AXES_MARKER}.{event.name}.{itemsize} [$0]{operands};"


def state_size(statements: list[Statement]) -> int:
    """Returns the bytes of a thread's state that hold the indices and lengths of any marker."""
    markers = (each for each in statements if each.opcode == AXES_MARKER)
    return AXES_OFFSET + AXIS_SIZE * max((len(_axes(each)) for each in markers), default=0)


def _axes(marker: Statement) -> list[tuple[str, str]]:
    return list(zip(marker.operands[1::2], marker.operands[2::2], strict=True))


def fixed_shape(marker: Statement, flow: Dataflow) -> tuple[int, ...]:
    """Returns a marker's lengths, or () if any is not a constant."""
    shape = []
    for _, length in _axes(marker):
        definers = flow.behind(marker, length)
        is_copied = len(definers) == 1 and definers[0].opcode == "mov"
        shape.append(number(definers[0].operands[1] if is_copied else length) or 0)
    return tuple(shape) if all(shape) else ()


def write_test(
    marker: Statement,
    roots: tuple[Root, ...],
    add: Callable[[str], object],
    note: Callable[[Place, str, str], object],
) -> None:
    """Adds a marker's test. `note` keeps a fault, and sets `%gm_if` if it is the thread's first."""
    axes, (event, itemsize) = _axes(marker), marker.modifiers
    add("mov.pred %gm_bad, 0;")
    for index, length in axes:  # as an unsigned number, one below 0 is too large
        add(f"setp.ge.or.u64 %gm_bad, {index}, {length}, %gm_bad;")
    place = Place(Event[event], marker.lines, roots, item=int(itemsize), axes=len(axes))
    note(place, "%gm_bad", marker.operands[0].strip("[]"))
    for axis, (index, length) in enumerate(axes):
        at = AXES_OFFSET + AXIS_SIZE * axis
        add(f"@%gm_if st.local.v2.u64 [%gm_slot+{at}], {{{index}, {length}}};")
