"""The code by which a thread that had a fault writes its state to the record, as it ends."""

import sys
from collections.abc import Sequence

from .leaving import setting
from .results import PLACE_BITS, RANKS, RECORD, THREAD_BITS, Instrumented, Stop
from .syntax import Location

STATE = ".reg .b64 %gm_slot; .reg .b32 %gm_low, %gm_high, %gm_place, %gm_path;"
# %gm_slot is the address of the state, in the kernel's local memory.
SAVE = "st.local.v2.u32 [%gm_slot], {%gm_low, %gm_high}; st.local.u32 [%gm_slot+8], %gm_place;"
RESTORE = "ld.local.v2.u32 {%gm_low, %gm_high}, [%gm_slot]; ld.local.u32 %gm_place, [%gm_slot+8];"

_THREAD_NUMBER = """\
.reg .b64 %gm_thread; .reg .b32 %gm_x, %gm_y, %gm_z, %gm_nx, %gm_ny;
mov.u32 %gm_y, %ctaid.y; mov.u32 %gm_z, %ctaid.z; mov.u32 %gm_ny, %nctaid.y;
mad.lo.u32 %gm_y, %gm_z, %gm_ny, %gm_y; mov.u32 %gm_nx, %nctaid.x;
mov.u32 %gm_x, %ctaid.x; cvt.u64.u32 %gm_wide, %gm_x;
mad.wide.u32 %gm_thread, %gm_y, %gm_nx, %gm_wide;
mov.u32 %gm_x, %tid.x; mov.u32 %gm_y, %tid.y; mov.u32 %gm_z, %tid.z;
mov.u32 %gm_nx, %ntid.x; mov.u32 %gm_ny, %ntid.y; mov.u32 %gm_size, %ntid.z;
mad.lo.u32 %gm_y, %gm_z, %gm_ny, %gm_y; mad.lo.u32 %gm_x, %gm_y, %gm_nx, %gm_x;
mul.lo.u32 %gm_size, %gm_size, %gm_ny; mul.lo.u32 %gm_size, %gm_size, %gm_nx;
cvt.u64.u32 %gm_wide, %gm_size; cvt.u64.u32 %gm_first, %gm_x;
mad.lo.u64 %gm_thread, %gm_thread, %gm_wide, %gm_first;"""


def writing(result: Instrumented) -> str:
    """Returns the code that ends a thread which has a fault."""
    return f"""{_THREAD_NUMBER}
{SAVE}
and.b32 %gm_word, %gm_place, {(1 << PLACE_BITS) - 1}; mov.u64 %gm_start, {RANKS};
mad.wide.u32 %gm_start, %gm_word, 4, %gm_start; ld.global.u32 %gm_word, [%gm_start];
cvt.u64.u32 %gm_wide, %gm_word; shl.b64 %gm_wide, %gm_wide, {THREAD_BITS};
or.b64 %gm_thread, %gm_thread, %gm_wide; not.b64 %gm_thread, %gm_thread;
shl.b64 %gm_thread, %gm_thread, 8; mov.u64 %gm_start, {RECORD}; mov.u32 %gm_size, 0;
gm_next_byte: .pragma "nounroll";
mad.wide.u32 %gm_address, %gm_size, 1, %gm_slot; ld.local.u8 %gm_word, [%gm_address];
cvt.u64.u32 %gm_wide, %gm_word; or.b64 %gm_wide, %gm_wide, %gm_thread;
mad.wide.u32 %gm_address, %gm_size, 8, %gm_start;
red.global.max.u64 [%gm_address+{result.state_offset}], %gm_wide;
add.u32 %gm_size, %gm_size, 1; setp.lt.u32 %gm_if, %gm_size, {result.state_size};
@%gm_if bra gm_next_byte;
{_count()}
{setting(Stop.FAULTED)}"""


def _count() -> str:
    # For a constant 1, the assembler would add code to combine a warp's.
    one = "min.u32 %gm_word, %gm_place, 1; cvt.u64.u32 %gm_wide, %gm_word;"
    return f"{one} red.global.add.u64 [{RECORD}], %gm_wide;"


def declarations(result: Instrumented, lines: Sequence[tuple[Location, ...]]) -> list[str]:
    """Declares the record, and the rank of each place. `lines` are theirs, with their callers'."""
    keys = [[each.line for each in reversed(chain)] or [sys.maxsize] for chain in lines]
    rank_of = {key: rank for rank, key in enumerate(sorted(set(map(tuple, keys))))}
    ranks = ", ".join(["0", *(str(rank_of[tuple(key)]) for key in keys)])
    return [
        f".visible .global .align 8 .b8 {RECORD}[{result.record_size}];",
        f".global .align 4 .u32 {RANKS}[{len(keys) + 1}] = {{{ranks}}};",
    ]
