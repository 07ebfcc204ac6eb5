"""The PTX functions that a kernel calls at each watched access and barrier."""

from .. import shadow
from ..results import RECORD, TABLE
from ..shadow import BLOCK, EPOCH, HASH, IDENTITY, SITE, SYNCS, WARP, Duty, Kind, Shadowing

ACCESS, BARRIER, SITES = "gpumagic_access", "gpumagic_barrier", "gpumagic_sites"
_GOOD = 0xFFFFFFFF  # in a shared cell's fifth word; 0 is unwritten, and any other value a taint
_SHARED_ADDRESS = 0xFFFFFF  # the bits above may hold the block's rank in its cluster
_REGISTERS = """\
.reg .b64 %word, %slot, %a, %b, %c, %other;
.reg .b32 %site, %kind, %block, %result, %x, %y;
.reg .pred %p, %q;"""


class Judge:
    """Writes the functions. `table` is where its part of the kernel's table begins."""

    def __init__(self, shadowing: Shadowing, table_space: str, table: int) -> None:
        self._shadowing, self._space, self._table = shadowing, table_space, table

    def _from_table(self, register: str, word: int) -> str:
        return f"ld.{self._space}.u64 {register}, [{TABLE}+{self._table + 8 * word}];"

    def _record(self, offset: int) -> str:
        return f"[{RECORD}+{self._shadowing.offset + offset}]"

    def sites(self) -> str:
        entries = [each.kind | each.duties | each.touched << 16 for each in self._shadowing.sites]
        listed = ", ".join(map(str, [0, *map(int, entries)]))
        return f".global .align 4 .u32 {SITES}[{len(entries) + 1}] = {{{listed}}};"

    def _start(self) -> str:
        """Reads the word, and its site's entry. Leaves the block's slot in `%slot`, or 0."""
        return f"""ld.param.u64 %word, [word]; mov.u32 %result, 0;
{_entry_of("%word", "%site")} and.b32 %kind, %site, 7;
bfe.u64 %a, %word, {BLOCK}; setp.eq.u64 %p, %a, {BLOCK.most}; @%p bra done;
{self._from_table("%b", 2)} {self._from_table("%c", 3)}
setp.ge.u64 %q, %a, %c; setp.lt.or.u64 %p, %a, %b, %q;
@%q sub.s64 %a, %a, %c; @%q add.s64 %a, %a, %b;
{self._from_table("%b", 0)} {self._from_table("%c", 1)}
mad.lo.u64 %slot, %a, %c, %b; selp.b64 %slot, %slot, 0, %p;"""

    def _claim(self, offset: int, *words: str) -> str:
        """Records the words, unless something is there already."""
        stores = (
            f"@%p st.global.u64 {self._record(offset + 8 * n)}, {w};" for n, w in enumerate(words)
        )
        claim = f"atom.global.cas.b64 %a, {self._record(offset)}, 0, {words[0]};"
        return f"{claim} setp.eq.u64 %p, %a, 0; {' '.join(list(stores)[1:])}"

    def _note_variables(self) -> str:
        """Records where the shared variables lie, which only the kernel knows."""
        return " ".join(
            f"mov.u32 %x, {each.name}; and.b32 %x, %x, {_SHARED_ADDRESS}; "
            f"st.global.u32 {self._record(shadow.VARIABLES + 8 * number)}, %x;"
            for number, each in enumerate(self._shadowing.shared)
        )

    def access(self) -> str:
        """Returns the function that judges an access.

        It takes a store's value and taint, and returns a load's taint.
        """
        shadowing = self._shadowing
        return f""".func (.param .b32 result) {ACCESS}(.param .b64 word, .param .b64 address,
.param .b64 low, .param .b64 high, .param .b32 taint)
{{
{_REGISTERS}
.reg .b64 %address, %low, %high, %cell, %mine, %next, %highest, %lowest, %step;
.reg .b32 %taint, %touched, %item, %left;
.reg .pred %is_shared, %is_recorded, %is_store, %two_equal;
{self._start()}
ld.param.u64 %address, [address]; ld.param.u32 %taint, [taint];
ld.param.u64 %low, [low]; ld.param.u64 %high, [high];
and.b64 %a, %word, {shadow.SILENT}; and.b32 %x, %site, {Duty.RECORD.value};
setp.eq.u64 %p, %a, 0; setp.ne.and.u32 %is_recorded, %x, 0, %p;
and.b64 %word, %word, {~shadow.SILENT}; setp.eq.u32 %is_store, %kind, {Kind.STORE.value};
isspacep.local %p, %address; @%p bra done;
isspacep.shared %is_shared, %address; @!%is_shared bra in_global;
cvta.to.shared.u64 %address, %address; and.b64 %address, %address, {_SHARED_ADDRESS};
{self._from_table("%a", 4)} setp.ge.u64 %p, %address, %a;
setp.eq.or.u64 %p, %slot, 0, %p; @%p bra done;
shr.u64 %a, %address, {shadowing.shared_item.bit_length() - 1};
mad.lo.u64 %cell, %a, {shadow.SHARED_CELL}, %slot; add.s64 %cell, %cell, {shadow.CELLS_OFFSET};
mov.u32 %item, {shadowing.shared_item}; mov.u64 %step, {shadow.SHARED_CELL};
and.b32 %x, %site, {Duty.FIND_UNWRITTEN.value}; setp.ne.u32 %p, %x, 0;
selp.b32 %result, {_GOOD}, 0, %p;
bra found;
in_global:
setp.ne.u32 %p, %kind, {Kind.LOAD.value}; setp.ne.and.u32 %p, %taint, 0, %p; @!%p bra search;
cvt.u64.u32 %b, %taint; {self._claim(shadow.UNWRITTEN, "%word", "%b")} {self._note_variables()}
search:
{self._search()}
found:
shr.u32 %touched, %site, 16;
next_cell: .pragma "nounroll";
and.b32 %x, %touched, 1; setp.eq.u32 %p, %x, 0; @%p bra advance;
@!%is_shared bra compare;
{self._track_unwritten()}
compare:
@!%is_recorded bra advance;
{self._record_access()}
{self._compare()}
advance:
shr.u32 %touched, %touched, %item; add.s64 %cell, %cell, %step;
cvt.u64.u32 %a, %item; add.s64 %address, %address, %a;
shl.b32 %x, %item, 3; sub.u32 %y, 64, %x;
shr.u64 %low, %low, %x; shl.b64 %a, %high, %y; or.b64 %low, %low, %a; shr.u64 %high, %high, %x;
setp.ne.u32 %p, %touched, 0; @%p bra next_cell;
done:
st.param.b32 [result], %result; ret;
}}"""

    def _search(self) -> str:
        """Finds the first cell of a global address, or goes to `done`."""
        item = self._shadowing.global_item
        return f"""{self._from_table("%c", 5)} mov.u64 %next, {TABLE};
next_window: .pragma "nounroll";
setp.eq.u64 %p, %c, 0; @%p bra done;
ld.{self._space}.u64 %a, [%next+{self._table + 48}];
ld.{self._space}.u64 %b, [%next+{self._table + 56}];
ld.{self._space}.u64 %cell, [%next+{self._table + 64}];
add.s64 %next, %next, 24; add.s64 %c, %c, -1;
sub.s64 %a, %address, %a; setp.ge.u64 %p, %a, %b; @%p bra next_window;
mad.lo.u64 %cell, %a, {shadow.GLOBAL_CELL // item}, %cell;
mov.u32 %item, {item}; mov.u64 %step, {shadow.GLOBAL_CELL};"""

    def _track_unwritten(self) -> str:
        """Marks a shared cell, or finds its taint. A load has one only if all its cells have."""
        return f"""and.b32 %x, %site, {Duty.MARK_WRITTEN.value}; setp.ne.u32 %p, %x, 0;
setp.eq.u32 %q, %taint, 0; selp.b32 %x, {_GOOD}, %taint, %q;
@%p st.volatile.global.u32 [%cell+32], %x;
and.b32 %x, %site, {Duty.FIND_UNWRITTEN.value}; setp.eq.u32 %p, %x, 0; @%p bra compare;
ld.volatile.global.u32 %x, [%cell+32];
bfi.b64 %a, %address, %word, {SITE.length}, 22; cvt.u32.u64 %y, %a;
setp.eq.u32 %p, %x, 0; selp.b32 %x, %y, %x, %p;
setp.eq.u32 %p, %x, {_GOOD}; selp.b32 %x, 0, %x, %p; min.u32 %result, %result, %x;"""

    def _record_access(self) -> str:
        """Puts the thread's word, with a hash of a store's value, into its pair of the cell."""
        return f"""cvt.u32.u64 %x, %low; shl.b32 %y, %item, 3; bfe.u32 %x, %x, 0, %y;
mul.lo.u32 %x, %x, 0x9E3779B1; shr.u32 %y, %x, 15; xor.b32 %x, %x, %y;
mul.lo.u32 %x, %x, 0x85EBCA6B;
mad.hi.u32 %x, %x, {HASH.most}, 1;
and.b32 %y, %site, {Duty.NEVER_EQUAL.value}; setp.eq.and.u32 %p, %y, 0, %is_store;
selp.b32 %x, %x, 0, %p; cvt.u64.u32 %a, %x; bfi.b64 %mine, %a, %word, {HASH};
selp.b64 %a, 0, 16, %is_store; add.s64 %a, %a, %cell;
red.global.max.u64 [%a], %mine; xor.b64 %b, %mine, {IDENTITY:#x}; red.global.max.u64 [%a+8], %b;"""

    def _compare(self) -> str:
        """Compares the thread's word with the cell's four, and records the first race."""
        other_block = "race" if self._shadowing.compares_blocks else "next_word"
        inside_a_block = "" if self._shadowing.needs_order_in_blocks else "bra next_word;"
        # The writers are read last, so that they include those of any reader that is seen.
        return f"""{_load_pair("%other", "%next", 16)}
{_load_pair("%highest", "%lowest", 0)}
xor.b64 %a, %highest, %lowest; and.b64 %b, %a, {IDENTITY:#x}; setp.ne.u64 %p, %b, 0;
and.b64 %b, %a, {HASH.mask}; setp.eq.and.u64 %p, %b, 0, %p;
and.b64 %b, %highest, {HASH.mask}; setp.ne.and.u64 %two_equal, %b, 0, %p;
mov.u32 %left, 4;
this_word: .pragma "nounroll";
setp.eq.u64 %p, %other, 0; @%p bra next_word;
xor.b64 %c, %other, %mine; and.b64 %a, %c, {IDENTITY:#x}; setp.eq.u64 %p, %a, 0; @%p bra next_word;
{_entry_of("%other", "%y")} and.b32 %y, %y, 7;
min.u32 %x, %y, %kind; max.u32 %y, %y, %kind; mad.lo.u32 %x, %x, 4, %y;
setp.eq.and.u32 %p, %x, {4 * Kind.LOAD + Kind.STORE}, %two_equal; @%p bra next_word;
and.b64 %a, %c, {HASH.mask}; and.b64 %b, %mine, {HASH.mask};
setp.eq.u64 %p, %a, 0; setp.ne.and.u64 %p, %b, 0, %p; @%p bra next_word;
shr.u32 %x, {_conflicts()}, %x; and.b32 %x, %x, 1; setp.eq.u32 %p, %x, 0; @%p bra next_word;
{_differs(BLOCK, other_block)} {inside_a_block}
{_differs(EPOCH, "next_word")} {_is_unknown("%mine", EPOCH, "next_word")}
{_differs(WARP, "race")}
{_differs(SYNCS, "next_word")} {_is_unknown("%mine", SYNCS, "next_word")}
race:
{self._claim(shadow.RACE, "%mine", "%other", "%address")} {self._note_variables()}
next_word:
mov.b64 %other, %next; mov.b64 %next, %highest; mov.b64 %highest, %lowest;
sub.u32 %left, %left, 1; setp.ne.u32 %p, %left, 0; @%p bra this_word;"""

    def barrier(self) -> str:
        """Returns the function for a barrier, a warp sync and an exit. It returns 1 for a hang.

        A lane that waits for its warp, and one that waits for its block, each write their own word
        and then read the other's. So at least one sees the other, and leaves.
        """
        return f""".func (.param .b32 result) {BARRIER}(.param .b64 word)
{{
{_REGISTERS}
.reg .b64 %warp;
{self._start()}
setp.eq.u64 %p, %slot, 0; @%p bra done; {_is_unknown("%word", EPOCH, "done")}
bfe.u64 %a, %word, {WARP}; mad.lo.u64 %warp, %a, 16, %slot;
setp.eq.u32 %p, %kind, {Kind.EXIT.value}; @%p bra at_exit;
setp.eq.u32 %p, %kind, {Kind.WARP_SYNC.value}; @%p bra at_warp_sync;
atom.global.exch.b64 %other, [%slot], %word; {_unless_elsewhere("in_warp")}
atom.global.cas.b64 %a, [%slot+8], 0, %word; setp.eq.u64 %p, %a, 0;
@%p st.volatile.global.u64 [%slot+16], %other;
in_warp:
atom.global.exch.b64 %other, [%warp+{shadow.WARPS_OFFSET}], %word; {_unless_elsewhere("any_lane")}
{_entry_of("%other", "%y")} and.b32 %y, %y, 7; max.u32 %y, %y, %kind;
setp.ne.u32 %p, %y, {Kind.BARRIER.value}; @%p bra any_lane;
{self._claim(shadow.BARRIERS, "%word", "%other")}
any_lane:
membar.cta; ld.volatile.global.u64 %other, [%warp+{shadow.WARPS_OFFSET + 8}]; bra deadlock;
at_warp_sync:
st.volatile.global.u64 [%warp+{shadow.WARPS_OFFSET + 8}], %word;
membar.cta; ld.volatile.global.u64 %other, [%warp+{shadow.WARPS_OFFSET}];
deadlock:
setp.eq.u64 %p, %other, 0; @%p bra done; xor.b64 %c, %other, %word;
{_differs(EPOCH, "done")} {_differs(SYNCS, "done")} {_is_unknown("%word", SYNCS, "done")}
{self._claim(shadow.BARRIERS, "%word", "%other")} mov.u32 %result, 1; bra done;
at_exit:
ld.volatile.global.u64 %b, [%slot+8]; setp.eq.u64 %p, %b, 0; @%p bra done;
bfe.u64 %a, %b, {EPOCH}; bfe.u64 %c, %word, {EPOCH}; setp.le.u64 %p, %c, %a; @%p bra done;
atom.global.exch.b64 %a, [%slot+24], %c; setp.eq.u64 %p, %a, 0; setp.eq.or.u64 %p, %a, %c, %p;
@%p bra done;
ld.volatile.global.u64 %other, [%slot+16]; {self._claim(shadow.BARRIERS, "%b", "%other")}
done:
st.param.b32 [result], %result; ret;
}}"""


