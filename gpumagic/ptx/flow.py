"""The control flow inside one function: which statements can follow which."""

import collections
from collections.abc import Callable, Iterable

from .syntax import Statement
from .tracing import call_of


def is_failure(statement: Statement) -> bool:
    """Whether the statement is a failed assert or a trap."""
    if statement.opcode == "call":
        return call_of(statement).callee == "__assertfail"
    return statement.opcode == "trap"


class Flow:
    """A function's statements as a graph. Each is known by its position in the body."""

    def __init__(self, body: list[Statement]) -> None:
        self._body = body

    def successors(self, position: int) -> list[int]:
        """Returns what may run after a statement. A branch's target comes first."""
        statement = self._body[position]
        following = [position + 1] if position + 1 < len(self._body) else []
        if statement.opcode == "brx":  # to any label, since its table is not kept
            return [at for at, each in enumerate(self._body) if each.text.endswith(":")] + following
        if statement.opcode == "bra":
            target = statement.scope.position_of(statement.operands[-1])
            targets = [] if target is None else [target]
            return targets + following if statement.guard else targets
        if statement.opcode in ("ret", "exit") or is_failure(statement):
            return following if statement.guard else []
        return following

    def leading_to(self, goals: Iterable[int]) -> set[int]:
        """Returns the statements from which one of the goals can be reached."""
        predecessors = collections.defaultdict(list)
        for position in range(len(self._body)):
            for successor in self.successors(position):
                predecessors[successor].append(position)
        found, left = set(), list(goals)
        while left:
            if (position := left.pop()) not in found:
                found.add(position)
                left += predecessors[position]
        return found

    def straight_to(self, position: int, wanted: Callable[[Statement], bool]) -> int | None:
        """Returns the first wanted statement on a path that has no choice in it, or None."""
        seen = set()
        while position not in seen:
            seen.add(position)
            following = self.successors(position)
            if wanted(self._body[position]) and not self._body[position].guard:
                return position
            if len(following) != 1:
                return None
            position = following[0]
        return None
