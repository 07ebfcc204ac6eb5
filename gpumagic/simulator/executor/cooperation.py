"""The instructions at which threads meet: barriers, and those that a whole warp executes."""

import re

from .accesses import pointer
from .integers import combined
from .operands import FRACTION_BITS, Scope, Table
from .parsing import Instruction, UnsupportedError, split

COOPERATION = Table()


def _meet(s: Scope, mask: str, *values: str) -> str:
    """Returns the statements that post a lane's values, and wait for the lanes in the mask."""
    posts = "".join(f"t->posted[{n}] = {value}; " for n, value in enumerate(values))
    return f"{posts}t->mask = {s.read(mask, 'u32')}; t->state = AT_WARP; {s.pause()}"


def _meet_whole_warp(s: Scope, *values: str) -> str:
    """Returns the same for an instruction that no lane of the warp may be missing from."""
    return f"{_meet(s, '-1', *values)} ptx_need_whole_warp(t);"


def _with_predicate(s: Scope, target: str, value: str, condition: str) -> str:
    """Returns the writes to an operand of the form `d|p`, whose predicate is optional."""
    register, _, predicate = target.partition("|")
    return s.write(predicate or "_", "pred", condition) + s.write(register, "u32", value)


@COOPERATION.add("bar barrier", "cta sync aligned arrive warp red popc and or")
def _barrier(i: Instruction, s: Scope) -> str:
    if i.has("warp"):
        return _meet(s, i.operands[0])
    target, *operands, vote = i.operands if i.has("red") else ["_", *i.operands, "0"]
    barrier, count = (s.read(each, "u32") for each in [*operands, "0"][:2])
    if i.has("arrive"):
        return f"ptx_arrive(t, {barrier});"
    wait = f"t->barrier = {barrier} % 16; t->expected = {count}; t->vote = {s.read(vote, 'pred')};"
    wait += f" t->state = AT_BARRIER; {s.pause()}"
    if not i.has("red"):
        return wait
    return wait + s.write(target, i.kind, "t->vote == t->expected" if i.has("and") else "t->vote")


@COOPERATION.add("activemask")
def _active_mask(i: Instruction, s: Scope) -> str:
    return f"t->state = AT_ACTIVEMASK; {s.pause()} {s.write(i.operands[0], 'u32', 't->mask')}"


@COOPERATION.add("shfl", "sync up down bfly idx")
def _shuffle(i: Instruction, s: Scope) -> str:
    if not i.has("sync"):
        raise UnsupportedError(i.name)
    a, b, c, _ = s.sources(i, "u32")
    lane = f"int lane = ptx_source_lane(t, SHUFFLE_{i.has('up', 'down', 'bfly', 'idx')}, {b}, {c});"
    value = "t->lanes[lane < 0 ? t->laneid : lane][0]"
    writes = _with_predicate(s, i.operands[0], value, "lane >= 0")
    return f"{_meet(s, i.operands[4], a)} {{ {lane} {writes} }}"


@COOPERATION.add("vote", "sync all any uni ballot")
def _vote(i: Instruction, s: Scope) -> str:
    if not i.has("sync"):
        raise UnsupportedError(i.name)
    ayes, noes = "ptx_lanes_with(t, 1)", "ptx_lanes_with(t, 0)"
    result = {"all": f"!{noes}", "uni": f"!{ayes} || !{noes}"}.get(i.has("all", "uni"), ayes)
    meet = _meet(s, i.operands[2], s.read(i.operands[1], "pred"))
    return meet + s.write(i.operands[0], i.kind, result)


@COOPERATION.add("match", "sync any all")
def _match(i: Instruction, s: Scope) -> str:
    same = "ptx_lanes_with(t, t->posted[0])"
    result = same if i.has("any") else f"{same} == t->mask ? t->mask : 0"
    meet = _meet(s, i.operands[2], s.read(i.operands[1], i.kind))
    return meet + _with_predicate(s, i.operands[0], result, f"{same} == t->mask")


@COOPERATION.add("elect", "sync")
def _elect(i: Instruction, s: Scope) -> str:
    first = "__builtin_ctz(t->mask)"
    return _meet(s, i.operands[1]) + _with_predicate(
        s, i.operands[0], first, f"{first} == t->laneid"
    )


@COOPERATION.add("redux", "sync add min max and or xor")
def _reduce(i: Instruction, s: Scope) -> str:
    if i.kind == "f32":
        raise UnsupportedError(i.name)
    held = "s32" if i.kind == "s32" else "u32"
    step = combined(i.has("add", "min", "max", "and", "or", "xor"), "v", f"({held})t->lanes[n][0]")
    loop = f"for (int n = 0; n < 32; n++) if (t->mask >> n & 1 && n != t->laneid) v = {step};"
    meet = _meet(s, i.operands[2], s.read(i.operands[1], held))
    return f"{meet} {{ {held} v = t->posted[0]; {loop} {s.write(i.operands[0], held, 'v')} }}"


@COOPERATION.add("ldmatrix stmatrix", "sync aligned m8n8 x[124] trans shared(::cta)?")
def _move_matrices(i: Instruction, s: Scope) -> str:
    listed, address = i.operands if i.opcode == "ldmatrix" else reversed(i.operands)
    registers, transposed = split(listed), int(bool(i.has("trans")))
    row = pointer(s, "shared" if i.has("shared", "shared::cta") else "generic", address, 16)
    has_row = f"if (t->laneid < {8 * len(registers)})"
    if i.opcode == "stmatrix":
        meet = _meet_whole_warp(s, *(s.read(each, "u32") for each in registers))
        return f"{meet} {has_row} ptx_matrix_row(t, {row}, {transposed}); {_meet_whole_warp(s)}"
    code = f"{has_row} __builtin_memcpy(t->posted, {row}, 16); {_meet_whole_warp(s)}"
    return code + "".join(
        s.write(each, "u32", f"ptx_matrix_pair(t, {n}, {transposed})")
        for n, each in enumerate(registers)
    )


@COOPERATION.add("mma", "sync aligned m16n8k(4|8|16) row col")
def _multiply_matrices(i: Instruction, s: Scope) -> str:
    form = re.search(r"k(\d+)\.row\.col\.f32\.(f16|bf16|tf32)\.\2\.f32$", i.name)
    if form is None:
        raise UnsupportedError(i.name)
    d, a, b, c = map(split, i.operands)
    code = _meet_whole_warp(s, *(s.read(each, "u32") for each in [*[*a, "0", "0"][:4], *b]))
    sums = (
        f"{s.read(each, 'f32')} + ptx_dot(t, {n}, {form[1]}, {FRACTION_BITS.get(form[2], 0)})"
        for n, each in enumerate(c)
    )
    writes = (s.write(each, "f32", f"v[{n}]") for n, each in enumerate(d))
    return f"{code} {{ f32 v[] = {{{', '.join(sums)}}}; {' '.join(writes)} }}"
