"""Branches, calls, and the ends of a thread."""

from .operands import Scope, Table
from .parsing import Instruction, UnsupportedError, align, split

CONTROL = Table()
# Results and then arguments lie at the start of the callee's frame, each aligned to this.
PARAMETER_ALIGNMENT = 16
_TRAP = 719
# The driver's own functions, and how many of their arguments are used.
_BUILT_IN = {"vprintf": ("ptx_vprintf", 2), "__assertfail": ("ptx_assertfail", 4)}


def _jump(s: Scope, label: str) -> str:
    target = s.labels[label]
    # A loop gives way now and then, since it may be waiting for another thread.
    pause = f"if (!--t->turns) {s.pause()}" if target in s.passed else ""
    return f"{pause} goto {target};"


@CONTROL.add("bra", "uni")
def _branch(i: Instruction, s: Scope) -> str:
    return _jump(s, i.operands[0])


@CONTROL.add("brx", "idx uni")
def _indexed_branch(i: Instruction, s: Scope) -> str:
    cases = (f"case {n}: {_jump(s, each)}" for n, each in enumerate(s.tables[i.operands[1]]))
    return f"switch ({s.read(i.operands[0], 'u32')}) {{ {' '.join(cases)} }} ptx_fail(t, 718);"


@CONTROL.add("ret exit trap", "uni")
def _leave(i: Instruction, s: Scope) -> str:
    how = {"ret": "ptx_return(t)", "exit": "t->state = EXITED", "trap": f"ptx_fail(t, {_TRAP})"}
    return f"{how[i.opcode]}; return;"


@CONTROL.add("nanosleep")
def _sleep(i: Instruction, s: Scope) -> str:
    """Translates a sleep into giving way. PTX allows a sleep to take no time at all."""
    return s.pause()


def _place(s: Scope, name: str) -> tuple[str, int]:
    """Returns the host's pointer to a call's argument or result, and its size."""
    if name not in s.variables or s.register(name):
        raise UnsupportedError("call with an argument that is no .param")
    variable, address = s.variables[name]
    return f"t->local + {address}", variable.size


@CONTROL.add("call", "uni")
def _call(i: Instruction, s: Scope) -> str:
    listed, name, *rest = i.operands if i.operands[0][0] == "(" else ["()", *i.operands]
    results = [_place(s, each) for each in split(listed)]
    arguments = [_place(s, each) for each in split(rest[0] if rest and rest[0][0] == "(" else "")]
    if name in _BUILT_IN:
        function, count = _BUILT_IN[name]
        values = ", ".join(f"*(u{8 * size} *)({place})" for place, size in arguments[:count])
        kept = f"*(u32 *)({results[0][0]}) = " if results else ""
        return f"{kept}{function}(t, {values}); if (t->state == EXITED) return;"
    indirect = s.register(name)
    callee = s.symbols.callee(None, f"{indirect}.u64") if indirect else s.symbols.callee(name)
    copies_in, copies_out, end = "", "", 0
    for number, (place, size) in enumerate([*results, *arguments]):
        offset = align(end, PARAMETER_ALIGNMENT)
        theirs, end = f"t->local + frame + FRAME_SIZE + {offset}", offset + size
        if number < len(results):
            copies_out += f"__builtin_memcpy({place}, {theirs}, {size});"
        else:
            copies_in += f"__builtin_memcpy({theirs}, {place}, {size});"
    resume = s.next_resume()
    return f"ptx_call(t, {callee}, {resume}); {copies_in} return; resume_{resume}:; {copies_out}"
