"""Rewrites a kernel and the functions that it calls.

A thread keeps its first fault in registers, skips the access, and goes on: one that left early
would never reach a barrier. It writes the record as it ends. It ends early only at an assert, at a
trap, or in a loop, which a skipped access may have made endless. leaving.py says how.
"""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from . import accesses, axes, bounds, hoisting, leaving, record, strays, syntax
from .accesses import Access
from .record import RESTORE, SAVE, STATE
from .results import PLACE_BITS, TABLE, Entry, Event, Instrumented, Place
from .syntax import (
    AXES_MARKER,
    NAME,
    CannotInstrumentError,
    Function,
    Location,
    Module,
    Statement,
    Variable,
    unwrapped,
)
from .tracing import Local, Origin, Pointer, Tracer, call_of
from .variables import Variables

_MOST_REGISTERS = re.compile(r"\.maxnreg\s+(\d+)")
_BUILT_IN = ("vprintf", "__assertfail", "malloc", "free")
# A call hands the state over in the kernel's local memory, whose address is a last parameter.
_EXTRA_PARAMETERS = ".param .b64 {0}_slot, .param .b32 {0}_path"


@dataclass(frozen=True)
class Options:
    """What the host knows about a kernel."""

    pointers: Collection[Pointer]  # the arrays, whose bounds it will put in the table
    trusted: Collection[Pointer] = ()  # addresses whose accesses need no test
    views: Collection[Pointer] = ()  # arrays whose writes are tested against inner bounds too
    guesses: Collection[Pointer] = ()  # those whose every access is; see strays.py
    trust_shared: bool = False  # the compiler has laid out shared memory itself
    # Gives a variable's address in the original's module, or None if the copy is to have its own.
    address_of: Callable[[Variable], int | None] = lambda variable: None
    registers: int | None = None  # the most that a thread may use
    table_space: str = "const"  # "global" for a module whose constant memory is full


def instrument(text: str, kernel: str, options: Options) -> Instrumented:
    """Returns a copy of the kernel, alone in its module. Raises CannotInstrumentError."""
    return _Rewriter(syntax.parse(text), kernel, options).run()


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


