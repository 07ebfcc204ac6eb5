"""Which instructions of a function set a register, and which use it. Their order is ignored."""

import collections
from collections.abc import Iterable, Iterator

from .syntax import NAME, Scope, Statement

Register = tuple[Scope, str]

_WRITE_NOTHING = {"st", "red", "bra", "brx", "bar", "barrier", "call", "nanosleep"}
_READ_MEMORY = {"ld", "ldu", "atom", "ldmatrix", "tex", "tld4", "suld"}


def registers_in(statement: Statement, operands: Iterable[str]) -> list[Register]:
    found = ((statement.scope.find(n), n) for each in operands for n in NAME.findall(each))
    return [(known[0], name) for known, name in found if known and known[1].space == "reg"]


def _has_target(statement: Statement) -> bool:
    is_a_vote = statement.opcode in ("bar", "barrier") and "red" in statement.modifiers
    if not statement.operands or statement.operands[0][0] == "[":
        return False
    return is_a_vote or statement.opcode not in _WRITE_NOTHING


def targets(statement: Statement) -> list[Register]:
    return registers_in(statement, statement.operands[: _has_target(statement)])


def sources(statement: Statement) -> list[Register]:
    return registers_in(statement, statement.operands[_has_target(statement) :])


def reads_memory(statement: Statement) -> bool:
    return statement.opcode in _READ_MEMORY


class Dataflow:
    """One function's definitions and uses."""

    def __init__(self, body: list[Statement]) -> None:
        self.definers: dict[Register, list[Statement]] = collections.defaultdict(list)
        self.users: dict[Register, list[Statement]] = collections.defaultdict(list)
        for statement in body:
            for register in targets(statement):
                self.definers[register].append(statement)
            for register in sources(statement):
                self.users[register].append(statement)

    def ends_of(self, statement: Statement) -> Iterator[Statement]:
        """Yields the comparisons, accesses and branches that its result reaches, nearest first."""
        left, seen = collections.deque([statement]), {statement}
        while left:
            for user in (u for each in targets(left.popleft()) for u in self.users[each]):
                if user in seen:
                    continue
                seen.add(user)
                if user.opcode == "setp" or reads_memory(user) or not targets(user):
                    yield user
                else:
                    left.append(user)

    def behind(self, statement: Statement, operand: str) -> list[Statement]:
        """Returns the instructions that compute an operand, back to and with the loads."""
        found: dict[Statement, None] = {}
        left = registers_in(statement, [operand])
        while left:
            for definer in self.definers[left.pop()]:
                if definer not in found:
                    found[definer] = None
                    left += [] if reads_memory(definer) else sources(definer)
        return list(found)
