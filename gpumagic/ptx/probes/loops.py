"""The probe that lets a thread leave a loop, at an interrupt or after a fault."""

import functools

from .. import leaving
from ..results import Event, Place
from ..walker import Probe, Step


class Loops(Probe):
    """Polls the stop word in each loop, and keeps threads together where they leave."""

    def begin(self) -> None:
        body = enumerate(self.walker.body)
        self._loops = [(each.loops_to, at) for at, each in body if each.loops_to is not None]
        self.add(f"{leaving.REGISTERS}\n{leaving.START}")

    def before(self, step: Step) -> None:
        walker, statement = self.walker, step.statement
        walker.leaving.before(statement, step.position)
        if walker.leaving.may_leave_at(statement):
            step.replacement = functools.partial(walker.leaving.barrier, statement)
        if (start := statement.loops_to) is None:
            return
        outer = [end for begin, end in self._loops if begin <= start and end > step.position]
        around = walker.body[max(outer)].lines if outer else ()
        place = Place(Event.LOOP, statement.lines, around=around)
        walker.leaving.poll(statement, step.position, functools.partial(walker.note, place))
        if not walker.leaving.can_stop(statement, step.position):
            walker.result.can_be_stopped = False

    def after(self, step: Step) -> None:
        self.walker.leaving.after(step.position)
