"""The instructions that move data: between registers, to and from memory, and atomically."""

from .integers import combined
from .operands import Scope, Table, c_type, flushed, is_float, narrowed, widened
from .parsing import Instruction, UnsupportedError, bits_of, split

ACCESSES = Table()
# Constant memory is global memory here, and parameters lie in local memory.
_SPACES = {"global": "global", "const": "global", "local": "local", "param": "local"}
_SPACES |= {"param::entry": "local", "param::func": "local"}
_SPACES |= {"shared": "shared", "shared::cta": "shared"}
_SPACE = " ".join(_SPACES)
# One thread runs at a time, so neither an order nor a cache changes a result.
_ORDER = "weak relaxed acquire release acq_rel sc cta cluster gpu sys gl"
_CACHE = r"nc ca cg cs lu cv wb wt L[12] L[12]::\w+"


def _space(i: Instruction) -> str:
    return _SPACES.get(i.has(*_SPACES), "generic")


def pointer(s: Scope, space: str, operand: str, size: int) -> str:
    """Returns the host's pointer for an access, which faults if it is out of range."""
    name = operand.strip("[]").partition("+")[0]
    if space == "generic" and name in s.variables and not s.register(name):
        space = _SPACES[s.variables[name][0].space]
    return f"ptx_{space}(t, {s.address(operand)}, {size})"


@ACCESSES.add("mov")
def _move(i: Instruction, s: Scope) -> str:
    target, source = i.operands
    if "{" not in target + source:
        return s.write(target, i.kind, s.read(source, i.kind))
    parts = split(target if "{" in target else source)
    width = bits_of(i.kind) // len(parts)
    if "{" in source:
        shifted = (
            f"(u64){s.read(each, f'b{width}')} << {n * width}" for n, each in enumerate(parts)
        )
        return s.write(target, i.kind, " | ".join(shifted))
    writes = (s.write(each, f"b{width}", f"v >> {n * width}") for n, each in enumerate(parts))
    return f"u64 v = {s.read(source, i.kind)}; {' '.join(writes)}"


@ACCESSES.add("ld ldu st", f"{_SPACE} {_ORDER} {_CACHE} v[248] volatile")
def _load_or_store(i: Instruction, s: Scope) -> str:
    values, address = i.operands[:2] if i.opcode != "st" else i.operands[1::-1]
    items, held = split(values), c_type(i.kind)
    size = len(items) * bits_of(i.kind) // 8
    code = [f"{held} *p = {pointer(s, _space(i), address, size)};"]
    for n, item in enumerate(items):
        store = i.opcode == "st"
        code.append(
            f"p[{n}] = {s.read(item, i.kind)};" if store else s.write(item, held, f"p[{n}]")
        )
    # Giving way keeps a warp in step, as code that relies on `volatile` expects.
    return f"{s.pause() if i.has('volatile') else ''} {{ {' '.join(code)} }}"


