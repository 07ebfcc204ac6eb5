"""What each instruction means for the order between threads. In doubt, a race is missed."""

import enum
import re
from collections.abc import Iterator

from .. import dataflow
from ..dataflow import Dataflow
from ..syntax import NAME, Statement

_STRONG = {"volatile", "relaxed", "acquire", "release", "acq_rel", "mmio"}
_WITH_A_MASK = {"shfl", "vote", "match", "redux", "elect"}
_OF_A_WHOLE_WARP = {"mma", "wmma", "ldmatrix", "stmatrix", "movmatrix", "wgmma"}
# These use each operand, whatever the thread, so they cannot discard an invented load.
_ARITHMETIC = {"add", "sub", "mul", "mad", "fma", "div", "neg", "abs", "cvt", "mov", "rcp"}
_ARITHMETIC |= {"sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh", "min", "max"}
_INDEX = re.compile(r"%(tid\.[xyz]|ctaid\.[xyz])")


class Reach(enum.IntEnum):
    """Which threads an instruction may order in a way that the words cannot follow."""

    NONE = 0
    BLOCK = 1
    GRID = 2


def is_barrier(statement: Statement) -> bool:
    """Whether it is a barrier between warps of one block, with or without a count."""
    words = set(statement.modifiers)
    return statement.opcode in ("bar", "barrier") and not words & {"warp", "cluster"}


def is_full_barrier(statement: Statement) -> bool:
    operands = len(statement.operands) - (2 if "red" in statement.modifiers else 0)
    return is_barrier(statement) and operands == 1


def warp_mask(statement: Statement) -> str | None:
    """Returns the lanes that an instruction brings together, or None if it is no warp sync."""
    if statement.opcode in _OF_A_WHOLE_WARP:
        return "-1"
    if statement.opcode in _WITH_A_MASK or (
        statement.opcode == "bar" and "warp" in statement.modifiers
    ):
        return statement.operands[-1] if "sync" in statement.modifiers else "0"
    return None


def needs_whole_warp(statement: Statement) -> bool:
    return statement.opcode in _OF_A_WHOLE_WARP


def is_volatile(statement: Statement) -> bool:
    """Whether it is a load or a store that is meant to meet other threads'."""
    is_strong = not _STRONG.isdisjoint(statement.modifiers)
    return statement.opcode in ("ld", "st") and is_strong and "local" not in statement.modifiers


def is_passed_on(statement: Statement) -> bool:
    """Whether it gives a value to a call or to the caller, which may do anything with it."""
    return statement.opcode == "st" and statement.modifiers[0].startswith("param")


def reach_of(statement: Statement, flow: Dataflow) -> Reach:
    """Returns how far an instruction may reach, as a part of a lock, a flag or a grid sync."""
    opcode, words = statement.opcode, set(statement.modifiers)
    if opcode in ("membar", "fence"):
        return Reach.GRID if words & {"gl", "gpu", "sys", "cluster"} else Reach.BLOCK
    if opcode in ("barrier", "mbarrier") and any("cluster" in word for word in words):
        return Reach.GRID
    if opcode == "mbarrier" or (is_barrier(statement) and not is_full_barrier(statement)):
        return Reach.BLOCK
    if opcode != "atom" and not (opcode == "ld" and is_volatile(statement)):
        return Reach.NONE
    ends = list(flow.ends_of(statement))
    is_compared = any(each.opcode == "setp" or is_passed_on(each) for each in ends)
    if not (is_compared or (ends and words & {"acquire", "acq_rel"})):
        return Reach.NONE
    return Reach.BLOCK if any(word.startswith("shared") for word in words) else Reach.GRID


def only_decides(load: Statement, flow: Dataflow) -> bool:
    """Whether a load's value only decides a branch or feeds a CAS, as a test of a flag does."""
    return all(each.opcode == "setp" or "cas" in each.modifiers for each in flow.ends_of(load))


def may_be_invented(load: Statement, position: int, body: list[Statement], flow: Dataflow) -> bool:
    """Whether the compiler may have made every thread load what only some were to.

    It can do that only at a fixed address. The load was wanted if its value goes straight to a
    store, or into a running total before any other path joins.
    """
    if not _is_fixed(load, flow):
        return False
    carried, has_joined = set(dataflow.targets(load)), False
    for later in _certain_path(body, position):
        has_joined = has_joined or later.text.endswith(":")
        uses_it = not later.guard and not carried.isdisjoint(dataflow.sources(later))
        if uses_it and later.opcode in ("st", "red", "atom"):
            return False
        is_a_product_of_integers = later.opcode in ("mul", "mad") and later.modifiers[-1][0] in "su"
        carried -= set(dataflow.targets(later))
        if uses_it and later.opcode in _ARITHMETIC and not is_a_product_of_integers:
            if not has_joined and _accumulates(later, flow):
                return False
            carried.update(dataflow.targets(later))
    return True


def _is_fixed(load: Statement, flow: Dataflow) -> bool:
    """Whether a load's address is a constant: no thread index, loaded value or loop moves it."""
    for each in flow.behind(load, load.operands[1]):
        names = NAME.findall(each.operands[-1])
        is_special = any(name[0] == "%" and not each.scope.find(name) for name in names)
        if dataflow.reads_memory(each) or is_special or _accumulates(each, flow):
            return False
    return True


def _accumulates(statement: Statement, flow: Dataflow) -> bool:
    """Whether it computes a register from that register's own earlier value."""
    if not any(len(flow.definers[each]) > 1 for each in dataflow.targets(statement)):
        return False
    return any(statement in flow.behind(statement, each) for each in statement.operands[1:])


def _certain_path(body: list[Statement], position: int) -> Iterator[Statement]:
    """Yields what every thread runs after a position, up to the first branch that has a choice."""
    skipping_to = None
    for statement in body[position + 1 :]:
        if skipping_to is not None:
            if statement.text == skipping_to:
                skipping_to = None
        elif statement.opcode == "bra" and not statement.guard:
            skipping_to = f"{statement.operands[0]}:"
        elif statement.opcode in ("bra", "brx", "ret", "exit"):
            return
        else:
            yield statement


def loads_updated_by(store: Statement, flow: Dataflow) -> list[Statement]:
    """Returns the loads from a store's own address that its value is computed from."""
    address, value = store.operands[:2]
    behind = flow.behind(store, value)
    return [each for each in behind if each.opcode == "ld" and each.operands[1] == address]


def indices_in(statement: Statement, address: str, flow: Dataflow, is_kernel: bool) -> set[str]:
    """Returns what an address depends on: indices such as "tid.x", and "data" for any load."""
    found = set()
    for each in flow.behind(statement, address):
        found.update(_INDEX.findall(each.text))
        is_an_argument = is_kernel and "param" in each.modifiers and "retval" not in each.text
        if dataflow.reads_memory(each) and not is_an_argument:
            found.add("data")
    return found
