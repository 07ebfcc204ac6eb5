"""Translates one kernel, and the functions that it calls, to C."""

import itertools
from collections.abc import Iterator

from .accesses import ACCESSES
from .control import CONTROL, PARAMETER_ALIGNMENT
from .cooperation import COOPERATION
from .floats import COMPARISONS, FLOATS
from .integers import INTEGERS
from .operands import Scope, is_float
from .parsing import (
    FIRST_FUNCTION,
    Block,
    Function,
    Instruction,
    Label,
    Module,
    UnsupportedError,
    Variable,
    align,
)

_FRAME_ALIGNMENT = 128
_INVALID_PC = 718


def parameter_offsets(kernel: Function) -> list[int]:
    offsets, end = [], 0
    for each in kernel.parameters:
        offsets.append(align(end, each.alignment))
        end = offsets[-1] + each.size
    return offsets


def _statement(instruction: Instruction, scope: Scope) -> str:
    arithmetic = FLOATS if any(map(is_float, instruction.types)) else INTEGERS
    tables = arithmetic, COMPARISONS, ACCESSES, CONTROL, COOPERATION
    translator = next(filter(None, (table.find(instruction) for table in tables)), None)
    if translator is None:
        raise UnsupportedError(instruction.name)
    guard = f"if ({scope.read(instruction.guard, 'pred')}) " if instruction.guard else ""
    return f"{guard}{{ {translator(instruction, scope)} }}"


class _Program:
    """A kernel's translation, which grows as its code names functions and shared variables."""

    def __init__(self, module: Module, kernel: str) -> None:
        self._module = module
        self._wanted = [kernel]
        self._shared: dict[int, tuple[Variable, str]] = {}  # by the variable's identity
        self._shared_size = 0
        self._labels = itertools.count()

    def address_of(self, name: str) -> str:
        if name in self._module.functions:
            return f"{self._module.address_of_function(name)}ul"
        if name in self._module.offsets:
            return f"(t->launch->variables + {self._module.offsets[name]})"
        if name not in self._module.variables:
            raise UnsupportedError(name)
        return self.place_shared(self._module.variables[name])

    def place_shared(self, variable: Variable) -> str:
        if not variable.size:
            return "(FIRST_SHARED + (u64)t->launch->static_shared)"
        if id(variable) not in self._shared:
            offset = align(self._shared_size, variable.alignment)
            self._shared_size = offset + variable.size
            self._shared[id(variable)] = variable, f"(FIRST_SHARED + {offset}ul)"
        return self._shared[id(variable)][1]

    def callee(self, name: str | None, pointer: str = "") -> str:
        functions = self._module.functions
        if name is None:
            choices = "".join(
                f"{pointer} == {FIRST_FUNCTION + number}ul ? {self.callee(each.name)} : "
                for number, each in enumerate(functions.values())
                if not each.is_kernel
            )
            return f"({choices}(ptx_fail(t, {_INVALID_PC}), (const Function *)0))"
        if name not in functions:
            raise UnsupportedError(f"call of {name}")
        if name not in self._wanted:
            self._wanted.append(name)
        return f"&function_{self._wanted.index(name)}"

    def source(self) -> str:
        # The list grows while it is read.
        bodies = [
            self._function(number, self._module.functions[name])
            for number, name in enumerate(self._wanted)
        ]
        declared = [f"static const Function function_{n};" for n in range(len(bodies))]
        exports = [
            "const Function *const kernel = &function_0;",
            f"const u32 static_shared = {align(self._shared_size, 16)};",
        ]
        return "\n".join([*declared, *bodies, *exports])

    def _function(self, number: int, function: Function) -> str:
        scope = Scope(self)
        if function.is_kernel:
            for each, offset in zip(function.parameters, parameter_offsets(function), strict=True):
                scope.variables[each.name] = each, f"{offset}ul"
        else:
            for each in [*function.results, *function.parameters]:
                if each.space != "param":
                    raise UnsupportedError(f"a .{each.space} parameter of {function.name}")
                scope.declare(each, PARAMETER_ALIGNMENT)
        body = "\n".join(self._block(function.parse(), scope))
        resumes = " ".join(f"case {n}: goto resume_{n};" for n in range(1, scope.resumes + 1))
        frame_size = align(scope.frame_size, _FRAME_ALIGNMENT)
        return (
            f"static void code_{number}(Thread *t, Register *r) {{\n"
            f"enum {{ FRAME_SIZE = {frame_size} }}; u64 frame = t->frame;\n"
            f"switch (t->resume) {{ {resumes} }}\n{body}\nptx_return(t);\n}}\n"
            f"static const Function function_{number} = "
            f"{{code_{number}, {scope.register_count}, {frame_size}}};"
        )

    def _block(self, block: Block, scope: Scope) -> Iterator[str]:
        outside = scope.variables, scope.labels, scope.tables
        labels = [each.name for each in block.body if isinstance(each, Label)]
        scope.variables = scope.variables.new_child()
        scope.labels = scope.labels.new_child({n: f"label_{next(self._labels)}" for n in labels})
        scope.tables = scope.tables.new_child(block.tables)
        for variable in block.variables:
            scope.declare(variable)
        for each in block.body:
            if isinstance(each, Block):
                yield from self._block(each, scope)
            elif isinstance(each, Label):
                scope.passed.add(scope.labels[each.name])
                yield f"{scope.labels[each.name]}:;"
            else:
                yield _statement(each, scope)
        scope.variables, scope.labels, scope.tables = outside


def translate(module: Module, kernel: str) -> str:
    """Returns C that exports `kernel` and `static_shared`, or raises UnsupportedError."""
    return _Program(module, kernel).source()