def _conflicts() -> int:
    """Returns a bit for each pair of kinds, the lower first, that race if nothing orders them."""
    pairs = [(Kind.LOAD, Kind.STORE), (Kind.LOAD, Kind.SUM)]
    pairs += [(Kind.STORE, each) for each in (Kind.STORE, Kind.SUM, Kind.ATOMIC)]
    return sum(1 << 4 * first + second for first, second in pairs)


def _entry_of(word: str, target: str) -> str:
    return (
        f"and.b64 %a, {word}, {SITE.mask}; mov.u64 %b, {SITES}; mad.lo.u64 %a, %a, 4, %b; "
        f"ld.global.nc.u32 {target}, [%a];"
    )


def _load_pair(highest: str, lowest: str, offset: int) -> str:
    """Loads two words. The second is stored with its identity complemented, to keep the lowest."""
    return (
        f"ld.volatile.global.u64 {highest}, [%cell+{offset}]; "
        f"ld.volatile.global.u64 {lowest}, [%cell+{offset + 8}]; "
        f"setp.ne.u64 %p, {lowest}, 0; @%p xor.b64 {lowest}, {lowest}, {IDENTITY:#x};"
    )


def _differs(field: shadow.Field, label: str) -> str:
    """Goes to a label if two words differ in a field. `%c` holds their exclusive or."""
    return f"and.b64 %a, %c, {field.mask:#x}; setp.ne.u64 %p, %a, 0; @%p bra {label};"


def _is_unknown(word: str, field: shadow.Field, label: str) -> str:
    return f"bfe.u64 %a, {word}, {field}; setp.eq.u64 %p, %a, {field.most}; @%p bra {label};"


def _unless_elsewhere(label: str) -> str:
    """Goes to a label unless `%other` is the word of a thread at another barrier, in this epoch."""
    return (
        f"setp.eq.u64 %p, %other, 0; @%p bra {label}; xor.b64 %c, %other, %word; "
        f"{_differs(EPOCH, label)} and.b64 %a, %c, {SITE.mask}; setp.eq.u64 %p, %a, 0; "
        f"@%p bra {label};"
    )
