"""The check of an operation's values, such as its indices, by its library's rules."""

from ..backends.cuda import driver
from ..libraries.seams import Kind, Operands
from .check import Check, Occasion


class Values(Check[Operands]):
    """Refuses an operation whose kernel would assert on its data."""

    kind, occasions = Kind.OPERATION, (Occasion.CHECK,)

    def prepare(self) -> bool:
        if (find_bad := self.call.details.judge(self.call.caller)) and not self.call.is_captured:
            with driver.relaxed():
                error = find_bad()
            if error:
                raise error
        return False
