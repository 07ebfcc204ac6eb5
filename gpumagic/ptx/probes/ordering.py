"""The probe that keeps each thread's word up to date, and finds barriers that do not match."""

import dataclasses

from .. import shadow
from ..dataflow import Dataflow
from ..results import RECORD
from ..shadow import BLOCK, EPOCH, LANE, SYNCS, WARP, Kind, Site
from ..syntax import Statement, negated
from ..walker import Probe, Step, Walker
from . import judge, roles
from .roles import Reach

_WHO_AM_I = f"""\
mov.u32 %gm_word, %ctaid.z; mov.u32 %gm_size, %nctaid.y; mov.u32 %gr_x, %ctaid.y;
mad.lo.u32 %gm_word, %gm_word, %gm_size, %gr_x; mov.u32 %gm_size, %nctaid.x;
mov.u32 %gr_x, %ctaid.x; cvt.u64.u32 %gr_me, %gr_x; mad.wide.u32 %gr_me, %gm_word, %gm_size, %gr_me;
min.u64 %gr_me, %gr_me, {BLOCK.most}; shl.b64 %gr_me, %gr_me, {BLOCK.start};
mov.u32 %gm_word, %tid.z; mov.u32 %gm_size, %ntid.y; mov.u32 %gr_x, %tid.y;
mad.lo.u32 %gm_word, %gm_word, %gm_size, %gr_x; mov.u32 %gm_size, %ntid.x; mov.u32 %gr_x, %tid.x;
mad.lo.u32 %gm_word, %gm_word, %gm_size, %gr_x; cvt.u64.u32 %gm_wide, %gm_word;
bfi.b64 %gr_me, %gm_wide, %gr_me, {LANE}; shr.u64 %gm_wide, %gm_wide, 5;
bfi.b64 %gr_me, %gm_wide, %gr_me, {WARP};"""


