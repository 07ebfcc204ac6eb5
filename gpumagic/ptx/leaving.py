"""How threads leave a kernel early: at a failed assert, at a trap, or out of an endless loop.

A thread that simply exits releases only the barriers that wait for the whole block. So:

- Before an instruction that needs all of a warp's lanes, such as `mma`, the lanes check that none
  has left. If one has, they all leave.
- A thread stays for as long as it may still reach a counted barrier or a `wgmma`, which other warps
  would wait at. It only notes that it wants to leave, and goes on. The whole block then leaves
  together, at its next full barrier.
- A loop with no full barrier is left only after a failed assert, which may have been all that kept
  it from being endless. Every thread then leaves it at the same turn.
"""

from collections.abc import Callable
from typing import NamedTuple

from .flow import Flow, is_failure
from .results import RECORD, STOP_OFFSET, Stop
from .syntax import Function, Statement, negated

REGISTERS = ".reg .b32 %gm_turns, %gm_stop, %gm_resume; .reg .pred %gm_leaving;"
START = "mov.u32 %gm_turns, 0; mov.u32 %gm_resume, 0; mov.pred %gm_leaving, 0;"
STOP_WORD = f"[{RECORD}+{STOP_OFFSET}]"

_TURNS_PER_POLL = 1 << 10
# After another thread's bad access, a loop gets this long to end, so that all bad threads count.
_TURNS_OF_PATIENCE = 1 << 17
_NEED_A_WARP = {"mma", "wmma", "ldmatrix", "stmatrix", "movmatrix"}
_NEED_WARPS = {"wgmma", "setmaxnreg"}
# Leaving would leak tensor memory, or take away shared memory that another block is using.
_NEED_AN_ORDERLY_END = {"tcgen05", "mapa"}


def setting(flag: Stop) -> str:
    """Returns the store that sets a flag. For an atomic, the assembler adds a warp's reduction."""
    return f"st.volatile.global.u8 [{RECORD}+{STOP_OFFSET + flag.bit_length() // 8}], 1;"


def _barrier_operands(statement: Statement) -> int:
    """Returns 1 for a barrier of the whole block, 2 for a counted one, and otherwise 0."""
    words = set(statement.modifiers)
    if statement.opcode not in ("bar", "barrier") or words & {"warp", "cluster"}:
        return 0
    return len(statement.operands) - (2 if "red" in words else 0)


def _is_full_barrier(statement: Statement) -> bool:
    return _barrier_operands(statement) == 1 and "red" not in statement.modifiers


def _holds_others_up(statement: Statement) -> bool:
    """Whether other warps would wait in vain for a thread that never runs the statement."""
    needs_others = statement.opcode in _NEED_WARPS | _NEED_AN_ORDERLY_END
    return needs_others or _barrier_operands(statement) == 2


class _Resumption(NamedTuple):
    """A branch to a failed assert, whose other way a thread takes if it may not leave yet."""

    failure: int  # the assert's position
    fails_if: str  # a predicate
    label: str  # of the other way


