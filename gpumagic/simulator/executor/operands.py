"""The names in one function, and its operands as C expressions."""

import re
from collections import ChainMap
from collections.abc import Callable
from typing import Protocol

from .parsing import Instruction, UnsupportedError, Variable, align, bits_of, literal_bits

FRACTION_BITS = {"f16": 10, "bf16": 7}
_LEAST_NORMAL = {"f16": "0x1p-14", "bf16": "0x1p-126", "f32": "0x1p-126", "f64": "0x1p-1022"}
_LANE = "(1ul << t->laneid)"
_SPECIAL = {
    **{
        f"%{name}.{axis}": f"t->{'launch->' * name.startswith('n')}{name}[{number}]"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for number, axis in enumerate("xyz")
    },
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), "ptx_clock(t)"),
    "%laneid": "t->laneid",
    "%warpid": "t->warpid",
    "%smid": "0",
    "WARP_SZ": "32",
    "%lanemask_eq": _LANE,
    "%lanemask_lt": f"({_LANE} - 1)",
    "%lanemask_le": f"(2 * {_LANE} - 1)",
    "%lanemask_gt": f"-(2 * {_LANE})",
    "%lanemask_ge": f"-{_LANE}",
    "%dynamic_smem_size": "t->launch->dynamic_shared",
    "%envreg1": "(t->launch->workspace >> 32)",
    "%envreg2": "t->launch->workspace",
}


class Symbols(Protocol):
    """What a function needs from the kernel that it is a part of."""

    def address_of(self, name: str) -> str:
        """Returns the address of a module's variable or function, in its own space."""

    def place_shared(self, variable: Variable) -> str:
        """Returns the address of a shared variable."""

    def callee(self, name: str | None, pointer: str = "") -> str:
        """Returns the C pointer to a function by its name, or else by its address."""


def c_type(kind: str) -> str:
    """Returns the C type that holds a PTX type. A half is held as its bits."""
    return kind if kind[0] in "us" or kind in ("f32", "f64") else f"u{bits_of(kind)}"


def is_float(kind: str) -> bool:
    return "f" in kind


def flushed(number: str, kind: str) -> str:
    return f"({'f32' if kind == 'f32' else 'f64'})ptx_flush({number}, {_LEAST_NORMAL[kind]})"


def widened(bits: str, kind: str) -> str:
    """Returns a float as a number that C can compute with."""
    return f"ptx_widen({bits}, {FRACTION_BITS[kind]})" if kind in FRACTION_BITS else bits


def narrowed(number: str, kind: str, mode: str = "NEAREST") -> str:
    """Returns a number as the C type that holds a float of that kind."""
    if kind in FRACTION_BITS:
        return f"ptx_narrow({number}, {FRACTION_BITS[kind]}, {mode})"
    return number


class Scope:
    """One function's registers, variables and labels, as its translation goes along."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.register_count = 1  # the first is the sink, `_`
        self.frame_size = 0
        self.resumes = 0
        self.variables: ChainMap[str, tuple[Variable, str]] = ChainMap()  # with address or register
        self.labels: ChainMap[str, str] = ChainMap()
        self.tables: ChainMap[str, list[str]] = ChainMap()
        self.passed: set[str] = set()  # the labels so far, to which a branch makes a loop

    def declare(self, variable: Variable, alignment: int = 1) -> None:
        if variable.space == "reg":
            prefix, _, count = variable.name.removesuffix(">").partition("<")
            for name in [f"{prefix}{n}" for n in range(int(count))] if count else [prefix]:
                self.variables[name] = variable, f"r[{self.register_count}]"
                self.register_count += 1
        elif variable.space == "shared":
            self.variables[variable.name] = variable, self.symbols.place_shared(variable)
        elif variable.space in ("param", "local"):
            offset = align(self.frame_size, max(variable.alignment, alignment))
            self.variables[variable.name] = variable, f"(frame + {offset})"
            self.frame_size = offset + variable.size
        else:
            raise UnsupportedError(f".{variable.space} inside a function")

    def next_resume(self) -> int:
        self.resumes += 1
        return self.resumes

    def pause(self) -> str:
        """Returns a statement at which the other threads get their turn."""
        return f"YIELD({self.next_resume()})"

    def register(self, name: str) -> str | None:
        variable, place = self.variables.get(name, (None, ""))
        return place if variable and variable.space == "reg" else "r[0]" if name == "_" else None

    def read(self, operand: str, kind: str) -> str:
        held = c_type(kind)
        if operand.startswith("!"):
            return f"!{self.read(operand[1:].strip(), kind)}"
        if register := self.register(operand):
            return f"{register}.{held}"
        if operand.lstrip("-")[0].isdigit():
            bits = literal_bits(operand, kind)
            if held[0] == "f":
                return f"(Register){{{bits:#x}ul}}.{held}"
            return str(int(bits != 0)) if kind == "pred" else f"(({held}){bits:#x}ul)"
        return f"(({held}){_SPECIAL.get(operand) or self.address(operand)})"

    def sources(self, instruction: Instruction, kind: str) -> list[str]:
        """Returns all the operands but the first, as one type."""
        return [self.read(each, kind) for each in instruction.operands[1:]]

    def write(self, operand: str, kind: str, value: str) -> str:
        register, held = self.register(operand), c_type(kind)
        if register is None:
            raise UnsupportedError(f"a write to {operand}")
        if kind == "pred":
            return f"{register}.u64 = ({value}) != 0;"
        return f"{register}.{held if held[0] == 'f' else 'u64'} = ({held})({value});"

    def address(self, operand: str) -> str:
        """Returns the address in an operand such as `[%rd1+8]` or `table`."""
        found = re.fullmatch(r"([\w$%.]+)(?:\+?(-?\w+))?", operand.strip("[]"))
        if found is None:
            raise UnsupportedError(f"the operand {operand}")
        name, offset = found.groups()
        if name[0].isdigit() or self.register(name):
            base = self.read(name, "u64")
        elif name in self.variables:
            base = self.variables[name][1]
        else:
            base = self.symbols.address_of(name)
        return f"({base} + {offset})" if offset else base


Translator = Callable[[Instruction, Scope], str]


class Table:
    """The instructions that can be translated, each with the modifiers that it understands."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[re.Pattern[str], Translator]] = {}

    def add(self, opcodes: str, modifiers: str = "") -> Callable[[Translator], Translator]:
        """Returns a decorator. `modifiers` is a list of regular expressions."""

        def register(translator: Translator) -> Translator:
            known = re.compile("|".join(modifiers.split()))
            self._entries |= dict.fromkeys(opcodes.split(), (known, translator))
            return translator

        return register

    def find(self, instruction: Instruction) -> Translator | None:
        known, translator = self._entries.get(instruction.opcode, (None, None))
        return translator if known and all(map(known.fullmatch, instruction.modifiers)) else None