class Ordering(Probe):
    """Counts barriers and warp syncs in `%gr_me`, and silences a thread that uses a protocol."""

    state_size = 16

    def __init__(self, walker: Walker) -> None:
        super().__init__(walker)
        assert walker.result.races is not None
        self._shadowing = shadowing = walker.result.races
        self._reach: dict[Statement, Reach] = {}
        for body in (each.body for each in walker.functions if each.body):
            flow = Dataflow(body)
            self._reach |= {each: roles.reach_of(each, flow) for each in body}
        self._has_protocol = any(self._reach.values())
        if Reach.GRID in self._reach.values():
            shadowing.compares_blocks = False
            shadowing.add_gap(
                "races between blocks are not looked for, since it may use a lock or a flag"
            )
        elif self._has_protocol and shadowing.needs_order_in_blocks:
            shadowing.add_gap("races are not looked for after a fence, a flag or a counted barrier")

        statements = walker.statements if shadowing.needs_order_in_blocks else []
        barriers = {each.lines for each in statements if roles.is_full_barrier(each)}
        has_warp_syncs = any(_can_hang(each) for each in statements)
        shadowing.checks_barriers = len(barriers) + has_warp_syncs > 1
        self._can_hang = bool(barriers) and has_warp_syncs
        self._keeps_alignment = any(map(roles.needs_whole_warp, statements))

    def begin(self) -> None:
        self.add(".reg .b64 %gr_me; .reg .b32 %gr_x, %gr_taint; .reg .pred %gr_if;")
        if self.walker.is_in_kernel:
            self.add(_WHO_AM_I)

    def handover(self, address: str, is_saving: bool) -> str:
        return (
            f"st.local.u64 {address}, %gr_me;" if is_saving else f"ld.local.u64 %gr_me, {address};"
        )

    def before(self, step: Step) -> None:
        statement = step.statement
        if not self._shadowing.needs_order_in_blocks:
            return
        skip = f"gr_ordered_{step.position}"
        code = self._code_for(step)
        if code and statement.guard:
            code = f"@{negated(statement.guard)} bra {skip};\n{code}\n{skip}:"
        if code:
            self.add(code)

    def _code_for(self, step: Step) -> str:
        statement = step.statement
        if roles.is_full_barrier(statement):
            return self._barrier(step)
        code = self._note_wait(statement) if roles.is_barrier(statement) else ""
        mask = roles.warp_mask(statement)
        if mask is not None:
            code += self._warp_sync(step, mask)
        # In a kernel with a protocol, the neighbour in a warp sync may be holding a lock.
        if self._reach[statement] or (mask is not None and self._has_protocol):
            code += f"or.b64 %gr_me, %gr_me, {shadow.SILENT};"
        elif roles.is_volatile(statement):
            code += f"or.b64 %gr_me, %gr_me, {SYNCS.mask};"
        return code

    def _site(self, statement: Statement) -> Site:
        is_aligned = statement.opcode == "bar" or "aligned" in statement.modifiers
        return Site(Kind.BARRIER if is_aligned else Kind.UNALIGNED_BARRIER, statement.lines)

    def _note_wait(self, statement: Statement) -> str:
        """Returns the code that notes a barrier, so that a hang at it has a line."""
        number = self._shadowing.number_of(self._site(statement)) or 0
        offset = self._shadowing.offset + shadow.LAST_BARRIER
        return f"st.volatile.global.u32 [{RECORD}+{offset}], {number};"

    def _barrier(self, step: Step) -> str:
        statement = step.statement
        code = self._note_wait(statement)
        if self._shadowing.checks_barriers:
            code += self._call(self._site(statement))
        if self._shadowing.checks_barriers and not (step.replacement or self._keeps_alignment):
            # Lanes that arrive at different ones then meet all the same, and do not hang.
            modifiers = [each for each in statement.modifiers if each != "aligned"]
            unaligned = dataclasses.replace(statement, opcode="barrier", modifiers=modifiers)
            step.replacement = lambda: self.add(unaligned.written(statement.guard))
        return f"{code} {_counting(EPOCH)} and.b64 %gr_me, %gr_me, {~(SYNCS.mask | shadow.SILENT)};"

    def _warp_sync(self, step: Step, mask: str) -> str:
        """Returns the code that counts a sync. One of only some lanes leaves the order unknown."""
        code = f"mov.b32 %gr_x, {mask}; setp.ne.u32 %gr_if, %gr_x, 0xFFFFFFFF; "
        code += f"@%gr_if or.b64 %gr_me, %gr_me, {SYNCS.mask};"
        site = Site(Kind.WARP_SYNC, step.statement.lines)
        if step.statement.opcode == "bar":  # __syncwarp(), which a race's advice may name
            self._shadowing.warp_barriers.append(site.lines)
        if self._can_hang and _can_hang(step.statement):
            code += self._call(site)
        return code + _counting(SYNCS)

    def _call(self, site: Site, may_leave: bool = True) -> str:
        if (number := self._shadowing.number_of(site)) is None:
            return ""
        code = (
            f"{{ .param .b64 gr_word; .param .b32 gr_result; or.b64 %gm_wide, %gr_me, {number};\n"
            f"st.param.b64 [gr_word], %gm_wide; call (gr_result), {judge.BARRIER}, (gr_word);\n"
            "ld.param.b32 %gr_x, [gr_result]; }"
        )
        leave = "setp.ne.u32 %gr_if, %gr_x, 0; @%gr_if bra gm_exit;"
        return f"{code} {leave}" if may_leave and self._can_hang else code

    def at_exit(self) -> None:
        if self._shadowing.checks_barriers:
            self.add(self._call(Site(Kind.EXIT), may_leave=False))


def _can_hang(statement: Statement) -> bool:
    """Whether it is a warp sync that may wait for lanes that are at a barrier."""
    return roles.warp_mask(statement) is not None and not roles.needs_whole_warp(statement)


def _counting(field: shadow.Field) -> str:
    return (
        f"bfe.u64 %gm_wide, %gr_me, {field}; setp.ne.u64 %gr_if, %gm_wide, {field.most}; "
        f"@%gr_if add.s64 %gr_me, %gr_me, {1 << field.start};"
    )