class Leaving:
    """Writes the code by which a function's threads leave. `functions` begins with the kernel."""

    def __init__(
        self, function: Function, functions: list[Function], add: Callable[[str], object]
    ) -> None:
        self._body, self._add = function.body or [], add
        everything = [each for f in functions for each in f.body or ()]
        opcodes = {each.opcode for each in everything}
        self.needs_whole_warps = bool(opcodes & _NEED_A_WARP)
        self._has_wgmma = "wgmma" in opcodes
        self._flow = Flow(self._body)
        self._staying: set[int] = set()  # the positions at which a thread may not leave alone
        self._leaves_at_barriers = False
        self._may_fail = any(map(is_failure, everything))
        if any(map(_holds_others_up, everything)):
            self._staying = self._find_staying(function, functions)
            self._leaves_at_barriers = not opcodes & _NEED_AN_ORDERLY_END
        self._resumptions = self._find_resumptions() if self._staying else {}
        self._is_warp_checked = False

    def _find_staying(self, function: Function, functions: list[Function]) -> set[int]:
        if function is not functions[0]:  # its caller may go on to anything
            return set(range(len(self._body)))
        calls_may = any(_holds_others_up(each) for f in functions[1:] for each in f.body or ())
        return self._flow.leading_to(
            position
            for position, each in enumerate(self._body)
            if _holds_others_up(each) or (calls_may and each.opcode == "call")
        )

    def _find_resumptions(self) -> dict[int, _Resumption]:
        found = {}
        for position, branch in enumerate(self._body):
            ways = self._flow.successors(position)
            if branch.opcode != "bra" or len(ways) != 2 or branch.scope.outer is not None:
                continue
            if_taken, if_not = (self._flow.straight_to(way, is_failure) for way in ways)
            if if_taken is not None and if_not is None and ways[1] in self._staying:
                found[position] = _Resumption(if_taken, branch.guard, f"gm_passed_{position}")
            elif if_not is not None and if_taken is None and ways[0] in self._staying:
                opposite = negated(branch.guard)
                found[position] = _Resumption(if_not, opposite, branch.operands[-1])
        return found

    def can_stop(self, branch: Statement, position: int) -> bool:
        """Whether a thread can get out of the loop that the branch closes."""
        if position not in self._staying:
            return True
        loop = self._body[branch.loops_to : position]
        return self._leaves_at_barriers and any(map(_is_full_barrier, loop))

    def before(self, statement: Statement, position: int) -> None:
        """Adds what must come before a statement, and before its tests."""
        if position in self._resumptions:
            self._add(
                f"@{self._resumptions[position].fails_if} mov.u32 %gm_resume, {position + 1};"
            )
        if statement.opcode in ("bra", "brx", "call", "trap") or statement.text.endswith(":"):
            self._is_warp_checked = False
        elif statement.opcode in _NEED_A_WARP and position not in self._staying:
            if not self._is_warp_checked:
                self._leave_if_a_lane_has(statement.guard, position)
            self._is_warp_checked = self._is_warp_checked or not statement.guard

    def after(self, position: int) -> None:
        """Adds what must come after a statement."""
        if position in self._resumptions:
            self._add(f"gm_passed_{position}:")

    def _leave_if_a_lane_has(self, guard: str, position: int) -> None:
        whole = f"gm_whole_{position}"
        if guard:
            self._add(f"mov.pred %gm_if, {guard.lstrip('!')};")
            self._add(f"@{'' if guard[0] == '!' else '!'}%gm_if bra {whole};")
        # A lane that has exited gives a 0. With no stop, the program itself has ended that lane.
        self._add(
            "mov.pred %gm_if, 1; vote.sync.ballot.b32 %gm_word, %gm_if, 0xFFFFFFFF;\n"
            f"setp.eq.u32 %gm_if, %gm_word, 0xFFFFFFFF; @%gm_if bra {whole};\n"
            f"ld.volatile.global.u32 %gm_stop, {STOP_WORD}; setp.ne.u32 %gm_if, %gm_stop, 0;\n"
            f"vote.sync.any.pred %gm_if, %gm_if, 0xFFFFFFFF; @%gm_if bra gm_stopped;\n{whole}:"
        )

    def poll(self, branch: Statement, position: int, note_loop: Callable[[str], object]) -> None:
        """Adds, before a loop's branch back, a look at the stop word every so many turns.

        `note_loop` adds the code that records the loop if a predicate holds.
        """
        stays, done = position in self._staying, f"gm_polled_{position}"
        self._add("add.u32 %gm_turns, %gm_turns, 1;")
        self._add(f"and.b32 %gm_word, %gm_turns, {_TURNS_PER_POLL - 1};")
        self._add("setp.eq.u32 %gm_go, %gm_word, 0;")
        if stays:  # with no branch, which would make the assembler serialise wgmma
            self._add(f"mov.u32 %gm_stop, 0; @%gm_go ld.volatile.global.u32 %gm_stop, {STOP_WORD};")
        else:
            self._add(f"@!%gm_go bra {done}; ld.volatile.global.u32 %gm_stop, {STOP_WORD};")
        self._add(f"setp.eq.u32 %gm_bad, %gm_stop, {Stop.INTERRUPTED.value};")
        note_loop("%gm_bad")
        at_once = Stop.INTERRUPTED | Stop.FAILED
        self._add(
            f"and.b32 %gm_word, %gm_turns, {_TURNS_OF_PATIENCE - 1}; "
            "setp.ne.u32 %gm_if, %gm_word, 0; "
            f"@%gm_if and.b32 %gm_stop, %gm_stop, {at_once.value};\n"
            # A skipped access of its own may have made the loop endless.
            "or.b32 %gm_stop, %gm_stop, %gm_place; setp.ne.and.u32 %gm_if, %gm_stop, 0, %gm_go;"
        )
        if not stays:
            self._add(f"@%gm_if bra gm_stopped;\n{done}:")
            return
        self._add("or.pred %gm_leaving, %gm_leaving, %gm_if;")
        if self._may_fail and self._leaves_at_barriers and not self.can_stop(branch, position):
            self._add(f"mov.u32 %gm_stop, 0; @%gm_go ld.volatile.global.u32 %gm_stop, {STOP_WORD};")
            self._add(f"and.b32 %gm_stop, %gm_stop, {Stop.FAILED.value};")
            self._add("setp.ne.u32 %gm_if, %gm_stop, 0; @%gm_if bra gm_block_stopped;")

    def fail(self, statement: Statement, position: int) -> None:
        """Adds the end of a thread whose assert has failed, or that traps. It stops all loops."""
        guard = statement.guard and f"@{statement.guard}"
        self._add(f"{guard} {setting(Stop.FAILED)}")
        if statement.guard and position in self._staying:
            self._add(f"{guard} mov.pred %gm_leaving, 1;")
            return
        for branch, resumption in self._resumptions.items():
            if resumption.failure == position:
                self._add(
                    f"setp.eq.u32 %gm_if, %gm_resume, {branch + 1}; @%gm_if mov.u32 %gm_resume, 0; "
                    f"@%gm_if mov.pred %gm_leaving, 1; @%gm_if bra {resumption.label};"
                )
        self._add(f"{guard} bra gm_exit;")

    def may_leave_at(self, statement: Statement) -> bool:
        """Whether the statement is a full barrier at which the whole block may have to leave."""
        return self._leaves_at_barriers and _is_full_barrier(statement)

    def barrier(self, statement: Statement) -> None:
        """Adds such a barrier."""
        is_aligned = statement.opcode == "bar" or "aligned" in statement.modifiers
        name = "barrier.red.or.aligned.pred" if is_aligned else "barrier.red.or.pred"
        guard = statement.guard and f"@{statement.guard}"
        self._add("mov.pred %gm_if, 0;")
        self._add(f"{guard} {name} %gm_if, {statement.operands[0]}, %gm_leaving;")
        self._add(f"@%gm_if {'bra.uni' if is_aligned else 'bra'} gm_block_stopped;")

    def exits(self) -> str:
        """Returns the labels at which stopped threads arrive. They lead on to `gm_exit`."""
        lines = []
        if self._leaves_at_barriers:
            lines.append("gm_block_stopped:")
            if self._has_wgmma:  # without this wait, the assembler serialises every wgmma
                lines.append("wgmma.wait_group.sync.aligned 0;")
        lines.append("gm_stopped: setp.eq.u32 %gm_if, %gm_place, 0;")
        lines.append(f"@%gm_if {setting(Stop.CUT_SHORT)}")
        return "\n".join(lines)
