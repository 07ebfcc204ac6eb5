"""The check of an operation's values, such as its indices, by its library's rules."""

from ..backends.cuda import driver
from ..faults import caught
from ..libraries.hook_points import Kind, Operands
from .check import Check, Trigger


class Values(Check[Operands]):
    """Refuses an operation whose kernel would assert on its data."""

    kind, triggers = Kind.OPERATION, (Trigger.CHECK,)

    def prepare(self) -> bool:
        if (find_bad := self.call.details.judge(self.call.caller)) and not self.call.is_captured:
            with driver.relaxed():
                bad = find_bad()
            if bad is not None:
                raise caught.error_of(bad, self.call.device)
        return False
