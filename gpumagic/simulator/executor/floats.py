"""The arithmetic of floats, their conversions, and the comparison of any type."""

from .integers import combined
from .operands import Scope, Table, flushed, is_float, narrowed, widened
from .parsing import Instruction, UnsupportedError, bits_of

FLOATS, COMPARISONS = Table(), Table()
_MODES = {"rn": "NEAREST", "rz": "TO_ZERO", "rm": "DOWN", "rp": "UP"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
# {f} makes a function's name that of its form for float.
_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "min": "ptx_extreme({0}, {1}, 0, {keep_nan})",
    "max": "ptx_extreme({0}, {1}, 1, {keep_nan})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
    "lg2": "__builtin_log2({0})",
    "ex2": "__builtin_exp2({0})",
}
_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ORDERS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_TESTS = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0})",
    "number": "!__builtin_isnan({0})",
    "notanumber": "__builtin_isnan({0})",
    "normal": "__builtin_isnormal({0}) || {0} == 0",
    "subnormal": "__builtin_isfinite({0}) && !__builtin_isnormal({0}) && {0} != 0",
}
_COMPARES = f"{' '.join(_ORDERS)} (eq|ne|lt|le|gt|ge)u num nan and or xor ftz"


def _numbers(i: Instruction, s: Scope, operand: str, kind: str) -> list[str]:
    """Returns an operand as numbers: two for a packed pair, the low half first."""
    held, single = s.read(operand, kind), kind.removesuffix("x2")
    parts = [held] if single == kind else [f"(u16){held}", f"{held} >> 16"]
    numbers = [widened(each, single) for each in parts]
    flush = i.has("ftz") and is_float(kind) and (kind != "f64" or i.opcode != "cvt")
    return [flushed(each, single) for each in numbers] if flush else numbers


def _result(i: Instruction, s: Scope, numbers: list[str]) -> str:
    """Returns the statement that rounds the numbers, and writes them to the first operand."""
    kind, mode = i.kind.removesuffix("x2"), _MODES[i.has(*_MODES) or "rn"]
    parts = []
    for number in numbers:
        number = f"(f32)({number})" if kind == "f32" else number
        number = flushed(number, kind) if i.has("ftz") else number
        number = f"ptx_saturate({number})" if i.has("sat") else number
        number = f"ptx_extreme({number}, 0, 1, 1)" if i.has("relu") else number
        parts.append(narrowed(number, kind, mode))
    write = s.write(i.operands[0], i.kind, " | (u32)".join(parts) + " << 16" * (len(parts) - 1))
    if mode == "NEAREST" or kind not in ("f32", "f64"):
        return write
    return f"ptx_rounding({mode}); {write} ptx_rounding(NEAREST);"


@FLOATS.add(" ".join(_FORMULAS), "r[nzmp] ftz sat relu approx full NaN")
def _compute(i: Instruction, s: Scope) -> str:
    operands = [_numbers(i, s, each, i.kind) for each in i.operands[1:]]
    if i.opcode in ("min", "max") and len(operands) > 2:
        raise UnsupportedError(f"{i.name} of three")
    settings = {"f": "f" * (i.kind == "f32"), "keep_nan": int(bool(i.has("NaN")))}
    formula = _FORMULAS[i.opcode]
    return _result(
        i, s, [formula.format(*each, **settings) for each in zip(*operands, strict=True)]
    )


@FLOATS.add("cvt", "r[nzmp]i? rna ftz sat relu")
def _convert(i: Instruction, s: Scope) -> str:
    if len(i.types) != 2 or (i.kind == "tf32") != bool(i.has("rna")):
        raise UnsupportedError(i.name)
    source = i.types[1]
    if i.kind == "tf32":
        bits = s.read(i.operands[1], "u32")
        rounded = f"({bits} & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFE000 : {bits} + 0x1000 & ~0x1FFF"
        return s.write(i.operands[0], "u32", rounded)
    numbers = [_numbers(i, s, each, source)[0] for each in reversed(i.operands[1:])]
    if whole := i.has(*_TO_WHOLE):
        numbers = [f"__builtin_{_TO_WHOLE[whole]}({each})" for each in numbers]
    if is_float(i.kind):
        return _result(i, s, numbers)
    width = bits_of(i.kind)
    for_nan = 1 << width - 1 if width == 64 or source == "f64" else 0
    integer = f"ptx_to_integer({numbers[0]}, {width}, {int(i.kind[0] == 's')}, {for_nan}ul)"
    return s.write(i.operands[0], i.kind, integer)


@FLOATS.add("testp", " ".join(_TESTS))
def _test(i: Instruction, s: Scope) -> str:
    return s.write(i.operands[0], "pred", _TESTS[i.modifiers[0]].format(*s.sources(i, i.kind)))


def _compared(i: Instruction, s: Scope, kind: str) -> list[str]:
    """Returns the comparison of the second and third operands, or of each of their halves."""
    word = next(each for each in i.modifiers if each not in ("and", "or", "xor", "ftz"))
    results = []
    for a, b in zip(*(_numbers(i, s, each, kind) for each in i.operands[1:3]), strict=True):
        unordered = f"__builtin_isunordered({a}, {b})"
        if word in ("num", "nan"):
            results.append("!" * (word == "num") + unordered)
        elif word.endswith("u"):
            results.append(f"({unordered} || {a} {_ORDERS[word[:2]]} {b})")
        elif word == "ne" and is_float(kind):
            results.append(f"__builtin_islessgreater({a}, {b})")
        else:
            results.append(f"({a} {_ORDERS[word]} {b})")
    return results


def _with_predicate(i: Instruction, s: Scope, result: str) -> str:
    operation = i.has("and", "or", "xor")
    return combined(operation, result, s.read(i.operands[3], "pred")) if operation else result


@COMPARISONS.add("setp", _COMPARES)
def _set_predicate(i: Instruction, s: Scope) -> str:
    results = _compared(i, s, i.kind)
    first, _, second = i.operands[0].partition("|")
    code = f"int p = {_with_predicate(i, s, results[0])};"
    if second:
        other = results[1] if len(results) > 1 else f"!{results[0]}"
        code += s.write(second, "pred", _with_predicate(i, s, other))
    return code + s.write(first, "pred", "p")


@COMPARISONS.add("set", _COMPARES)
def _set(i: Instruction, s: Scope) -> str:
    results = [_with_predicate(i, s, each) for each in _compared(i, s, i.types[1])]
    if is_float(i.kind):
        return _result(i, s, results)
    value = f"-{results[0]}" if len(results) == 1 else "{} * 0xFFFFu | {} * 0xFFFF0000u"
    return s.write(i.operands[0], i.kind, value.format(*results) if results[1:] else value)


@COMPARISONS.add("selp slct", "ftz")
def _select(i: Instruction, s: Scope) -> str:
    a, b = (s.read(each, i.kind) for each in i.operands[1:3])
    if i.opcode == "selp":
        condition = s.read(i.operands[3], "pred")
    else:
        condition = f"{_numbers(i, s, i.operands[3], i.types[1])[0]} >= 0"
    return s.write(i.operands[0], i.kind, f"{condition} ? {a} : {b}")