class _Rewriter:
    def __init__(self, module: Module, kernel: str, options: Options) -> None:
        self._module, self._options = module, options
        self._functions = _reachable(module, kernel)
        pointers = {*options.pointers, *options.trusted}
        self._trace = functools.cache(functools.partial(Tracer, module, self._functions, pointers))
        self._result = Instrumented(with_inner_bounds=[*options.views, *options.guesses])
        self._statements = [each for f in self._functions for each in f.body or ()]
        self._result.state_size = axes.state_size(self._statements)
        self._callers: dict[str, tuple[Location, ...]] = {}  # the lines of each one's first call
        self._lines_of_places: list[tuple[Location, ...]] = []  # with those of their callers
        self._result.call_bits = sum(map(self._is_own_call, self._statements)).bit_length()
        self._variables = variables = Variables(
            module, self._statements, options.address_of, lambda *at: self._trace().origin(*at)
        )
        self._result.variables = variables.names()
        self._result.constants = [module.variables[name] for name in variables.copied]
        self._lines: list[str] = []
        self._add = self._lines.append
        self._tests = bounds.Tests(self._result, options.table_space, variables, self._add)

    def _is_own_call(self, statement: Statement) -> bool:
        return statement.opcode == "call" and call_of(statement).callee not in _BUILT_IN

    def run(self) -> Instrumented:
        declarations = self._variables.declarations()
        prototypes = [f"{self._head(each)};" for each in self._functions[1:]]
        for function in self._functions:
            if function.body is not None:
                self._rewrite(function, function.body)
        if len(self._result.places) >> PLACE_BITS:
            raise CannotInstrumentError("it has too many accesses")
        rows = 2 * max(1, len(self._result.entries))
        declarations += [
            f".visible .{self._options.table_space} .align 16 .u64 {TABLE}[{rows}];",
            *record.declarations(self._result, self._lines_of_places),
        ]
        self._result.text = "\n".join(
            [self._module.header, *declarations, *prototypes, *self._lines, ""]
        )
        return self._result

    def _head(self, function: Function) -> str:
        parameters = [each.declaration for each in function.parameters]
        directives = function.directives.replace(".noreturn", "" if function.body else ".noreturn")
        if function is not self._functions[0]:
            parameters += [_EXTRA_PARAMETERS.format("gm_given")] if function.body else []
        elif most := self._options.registers:
            own = [int(each) for each in _MOST_REGISTERS.findall(directives)]
            directives = f"{_MOST_REGISTERS.sub('', directives)} .maxnreg {min([most, *own])}"
        return f"{function.start}({', '.join(parameters)}) {directives}"

    def _rewrite(self, function: Function, body: list[Statement]) -> None:
        self._function, self._is_kernel = function, function is self._functions[0]
        self._body = body
        self._stored: dict[str, str] = {}  # what each call parameter was last given
        self._loops = [
            (each.loops_to, at) for at, each in enumerate(body) if each.loops_to is not None
        ]
        self._read = {
            name
            for each in body
            for name in NAME.findall(" ".join(each.operands[each.opcode not in ("st", "red") :]))
        }
        self._leaving = leaving.Leaving(function, self._functions, self._add)
        self._add(f"{self._head(function)}\n{{\n{bounds.REGISTERS}\n{STATE}")
        self._add(f"{leaving.REGISTERS}\n{leaving.START}")
        if not self._is_kernel:
            self._add(
                "ld.param.u64 %gm_slot, [gm_given_slot]; ld.param.u32 %gm_path, [gm_given_path];"
            )
            self._add(RESTORE)
        else:
            self._add("mov.u32 %gm_low, 0; mov.u32 %gm_high, 0;")
            self._add("mov.u32 %gm_place, 0; mov.u32 %gm_path, 0;")
            self._add(f".local .align 16 .b8 gm_state[{self._result.state_size}];")
            self._add("mov.u64 %gm_slot, gm_state;")
        for position, statement in enumerate(body):
            self._leaving.before(statement, position)
            self._statement(statement, position)
            self._leaving.after(position)
        self._add("gm_return: bra gm_exit;" if self._is_kernel else f"gm_return: {SAVE} ret;")
        self._add(self._leaving.exits())
        self._add("gm_exit: setp.eq.u32 %gm_if, %gm_place, 0; @%gm_if exit;")
        self._add(record.writing(self._result))
        if self._leaving.needs_whole_warps:  # the other lanes must see why this one is gone
            self._add("membar.gl;")
        self._add("exit;\n}")

    def _note(self, place: Place, condition: str, value: str = "") -> None:
        """Adds the code that keeps a fault, if the condition holds and it is the thread's first."""
        self._result.places.append(place)
        self._lines_of_places.append(place.lines + self._callers.get(self._function.name, ()))
        self._add(bounds.with_guard("eq.u32", condition, "%gm_if, %gm_place, 0"))
        self._add(f"@%gm_if or.b32 %gm_place, %gm_path, {len(self._result.places)};")
        if place.is_narrow:
            self._add(f"@%gm_if cvt.u32.u64 %gm_low, {value};")
        elif value:
            self._add(f"@%gm_if mov.b64 {{%gm_low, %gm_high}}, {value};")

    def _note_access(self, place: Place) -> None:
        """Adds the code that keeps a bad access, under the root that its test found nearest."""
        if not bounds.needs_choice(place.roots):
            return self._note(place, "%gm_bad", "%gm_first")
        for position, root in enumerate(place.roots):
            self._add(bounds.with_guard("eq.u32", "%gm_bad", f"%gm_go, %gm_nearest, {position}"))
            self._note(place._replace(nearest=root), "%gm_go", "%gm_first")

    def _statement(self, statement: Statement, position: int) -> None:
        guard = statement.guard and f"@{statement.guard}"
        if statement.loops_to is not None:
            self._poll(statement, position)
        if statement.opcode in ("ret", "exit"):
            self._add(f"{guard} bra {'gm_return' if statement.opcode == 'ret' else 'gm_exit'};")
        elif statement.opcode == "trap":
            self._note(Place(Event.TRAP, statement.lines), statement.guard)
            self._leaving.fail(statement, position)
        elif statement.opcode == "call":
            self._call(statement, position)
        elif statement.opcode == AXES_MARKER:
            origin = self._trace().origin(statement, statement.operands[0])
            axes.write_test(statement, tuple(origin.roots if origin else ()), self._add, self._note)
        elif not statement.opcode:
            self._add(statement.text)
        elif not self._leaving.barrier(statement):
            self._instruction(statement)

    def _poll(self, branch: Statement, position: int) -> None:
        """Adds, before a loop's branch back, the code that can stop the loop."""
        start = branch.loops_to or 0
        outer = [end for begin, end in self._loops if begin <= start and end > position]
        around = self._body[max(outer)].lines if outer else ()
        place = Place(Event.LOOP, branch.lines, around=around)
        self._leaving.poll(branch, position, functools.partial(self._note, place))
        if not self._leaving.can_stop(branch, position):
            self._result.can_be_stopped = False

    def _call(self, statement: Statement, position: int) -> None:
        call = call_of(statement)
        if call.callee == "__assertfail":
            self._assert(statement, *(self._stored.get(each, "0") for each in call.arguments[:3]))
            return self._leaving.fail(statement, position)
        if call.callee in _BUILT_IN:
            return self._add(statement.text)
        self._result.calls.append(statement.lines)
        callers = self._callers.get(self._function.name, ())
        self._callers.setdefault(call.callee, statement.lines + callers)
        arguments = f"({', '.join([*call.arguments, 'gm_next_slot', 'gm_next_path'])})"
        operands = [call.callee, arguments]
        if call.results:
            operands.insert(0, f"({', '.join(call.results)})")
        self._add(
            f"{_EXTRA_PARAMETERS.format('gm_next').replace(',', ';')}; {SAVE}\n"
            f"shl.b32 %gm_word, %gm_path, {self._result.call_bits};\n"
            f"or.b32 %gm_word, %gm_word, {len(self._result.calls) << PLACE_BITS & 0xFFFFFFFF};\n"
            "st.param.b64 [gm_next_slot], %gm_slot; st.param.b32 [gm_next_path], %gm_word;\n"
            f"{statement.written(statement.guard, operands)}\n{RESTORE}"
        )

    def _assert(self, statement: Statement, message: str, file: str, line: str) -> None:
        """Adds a fault whose value is the line, above 16 bits that say which text it has."""
        origin = self._trace().origin(statement, message)
        texts = tuple(
            each for each in (origin.roots if origin else ()) if isinstance(each, Variable)
        )
        self._add(
            f"mov.b32 %gm_word, {line}; "
            f"cvt.u64.u32 %gm_first, %gm_word; shl.b64 %gm_first, %gm_first, 16;"
        )
        for number, text in enumerate(texts[1:], 1):  # the optimiser may merge several asserts
            self._add(f"mov.u64 %gm_wide, {self._variables.address(text.name)};")
            self._add(
                f"setp.eq.u64 %gm_if, %gm_wide, {message}; "
                f"@%gm_if or.b64 %gm_first, %gm_first, {number};"
            )
        self._note(Place(Event.ASSERT, statement.lines, texts), statement.guard, "%gm_first")

    def _origin(self, statement: Statement, access: Access) -> tuple[Origin | None, bool]:
        """Returns where an access comes from, and whether it needs a test."""
        if access.space == "shared" and self._options.trust_shared:
            return None, False
        address = statement.operands[access.operand]
        if bounds.is_plainly_inside(address, access, self._module.variables):
            return None, False
        origin = self._trace().origin(statement, address)
        if origin is None and self._options.trust_shared:  # Triton trades addresses between threads
            origin = self._trace(through_shared=True).origin(statement, address)
        roots = (
            [r for r in origin.roots if access.space in ("", bounds.space_of(r))] if origin else []
        )
        if origin is None or not roots:
            if statement.lines not in self._result.unchecked:
                self._result.unchecked.append(statement.lines)
            return None, True
        # A caller's local memory has no name here, nor has a parameter whose address is taken.
        unnamed = [
            r
            for r in roots
            if isinstance(r, Local)
            and (r.function != self._function.name or r.variable.space != "local")
        ]
        is_trusted = bool(unnamed) or any(root in self._options.trusted for root in roots)
        return origin._replace(roots=roots), not is_trusted

    def _test_inner_bounds(self, statement: Statement, access: Access, origin: Origin) -> None:
        (root,) = origin.roots
        is_guess = root in self._options.guesses
        if is_guess or (root in self._options.views and access.event is not Event.READ):
            assert isinstance(root, Pointer)
            self._tests.load_row(Entry(root, len(access.used), origin.rounding, is_inner=True))
            strays.write_test(self._result, root, access, statement.guard, is_guess, self._add)

    def _instruction(self, statement: Statement) -> None:
        if statement.opcode == "st" and any(m.startswith("param") for m in statement.modifiers):
            self._stored[NAME.findall(statement.operands[0])[0]] = statement.operands[1]
        self._variables.refuse_escaping_address(statement)
        if conversion := self._variables.conversion(statement):
            return self._add(conversion)
        if accesses.is_unseen(statement):
            self._result.unchecked.append(statement.lines)
        tested: list[Access] = []
        for access in accesses.of(statement, self._read):
            origin, needs_test = self._origin(statement, access)
            if needs_test:
                self._tests.write(statement, access, origin)
                roots = tuple(origin.roots) if origin else ()
                place = Place(
                    access.event,
                    statement.lines,
                    roots,
                    width=access.width,
                    item=access.item,
                    used=access.used,
                    is_narrow=bool(roots) and access.is_narrow,
                    is_idempotent=accesses.is_idempotent(statement),
                    guarded=bool(statement.guard or access.length),
                    related=functools.partial(hoisting.related_lines, statement, self._body),
                )
                self._note_access(place)
                if origin and len(roots) == 1 and not access.length:
                    self._test_inner_bounds(statement, access, origin)
                self._add(f"or.pred %gm_skip, %gm_bad, {'%gm_skip' if tested else '%gm_bad'};")
                tested.append(access)
        operands = [self._variables.operand(each, self._add) for each in statement.operands]
        if not tested:
            return self._add(statement.written(statement.guard, operands))
        if tested[0].lanes:  # the whole warp makes the access, or none of it
            self._add("vote.sync.any.pred %gm_skip, %gm_skip, 0xFFFFFFFF;")
        self._add("not.pred %gm_go, %gm_skip;")
        if statement.guard:
            self._add(f"and.pred %gm_go, %gm_go, {statement.guard};")
        self._add(statement.written("%gm_go", operands))
        for name in unwrapped(operands[0]) if operands[0][0] != "[" else ():
            if (found := statement.scope.find(name)) and found[1].size in (2, 4, 8):
                self._add(f"@%gm_skip mov.b{8 * found[1].size} {name}, 0;")
