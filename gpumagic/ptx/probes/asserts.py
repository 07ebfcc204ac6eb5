"""The probe that turns a failed assert or a trap into a recorded fault."""

import functools

from ..flow import is_failure
from ..results import Event, Place
from ..syntax import NAME, Statement, Variable
from ..tracing import call_of
from ..walker import Probe, Step


class Asserts(Probe):
    """Records the failure, and ends the thread in place of the whole context."""

    def begin(self) -> None:
        self._stored: dict[str, str] = {}  # what each call parameter was last given

    def before(self, step: Step) -> None:
        statement = step.statement
        if statement.opcode == "st" and any(m.startswith("param") for m in statement.modifiers):
            self._stored[NAME.findall(statement.operands[0])[0]] = statement.operands[1]
        if not is_failure(statement):
            return
        if statement.opcode == "trap":
            self.walker.note(Place(Event.TRAP, statement.lines), statement.guard)
        else:
            message, _, line = (self._stored.get(a, "0") for a in call_of(statement).arguments[:3])
            self._note_assert(statement, message, line)
        step.replacement = functools.partial(self.walker.leaving.fail, statement, step.position)

    def _note_assert(self, statement: Statement, message: str, line: str) -> None:
        """Adds a fault whose value is the line, above 16 bits that say which text it has."""
        origin = self.walker.trace().origin(statement, message)
        roots = origin.roots if origin else ()
        texts = tuple(each for each in roots if isinstance(each, Variable))
        self.add(
            f"mov.b32 %gm_word, {line}; "
            f"cvt.u64.u32 %gm_first, %gm_word; shl.b64 %gm_first, %gm_first, 16;"
        )
        for number, text in enumerate(texts[1:], 1):  # the optimiser may merge several asserts
            self.add(f"mov.u64 %gm_wide, {self.walker.variables.address(text.name)};")
            self.add(
                f"setp.eq.u64 %gm_if, %gm_wide, {message}; "
                f"@%gm_if or.b64 %gm_first, %gm_first, {number};"
            )
        self.walker.note(Place(Event.ASSERT, statement.lines, texts), statement.guard, "%gm_first")
