"""The arithmetic and logic of integers and predicates."""

from .operands import Scope, Table
from .parsing import Instruction, UnsupportedError, bits_of

INTEGERS = Table()
_OPERATORS = {"and": "&", "or": "|", "xor": "^"}


def clamped(value: str, kind: str) -> str:
    """Returns an integer, brought into the range of that type."""
    most = 2 ** (bits_of(kind) - (kind[0] == "s")) - 1
    low, high = f"-(s128){most}ul - 1" if kind[0] == "s" else "0", f"(s128){most}ul"
    return f"({{ s128 v = {value}; v < {low} ? {low} : v > {high} ? {high} : v; }})"


def combined(operation: str, a: str, b: str) -> str:
    """Returns the result of an operation that atomics and reductions have too."""
    if operation in ("min", "max"):
        return f"({a} {'<' if operation == 'min' else '>'} {b} ? {a} : {b})"
    return f"({a} {(_OPERATORS | {'add': '+'})[operation]} {b})"


def _sum(i: Instruction, s: Scope, kind: str, a: str, sign: str, b: str) -> str:
    """Returns the statement that adds or subtracts, with the carry where it is asked for."""
    carry = f" {sign} t->carry" if i.opcode.endswith("c") else ""
    if i.has("sat"):
        return s.write(i.operands[0], kind, clamped(f"(s128){a} {sign} {b}", kind))
    if not i.has("cc"):
        return s.write(i.operands[0], kind, f"{a} {sign} {b}{carry}")
    bits = bits_of(kind)
    total = f"u128 v = (u128)(u{bits}){a} {sign} (u{bits}){b}{carry};"
    return f"{total} t->carry = v >> {bits} & 1; {s.write(i.operands[0], kind, 'v')}"


@INTEGERS.add("add sub addc subc", "sat cc")
def _add(i: Instruction, s: Scope) -> str:
    a, b = s.sources(i, i.kind)
    return _sum(i, s, i.kind, a, "+" if i.opcode.startswith("add") else "-", b)


@INTEGERS.add("mul mad madc mul24 mad24", "lo hi wide cc")
def _multiply(i: Instruction, s: Scope) -> str:
    a, b = (s.read(each, i.kind) for each in i.operands[1:3])
    bits, sign = bits_of(i.kind), i.kind[0]
    if i.opcode.endswith("24"):
        a, b, bits = f"({a} << 8 >> 8)", f"({b} << 8 >> 8)", 16
    product = f"(({sign}{128 if bits == 64 and i.has('hi') else 64}){a} * {b})"
    product = f"({product} >> {bits})" if i.has("hi") else product
    kind = f"{sign}{2 * bits}" if i.has("wide") else i.kind
    if i.opcode.startswith("mul"):
        return s.write(i.operands[0], kind, product)
    return _sum(i, s, kind, product, "+", s.read(i.operands[3], kind))


@INTEGERS.add("div rem")
def _divide(i: Instruction, s: Scope) -> str:
    """Translates a division. A GPU raises nothing for 0, nor for the least integer over -1."""
    a, b = s.sources(i, i.kind)
    result, by_minus_one = (f"{a} / {b}", f"-{a}") if i.opcode == "div" else (f"{a} % {b}", "0")
    if i.kind[0] == "s":
        result = f"{b} == -1 ? {by_minus_one} : {result}"
    return s.write(i.operands[0], i.kind, f"!{b} ? -1 : {result}")


@INTEGERS.add("and or xor min max", "relu")
def _combine(i: Instruction, s: Scope) -> str:
    result = combined(i.opcode, *s.sources(i, i.kind))
    return s.write(i.operands[0], i.kind, combined("max", result, "0") if i.has("relu") else result)


