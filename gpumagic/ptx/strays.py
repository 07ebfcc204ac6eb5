"""Records the accesses that leave an array's inner bounds. They are made all the same.

A view's inner bounds are its own elements, and its outer ones its base's. A bare address that may
belong to either of two neighbouring allocations has one as its inner bounds, and both as its outer.

The record has two words for each such array. The first holds the complement of the earliest place
and its lowest address. The second is set by any access that stays inside.
"""

from collections.abc import Callable

from .accesses import Access
from .results import RECORD, STRAY_ADDRESS_BITS, STRAYS_OFFSET, Instrumented
from .tracing import Pointer


def write_test(
    result: Instrumented,
    pointer: Pointer,
    access: Access,
    guard: str,
    notes_inside: bool,
    add: Callable[[str], object],
) -> None:
    """Adds the test for the newest place, after its outer test and the load of its inner row."""
    word = STRAYS_OFFSET + 16 * result.with_inner_bounds.index(pointer)
    place = len(result.places) << STRAY_ADDRESS_BITS
    add("sub.s64 %gm_offset, %gm_address, %gm_start;")
    add(f"add.s64 %gm_offset, %gm_offset, {access.used.start};")
    add("not.pred %gm_go, %gm_bad;")
    if guard:
        add(f"and.pred %gm_go, %gm_go, {guard};")
    add("setp.ge.and.u64 %gm_if, %gm_offset, %gm_room, %gm_go;")
    add(f"and.b64 %gm_wide, %gm_address, {(1 << STRAY_ADDRESS_BITS) - 1};")
    add(f"xor.b64 %gm_wide, %gm_wide, {place ^ 2**64 - 1:#x};")
    add(f"@%gm_if red.global.max.u64 [{RECORD}+{word}], %gm_wide;")
    if notes_inside:
        add("setp.lt.and.u64 %gm_if, %gm_offset, %gm_room, %gm_go;")
        add(f"@%gm_if st.global.u32 [{RECORD}+{word + 8}], 1;")
