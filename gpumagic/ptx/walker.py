"""Walks through a kernel and the functions that it calls, and lets each probe add its code.

A thread keeps its first fault in registers, skips the access, and goes on: one that left early
would never reach a barrier. It writes the record as it ends. It ends early only at an assert, at a
trap, or in a loop, which a skipped access may have made endless. leaving.py says how.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import axes, bounds, record
from .accesses import Access
from .leaving import Leaving
from .options import Options
from .results import PLACE_BITS, TABLE, Instrumented, Place
from .syntax import NAME, CannotInstrumentError, Function, Location, Module, Statement
from .tracing import Origin, Tracer, call_of
from .variables import Variables

_MOST_REGISTERS = re.compile(r"\.maxnreg\s+(\d+)")
_BUILT_IN = ("vprintf", "__assertfail", "malloc", "free")
# A call hands the state over in the kernel's local memory, whose address is a last parameter.
_EXTRA_PARAMETERS = ".param .b64 {0}_slot, .param .b32 {0}_path"


@dataclass
class Step:
    """A statement on its way through the probes."""

    statement: Statement
    position: int  # in its function's body
    guard: str  # which a probe may narrow, so that the statement is skipped
    replacement: Callable[[], object] | None = None  # adds other code in its place


class Probe:
    """One kind of check. Its methods add code through the walker, in the order of the probes."""

    state_size = 0  # the bytes of local memory through which its registers pass a call

    def __init__(self, walker: "Walker") -> None:
        self.walker, self.add = walker, walker.add

    def begin(self) -> None:
        """Adds what a function starts with, such as registers."""

    def before(self, step: Step) -> None:
        """Adds what comes before a statement, and may change the step."""

    def after(self, step: Step) -> None:
        """Adds what comes after a statement."""

    def at_exit(self) -> None:
        """Adds what each thread does as it ends."""

    def handover(self, address: str, is_saving: bool) -> str:
        """Returns the code that saves its state at a local address, or restores it from there."""
        return ""

    def declarations(self) -> list[str]:
        """Returns its variables and functions, once every statement has been seen."""
        return []


def _reachable(module: Module, kernel: str) -> list[Function]:
    if kernel not in module.functions:
        raise CannotInstrumentError("its PTX has no such kernel")
    found = [module.functions[kernel]]
    for function in found:  # which grows as it is read
        for statement in function.body or ():
            if statement.opcode != "call":
                continue
            callee = module.functions.get(name := call_of(statement).callee)
            if callee is None:
                raise CannotInstrumentError("it calls a function through a pointer")
            if callee.body is None and name not in _BUILT_IN:
                raise CannotInstrumentError(f"it calls {name}, which is linked in from elsewhere")
            if callee not in found:
                found.append(callee)
    return found


def _is_own_call(statement: Statement) -> bool:
    return statement.opcode == "call" and call_of(statement).callee not in _BUILT_IN


class Walker:
    """Writes the instrumented module. Its public attributes are what the probes share."""

    # Of the function that is being rewritten:
    function: Function
    body: list[Statement]
    read: set[str]  # the registers that it reads
    leaving: Leaving

    def __init__(self, module: Module, kernel: str, options: Options) -> None:
        self.module, self.options = module, options
        self.functions = _reachable(module, kernel)
        self.statements = [each for f in self.functions for each in f.body or ()]
        pointers = {*options.pointers, *options.trusted}
        self.trace = functools.cache(functools.partial(Tracer, module, self.functions, pointers))
        self.variables = variables = Variables(
            module, self.statements, options.address_of, lambda *at: self.trace().origin(*at)
        )
        self.result = Instrumented(
            call_bits=sum(map(_is_own_call, self.statements)).bit_length(),
            variables=variables.names(),
            in_place={module.variables[name]: at for name, at in variables.in_place.items()},
            constants=[module.variables[name] for name in variables.copied],
            with_inner_bounds=[*options.views, *options.guesses],
            state_size=axes.state_size(self.statements),
        )
        self._lines: list[str] = []
        self.add = self._lines.append
        self._callers: dict[str, tuple[Location, ...]] = {}  # the lines of each one's first call
        self._lines_of_places: list[tuple[Location, ...]] = []  # with those of their callers

    @property
    def is_in_kernel(self) -> bool:
        return self.function is self.functions[0]

    def lines_of(self, statement: Statement) -> tuple[Location, ...]:
        """Returns a statement's lines, and those of the first call of its function."""
        return statement.lines + self._callers.get(self.function.name, ())

    def origin_of(self, statement: Statement, access: Access) -> Origin | None:
        """Returns the arrays that an access may reach, or None if it may reach any."""
        address = statement.operands[access.operand]
        origin = self.trace().origin(statement, address)
        if origin is None and self.options.trust_shared:  # Triton trades addresses between threads
            origin = self.trace(through_shared=True).origin(statement, address)
        if origin is None:
            return None
        roots = [each for each in origin.roots if access.space in ("", bounds.space_of(each))]
        return origin._replace(roots=roots) if roots else None

    def note(self, place: Place, condition: str, value: str = "") -> None:
        """Adds the code that keeps a fault, if the condition holds and it is the thread's first."""
        self.result.places.append(place)
        self._lines_of_places.append(place.lines + self._callers.get(self.function.name, ()))
        self.add(bounds.with_guard("eq.u32", condition, "%gm_if, %gm_place, 0"))
        self.add(f"@%gm_if or.b32 %gm_place, %gm_path, {len(self.result.places)};")
        if place.is_narrow:
            self.add(f"@%gm_if cvt.u32.u64 %gm_low, {value};")
        elif value:
            self.add(f"@%gm_if mov.b64 {{%gm_low, %gm_high}}, {value};")

    def run(self, kinds: Sequence[type[Probe]]) -> Instrumented:
        self._probes = [kind(self) for kind in kinds]
        declarations = self.variables.declarations()
        prototypes = [f"{self._head(each)};" for each in self.functions[1:]]
        for function in self.functions:
            if function.body is not None:
                self._rewrite(function, function.body)
        if len(self.result.places) >> PLACE_BITS:
            raise CannotInstrumentError("it has too many accesses")
        own = [each for probe in self._probes for each in probe.declarations()]
        space, words = self.options.table_space, self.result.table_words
        declarations += [
            f".visible .{space} .align 16 .u64 {TABLE}[{words}];",
            *record.declarations(self.result, self._lines_of_places),
        ]
        parts = [self.module.header, *declarations, *own, *prototypes, *self._lines, ""]
        self.result.text = "\n".join(parts)
        return self.result

    def _head(self, function: Function) -> str:
        parameters = [each.declaration for each in function.parameters]
        directives = function.directives.replace(".noreturn", "" if function.body else ".noreturn")
        if function is not self.functions[0]:
            parameters += [_EXTRA_PARAMETERS.format("gm_given")] if function.body else []
        elif most := self.options.registers:
            own = [int(each) for each in _MOST_REGISTERS.findall(directives)]
            directives = f"{_MOST_REGISTERS.sub('', directives)} .maxnreg {min([most, *own])}"
        return f"{function.start}({', '.join(parameters)}) {directives}"

    def _handover(self, is_saving: bool) -> str:
        """Returns the code that saves the thread's state for a call, or restores it."""
        code, offset = record.SAVE if is_saving else record.RESTORE, self.result.state_size
        for probe in self._probes:
            code += probe.handover(f"[%gm_slot+{offset}]", is_saving)
            offset += probe.state_size
        return code

    def _rewrite(self, function: Function, body: list[Statement]) -> None:
        self.function, self.body = function, body
        self.read = {
            name
            for each in body
            for name in NAME.findall(" ".join(each.operands[each.opcode not in ("st", "red") :]))
        }
        self.leaving = Leaving(function, self.functions, self.add)
        self._begin()
        for position, statement in enumerate(body):
            step = Step(statement, position, statement.guard)
            for probe in self._probes:
                probe.before(step)
            if step.replacement is None:
                self._statement(step)
            else:
                step.replacement()
            for probe in reversed(self._probes):
                probe.after(step)
        self._end()

    def _begin(self) -> None:
        self.add(f"{self._head(self.function)}\n{{\n{bounds.REGISTERS}\n{record.STATE}")
        for probe in self._probes:
            probe.begin()
        if not self.is_in_kernel:
            self.add(
                "ld.param.u64 %gm_slot, [gm_given_slot]; ld.param.u32 %gm_path, [gm_given_path];"
            )
            self.add(self._handover(is_saving=False))
            return
        size = self.result.state_size + sum(probe.state_size for probe in self._probes)
        self.add("mov.u32 %gm_low, 0; mov.u32 %gm_high, 0;")
        self.add("mov.u32 %gm_place, 0; mov.u32 %gm_path, 0;")
        self.add(f".local .align 16 .b8 gm_state[{size}];")
        self.add("mov.u64 %gm_slot, gm_state;")

    def _end(self) -> None:
        if self.is_in_kernel:
            self.add("gm_return: bra gm_exit;")
        else:
            self.add(f"gm_return: {self._handover(is_saving=True)} ret;")
        self.add(self.leaving.exits())
        self.add("gm_exit:")
        for probe in self._probes:
            probe.at_exit()
        self.add("setp.eq.u32 %gm_if, %gm_place, 0; @%gm_if exit;")
        self.add(record.writing(self.result))
        if self.leaving.needs_whole_warps:  # the other lanes must see why this one is gone
            self.add("membar.gl;")
        self.add("exit;\n}")

    def _statement(self, step: Step) -> None:
        statement = step.statement
        if statement.opcode in ("ret", "exit"):
            guard = statement.guard and f"@{statement.guard}"
            self.add(f"{guard} bra {'gm_return' if statement.opcode == 'ret' else 'gm_exit'};")
        elif _is_own_call(statement):
            self._call(statement)
        elif statement.opcode in ("", "call"):
            self.add(statement.text)
        elif conversion := self.variables.conversion(statement):
            self.add(conversion)
        else:
            self.variables.refuse_escaping_address(statement)
            operands = [self.variables.operand(each, self.add) for each in statement.operands]
            self.add(statement.written(step.guard, operands))

    def _call(self, statement: Statement) -> None:
        call = call_of(statement)
        self.result.calls.append(statement.lines)
        self._callers.setdefault(call.callee, self.lines_of(statement))
        arguments = f"({', '.join([*call.arguments, 'gm_next_slot', 'gm_next_path'])})"
        operands = [call.callee, arguments]
        if call.results:
            operands.insert(0, f"({', '.join(call.results)})")
        self.add(
            f"{_EXTRA_PARAMETERS.format('gm_next').replace(',', ';')}; {self._handover(True)}\n"
            f"shl.b32 %gm_word, %gm_path, {self.result.call_bits};\n"
            f"or.b32 %gm_word, %gm_word, {len(self.result.calls) << PLACE_BITS & 0xFFFFFFFF};\n"
            "st.param.b64 [gm_next_slot], %gm_slot; st.param.b32 [gm_next_path], %gm_word;\n"
            f"{statement.written(statement.guard, operands)}\n{self._handover(False)}"
        )
