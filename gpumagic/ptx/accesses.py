"""The accesses to memory that an instruction makes."""

from collections.abc import Collection
from typing import NamedTuple

from .results import Event
from .syntax import Statement, unwrapped
from .tracing import item_size, number

_SPACES = ("global", "shared", "local", "const")
_EVENTS = {"ld": Event.READ, "ldu": Event.READ, "st": Event.WRITE}
_EVENTS |= {"atom": Event.UPDATE, "red": Event.UPDATE}
_MATRIX_ROW = 16  # bytes


class Access(NamedTuple):
    """One access. It must be aligned to `width`, and its bytes that matter must be in bounds."""

    event: Event
    operand: int  # which of the instruction's operands holds the address
    space: str  # empty for a generic address
    width: int
    item: int  # the bytes of one lane
    used: range  # the bytes that matter
    length: str = ""  # a register with the number of bytes, if that varies
    lanes: int = 0  # for a warp-wide instruction, how many lanes give an address

    @property
    def is_narrow(self) -> bool:
        """Whether only 32 bits of its address count, as in shared memory."""
        return self.space not in ("", "global")


def _space(statement: Statement) -> str:
    words = (word.removesuffix("::cta") for word in statement.modifiers)
    return next((word for word in words if word in _SPACES), "")


def is_unseen(statement: Statement) -> bool:
    """Whether the instruction reaches global memory in a way that is not checked."""
    words = {statement.opcode, *statement.modifiers}
    fragment = statement.opcode == "wmma" and bool(words & {"load", "store"})
    return fragment or {"bulk", "global"} <= words or bool(words & {"tex", "tld4", "suld", "sust"})


def is_idempotent(statement: Statement) -> bool:
    """Whether it is an atomic that changes nothing when it is repeated, or that takes a lock."""
    return not {"min", "max", "and", "or", "exch", "cas"}.isdisjoint(statement.modifiers)


def of(statement: Statement, read: Collection[str]) -> list[Access]:
    """Returns an instruction's accesses. `read` holds the registers that the function reads."""
    opcode, operands, words = statement.opcode, statement.operands, statement.modifiers
    at = next((n for n, each in enumerate(operands) if each[0] == "["), None)
    if at is None or any(word.startswith(("param", "shared::cluster", "bulk")) for word in words):
        return []
    if opcode in _EVENTS and "async" not in words:
        item = item_size(statement)
        count = next((int(word[1:]) for word in words if word in ("v2", "v4", "v8")), 1)
        lanes = list(range(count))
        if opcode in ("ld", "ldu") and count > 1:
            # The optimiser widens three aligned loads into one of four, whose last is never read.
            lanes = [n for n, name in enumerate(unwrapped(operands[0])) if name in read] or [0]
        used = range(lanes[0] * item, (lanes[-1] + 1) * item)
        return [Access(_EVENTS[opcode], at, _space(statement), count * item, item, used)]
    if opcode == "cp" and "global" in words:
        return _copy(statement)
    if opcode in ("ldmatrix", "stmatrix") and "m8n8" in words:
        event = Event.READ if opcode == "ldmatrix" else Event.WRITE
        count = next(int(word[1:]) for word in words if word in ("x1", "x2", "x4"))
        whole = range(_MATRIX_ROW)
        return [Access(event, at, _space(statement), _MATRIX_ROW, 2, whole, lanes=8 * count)]
    return []


def _copy(statement: Statement) -> list[Access]:
    """Returns both sides of a cp.async. One that is masked reads 0 bytes."""
    width = number(statement.operands[2]) or 0
    rest = statement.operands[3 : -1 if "L2::cache_hint" in statement.modifiers else None]
    target = Access(Event.WRITE, 0, "shared", width, 4, range(width))
    size = number(rest[0]) if rest else width
    if size is None:
        return [Access(Event.READ, 1, "global", width, 4, range(1), length=rest[0]), target]
    return [Access(Event.READ, 1, "global", width, 4, range(size)), target] if size else [target]
