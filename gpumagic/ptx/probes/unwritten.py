"""The probe that follows values from unwritten shared memory, through registers, to a store.

Correct kernels read such values and discard them, so only one that reaches an output is reported.
A value's *taint* is 0, or else the address and the site at which it was read.
"""

from .. import accesses, bounds, dataflow
from ..dataflow import Dataflow, Register
from ..syntax import Statement, unwrapped
from ..tracing import base_and_offset, number
from ..walker import Probe, Step, Walker
from . import roles

# Most bit operations, and products of integers, may mask a value out. So they pass on no taint.
# A product with a constant, and a shift to the right, do: a division is compiled to those.
_SPREADING = {"add", "sub", "mul", "mad", "fma", "div", "neg", "abs", "min", "max", "cvt", "mov"}
_SPREADING |= {"rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh", "selp", "shfl", "shr"}
_COPYING = {"ld", "mov", "cvt", "selp", "setp"}
_WRITE_UNSEEN = {"mbarrier", "mapa", "stmatrix", "wmma", "wgmma", "tcgen05"}


def _carriers(statement: Statement) -> list[str]:
    """Returns the operands whose taint an instruction's result gets."""
    opcode, given = statement.opcode, statement.operands[1:]
    if opcode not in _SPREADING or "{" in "".join(statement.operands):
        return []
    if opcode in ("mul", "mad") and statement.modifiers[-1][0] in "su":
        return given if number(given[1]) else given[2:]
    return given[: {"selp": 2, "shfl": 1}.get(opcode)]


def _end_of(store: Statement) -> list[tuple[str, int]]:
    """Returns the base and the offset just past a store, unless it is of a parameter."""
    base, offset = base_and_offset(store.operands[0])
    return [(base, offset + each.width) for each in accesses.of(store, ())]


class UnwrittenValues(Probe):
    """Gives each register that can carry such a value a second one, with its taint."""

    def __init__(self, walker: Walker) -> None:
        super().__init__(walker)
        assert walker.result.races is not None
        self._shadowing = shadowing = walker.result.races
        if not shadowing.shared:
            return
        shadowing.tracks_unwritten = not any(map(self._hides_a_write, walker.statements))
        if not shadowing.tracks_unwritten:
            shadowing.add_gap(
                "unwritten shared memory is not looked for, since not every write is seen"
            )

    def _may_be_shared(self, statement: Statement) -> bool:
        for access in accesses.of(statement, ()):
            origin = self.walker.origin_of(statement, access)
            spaces = map(bounds.space_of, origin.roots) if origin else [access.space or "shared"]
            if "shared" in spaces:
                return True
        return False

    def _hides_a_write(self, statement: Statement) -> bool:
        words = statement.modifiers
        if statement.opcode in _WRITE_UNSEEN:
            return statement.opcode != "wmma" or "store" in words
        is_asynchronous = "bulk" in words or (
            statement.opcode in ("st", "red") and "async" in words
        )
        return is_asynchronous or (roles.is_volatile(statement) and self._may_be_shared(statement))

    def begin(self) -> None:
        self._taints: dict[Register, str] = {}
        if not self._shadowing.tracks_unwritten:
            return
        body = self.walker.body
        self._flow = flow = Dataflow(body)
        self._ends = {end for each in body if each.opcode == "st" for end in _end_of(each)}
        loads = (each for each in body if each.opcode == "ld" and self._may_be_shared(each))
        left = [register for each in loads for register in dataflow.targets(each)]
        while left:
            if (register := left.pop()) not in self._taints:
                self._taints[register] = f"%gu_{len(self._taints)}"
                for user in flow.users[register]:
                    if register in dataflow.registers_in(user, _carriers(user)):
                        left += dataflow.targets(user)[:1]
        for name in self._taints.values():
            self.add(f".reg .b32 {name}; mov.u32 {name}, 0;")

    def _of(self, statement: Statement, operand: str) -> str:
        registers = dataflow.registers_in(statement, [operand])
        return self._taints.get(registers[0], "0") if registers else "0"

    def _own(self, statement: Statement) -> list[str]:
        return [self._taints[each] for each in dataflow.targets(statement) if each in self._taints]

    def before(self, step: Step) -> None:
        """Leaves a store's taint in `%gr_taint`, for the judge, or else passes taints on."""
        statement, operands = step.statement, step.statement.operands
        if statement.opcode in ("ld", "ldu", "cp") or self._may_copy_padding(statement):
            self.add("mov.u32 %gr_taint, 0;")
        elif statement.opcode in ("st", "red", "atom"):
            # A vector counts only if all of it is tainted, since it may hold a struct's padding.
            lanes = unwrapped(operands[2 if statement.opcode == "atom" else 1])
            self.add(f"mov.u32 %gr_taint, {self._of(statement, lanes[0])};")
            for lane in lanes[1:]:
                self.add(f"min.u32 %gr_taint, %gr_taint, {self._of(statement, lane)};")
        if statement.opcode != "ld":
            self._pass_on(statement)

    def _may_copy_padding(self, statement: Statement) -> bool:
        """Whether it copies a byte, or a value next to another, as the copy of a struct does."""
        if statement.opcode != "st" or not self._taints:
            return False
        address, value = statement.operands[:2]
        is_a_byte = any(each.width == 1 for each in accesses.of(statement, ()))
        if not (is_a_byte or base_and_offset(address) in self._ends):
            return False
        return all(each.opcode in _COPYING for each in self._flow.behind(statement, value))

    def _pass_on(self, statement: Statement) -> None:
        guard = statement.guard and f"@{statement.guard}"
        given = [self._of(statement, each) for each in _carriers(statement)]
        for own in self._own(statement):
            if statement.opcode == "selp":
                self.add(f"{guard} selp.b32 {own}, {', '.join(given)}, {statement.operands[3]};")
            elif statement.opcode == "shfl" and given != ["0"]:
                self.add(statement.written(statement.guard, [own, *given, *statement.operands[2:]]))
            else:
                first, *others = [each for each in given if each != "0"] or ["0"]
                self.add(f"mov.u32 %gr_x, {first};")
                for other in others:
                    self.add(f"max.u32 %gr_x, %gr_x, {other};")
                self.add(f"{guard} mov.u32 {own}, %gr_x;")

    def after(self, step: Step) -> None:
        """Gives a load's registers the taint that the judge has returned."""
        statement = step.statement
        for own in self._own(statement) if statement.opcode == "ld" else ():
            self.add(f"{statement.guard and '@' + statement.guard} mov.u32 {own}, %gr_taint;")