@INTEGERS.add("abs neg not cnot popc clz brev sad")
def _simple(i: Instruction, s: Scope) -> str:
    (a, b, c, *_), bits = [*s.sources(i, i.kind), "", ""], bits_of(i.kind)
    result = {
        "abs": f"{a} < 0 ? -{a} : {a}",
        "neg": f"-{a}",
        "not": f"!{a}" if i.kind == "pred" else f"~{a}",
        "cnot": f"!{a}",
        "popc": f"__builtin_popcountl({a})",
        "clz": f"{a} ? __builtin_clzl({a}) - {64 - bits} : {bits}",
        "brev": f"ptx_brev({a}, {bits})",
        "sad": f"{c} + ({a} < {b} ? {b} - {a} : {a} - {b})",
    }[i.opcode]
    return s.write(i.operands[0], i.kind, result)


@INTEGERS.add("bfind", "shiftamt")
def _find_bit(i: Instruction, s: Scope) -> str:
    a, top = s.read(i.operands[1], i.kind), "(63 - __builtin_clzl(v))"
    found = f"{bits_of(i.kind) - 1} - {top}" if i.has("shiftamt") else top
    return f"u64 v = {a} < 0 ? ~{a} : {a}; {s.write(i.operands[0], 'u32', f'v ? {found} : -1')}"


@INTEGERS.add("shl shr")
def _shift(i: Instruction, s: Scope) -> str:
    a, count = s.read(i.operands[1], i.kind), s.read(i.operands[2], "u32")
    shifted = f"(u64){a} << {count}" if i.opcode == "shl" else f"{a} >> {count}"
    beyond = f"-({a} < 0)" if i.opcode == "shr" else "0"
    return s.write(i.operands[0], i.kind, f"{count} < {bits_of(i.kind)} ? {shifted} : {beyond}")


@INTEGERS.add("shf", "l r clamp wrap")
def _funnel_shift(i: Instruction, s: Scope) -> str:
    low, high, count = s.sources(i, "u32")
    count = combined("min", count, "32") if i.has("clamp") else f"({count} & 31)"
    both = f"((u64){high} << 32 | {low})"
    shifted = f"{both} << {count} >> 32" if i.has("l") else f"{both} >> {count}"
    return s.write(i.operands[0], "u32", shifted)


@INTEGERS.add("bfe bfi")
def _bit_field(i: Instruction, s: Scope) -> str:
    arguments = [s.read(each, i.kind) for each in i.operands[1:-2]]
    arguments += [*(s.read(each, "u32") for each in i.operands[-2:]), str(bits_of(i.kind))]
    arguments += [str(int(i.kind[0] == "s"))] * (i.opcode == "bfe")
    return s.write(i.operands[0], i.kind, f"ptx_{i.opcode}({', '.join(arguments)})")


@INTEGERS.add("prmt")
def _permute(i: Instruction, s: Scope) -> str:
    return s.write(i.operands[0], "u32", f"ptx_prmt({', '.join(s.sources(i, 'u32'))})")


@INTEGERS.add("lop3")
def _look_up(i: Instruction, s: Scope) -> str:
    inputs, table = s.sources(i, "u32")[:3], int(i.operands[4], 0)
    terms = [
        " & ".join("~" * (not row >> 2 - place & 1) + each for place, each in enumerate(inputs))
        for row in range(8)
        if table >> row & 1
    ]
    return s.write(i.operands[0], "u32", " | ".join(terms) or "0")


@INTEGERS.add("dp4a")
def _dot(i: Instruction, s: Scope) -> str:
    (a, b, c), (first, second) = s.sources(i, "u32"), (kind[0] for kind in i.types)
    terms = [f"({first}8)({a} >> {at}) * ({second}8)({b} >> {at})" for at in range(0, 32, 8)]
    return s.write(i.operands[0], "u32", " + ".join([c, *terms]))


@INTEGERS.add("cvt", "sat")
def _convert(i: Instruction, s: Scope) -> str:
    if len(i.types) != 2:
        raise UnsupportedError(i.name)
    value = s.read(i.operands[1], i.types[1])
    return s.write(i.operands[0], i.kind, clamped(value, i.kind) if i.has("sat") else value)