def _updated(i: Instruction, values: list[str]) -> str:
    """Returns what an atomic leaves in memory that held `old`."""
    operation = i.has("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
    old, (b, c) = f"old.{c_type(i.kind)}", [*values, ""][:2]
    if operation == "exch":
        return b
    if is_float(i.kind) and operation != "add":
        raise UnsupportedError(i.name)
    if i.kind == "f32":
        return flushed(f"{flushed(old, 'f32')} + {flushed(b, 'f32')}", "f32")
    if is_float(i.kind):
        kind = i.kind.removesuffix("x2")
        low = narrowed(f"{widened(old, kind)} + {widened(b, kind)}", kind)
        high = narrowed(f"{widened(f'{old} >> 16', kind)} + {widened(f'{b} >> 16', kind)}", kind)
        return low if kind == i.kind else f"{low} | (u32){high} << 16"
    return {
        "cas": f"{old} == {b} ? {c} : {old}",
        "inc": f"{old} >= {b} ? 0 : {old} + 1",
        "dec": f"!{old} || {old} > {b} ? {b} : {old} - 1",
    }.get(operation) or combined(operation, old, b)


@ACCESSES.add(
    "atom red", f"{_SPACE} {_ORDER} {_CACHE} v[248] add min max and or xor exch cas inc dec noftz"
)
def _atomic(i: Instruction, s: Scope) -> str:
    """Translates an atomic into a true one, since other streams' kernels run on other threads."""
    targets, address, *operands = ["_", *i.operands] if i.opcode == "red" else i.operands
    columns = [split(each) for each in operands[: 2 if i.has("cas") else 1]]
    held, bits = c_type(i.kind), f"u{bits_of(i.kind)}"
    size = len(columns[0]) * bits_of(i.kind) // 8
    code = f"{bits} *p = {pointer(s, _space(i), address, size)}; Register old[8], new;"
    for n, row in enumerate(zip(*columns, strict=True)):
        updated = _updated(i, [s.read(each, i.kind) for each in row]).replace("old.", f"old[{n}].")
        swap = f"__atomic_compare_exchange_n(p + {n}, &old[{n}].{bits}, new.{bits}, 0, 5, 5)"
        code += f" old[{n}].{bits} = p[{n}]; do new.{held} = {updated}; while (!{swap});"
    code += "".join(s.write(r, held, f"old[{n}].{held}") for n, r in enumerate(split(targets)))
    # Giving way lets a warp's other lanes finish what comes before, as they would on a GPU.
    condition = "" if i.opcode == "atom" else "if (t->launch->seed)"
    return f"{condition} {s.pause()} {{ {code} }}"


@ACCESSES.add("cvta", f"{_SPACE} to")
def _convert_address(i: Instruction, s: Scope) -> str:
    window = "0" if _space(i) == "global" else f"WINDOW_{_space(i)}"
    address = f"{s.address(i.operands[1])} {'-' if i.has('to') else '+'} {window}"
    return s.write(i.operands[0], i.kind, address)


@ACCESSES.add("isspacep", "global shared(::cta)? local")
def _is_in_space(i: Instruction, s: Scope) -> str:
    window = f"WINDOW_OF({s.read(i.operands[1], 'u64')})"
    if _space(i) == "global":
        return s.write(
            i.operands[0], "pred", f"{window} != WINDOW_shared && {window} != WINDOW_local"
        )
    return s.write(i.operands[0], "pred", f"{window} == WINDOW_{_space(i)}")


@ACCESSES.add("cp", f"async commit_group wait_group wait_all {_SPACE} {_CACHE}")
def _copy(i: Instruction, s: Scope) -> str:
    """Translates cp.async, which copies at once here, so that its waits have nothing to do."""
    if i.has("commit_group", "wait_group", "wait_all"):
        return ""
    target, source, whole, *rest = i.operands[: -1 if i.has("L2::cache_hint") else None]
    size, taken = int(whole, 0), whole
    if rest:
        ignores = rest[0] in s.variables and s.variables[rest[0]][0].kind == "pred"
        taken = f"{s.read(rest[0], 'pred')} ? 0 : {size}" if ignores else s.read(rest[0], "u32")
    return (
        f"u32 n = {taken}; char *p = __builtin_memset({pointer(s, 'shared', target, size)}, 0, "
        f"{size}); if (n) __builtin_memcpy(p, {pointer(s, 'global', source, size)}, n);"
    )


@ACCESSES.add("membar fence", f"{_ORDER} proxy async alias {_SPACE}")
def _fence(i: Instruction, s: Scope) -> str:
    return "__atomic_thread_fence(5);"


@ACCESSES.add("prefetch prefetchu", f"{_SPACE} {_CACHE}")
def _prefetch(i: Instruction, s: Scope) -> str:
    """Translates a prefetch, which has no effect on any result and never faults."""
    return ""


@ACCESSES.add("createpolicy", f"fractional {_CACHE}")
def _cache_policy(i: Instruction, s: Scope) -> str:
    return s.write(i.operands[0], "u64", "0")
