"""Traces each address back to the arrays that it may come from.

A value is a set of sums of roots, so that `a + (b - a)` is `b`. Order is ignored: a register holds
whatever any instruction writes to it, and a function's parameter whatever any call passes.
"""

import re
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from .syntax import Function, Module, Scope, Statement, Variable, unwrapped

_MOST_SUMS = 24
_MOST_ROUNDING = 128
_WRITE_NOTHING = {"st", "red", "bra", "brx", "bar", "barrier", "ret", "setp", "cp", "prefetch"}
_UNKNOWN_RESULT = {"ld", "ldu", "atom", "shfl", "ldmatrix", "tex", "suld", "alloca", "mapa"}


class Pointer(NamedTuple):
    """The place of an array's address among a kernel's parameters."""

    parameter: int
    offset: int = 0  # in bytes, inside a struct


class Local(NamedTuple):
    """One function's local memory."""

    function: str
    variable: Variable


Root = Pointer | Variable | Local


class _Sum(NamedTuple):
    terms: frozenset[tuple[Root, int]] = frozenset()  # each root with its factor
    opaque: bool = False  # it holds something of unknown origin, which may be an address


class _Value(NamedTuple):
    sums: frozenset[_Sum] = frozenset()
    mixed: frozenset[Root] = frozenset()  # roots that went in by other means than adding
    rounding: int = 1  # the low bits of a root have been looked at, up to this alignment

    def roots(self) -> frozenset[Root]:
        return self.mixed.union(root for each in self.sums for root, _ in each.terms)


class Origin(NamedTuple):
    """The arrays that an address may point into, the likeliest first."""

    roots: list[Root]
    rounding: int


_NOTHING = _Value()
_NUMBER = _Value(frozenset({_Sum()}))
_OPAQUE = _Value(frozenset({_Sum(opaque=True)}))
_TOO_MANY = _Value(_OPAQUE.sums, rounding=2 * _MOST_ROUNDING)


def _of(root: Root) -> _Value:
    return _Value(frozenset({_Sum(frozenset({(root, 1)}))}))


def _merged(sums: frozenset[_Sum], a: _Value, b: _Value) -> _Value:
    if len(sums) > _MOST_SUMS or _TOO_MANY in (a, b):
        return _TOO_MANY
    return _Value(sums, a.mixed | b.mixed, max(a.rounding, b.rounding))


def _either(a: _Value, b: _Value) -> _Value:
    return a if a == b else _merged(a.sums | b.sums, a, b)


def _added(a: _Value, b: _Value, sign: int = 1) -> _Value:
    if b == _NUMBER:
        return a
    sums = set()
    for left in a.sums:
        for right in b.sums:
            factors = dict(left.terms)
            for root, factor in right.terms:
                factors[root] = factors.get(root, 0) + sign * factor
            terms = frozenset(each for each in factors.items() if each[1])
            sums.add(_Sum(terms, left.opaque or right.opaque))
    return _merged(frozenset(sums), a, b)


def _scrambled(values: list[_Value], rounding: int = 1) -> _Value:
    """Returns the result of an operation that is no sum, such as a shift."""
    if not (roots := frozenset().union(*(each.roots() for each in values))):
        return _TOO_MANY if _TOO_MANY in values else _NUMBER
    return _Value(_OPAQUE.sums, roots, max(rounding, *(each.rounding for each in values)))


def number(operand: str) -> int | None:
    return int(operand.rstrip("U"), 0) if re.fullmatch(r"-?(0x\w+|[1-9]\d*|0)U?", operand) else None


def base_and_offset(operand: str) -> tuple[str, int]:
    """Splits an address such as `[%rd1+-8]`."""
    found = re.fullmatch(r"(.+?)(?:\+?((?<=\+)-?\w+|-\w+))?", operand.strip("[]"))
    assert found is not None
    return found[1], number(found[2] or "0") or 0


def item_size(statement: Statement) -> int:
    """Returns the bytes of the type that an instruction moves."""
    for word in reversed(statement.modifiers):
        if found := re.fullmatch(r"(?:[busf]|bf)(\d+)(x2)?", word):
            return int(found[1]) // (4 if found[2] else 8)
    return 0


class Call(NamedTuple):
    """The operands of a call."""

    results: list[str]
    callee: str
    arguments: list[str]


def call_of(statement: Statement) -> Call:
    operands = statement.operands
    results, callee, *rest = operands if operands[0][0] == "(" else ["()", *operands]
    return Call(unwrapped(results), callee, unwrapped(rest[0]) if rest else [])


class Tracer:
    """The origins of the addresses in a kernel, which is the first of the functions.

    With `through_shared`, a word that is loaded from shared memory is any that is stored there.
    """

    def __init__(
        self,
        module: Module,
        functions: list[Function],
        pointers: Collection[Pointer],
        through_shared: bool = False,
    ) -> None:
        self._through_shared = through_shared
        self._module, self._pointers = module, pointers
        self._kernel = functions[0]
        self._values: dict[Hashable, _Value] = {}
        self._cells: dict[Hashable, set[int]] = {}  # the offsets written in each call parameter
        self._aliases: dict[Hashable, tuple[str, int]] = {}  # registers that address a parameter
        self._function_of = {each: f for f in functions for each in f.body or () if each.opcode}
        self._changed = True
        while self._changed:
            self._changed = False
            for statement in self._function_of:
                self._follow(statement)

    def origin(self, statement: Statement, operand: str) -> Origin | None:
        """Returns where an address comes from, or None if it may come from anywhere."""
        value = self._read(statement, base_and_offset(operand)[0])
        roots: set[Root] = set()
        for terms, opaque in value.sums:
            if [factor for _, factor in terms] == [1]:
                roots.update(root for root, _ in terms)
            elif terms or opaque:
                return None
        ordered = [*sorted(roots, key=repr), *sorted(value.mixed - roots, key=repr)]
        return Origin(ordered, value.rounding) if roots else None

    def _key(self, scope: Scope, name: str) -> Hashable:
        found = scope.find(name)
        return found and (found[0], name)

    def _read(self, statement: Statement, operand: str) -> _Value:
        name = base_and_offset(operand)[0]
        if found := statement.scope.find(name):
            if found[1].space == "reg":
                return self._values.get((found[0], name), _NOTHING)
            return _of(Local(self._function_of[statement].name, found[1]))
        return _of(self._module.variables[name]) if name in self._module.variables else _NUMBER

    def _include(self, key: Hashable, value: _Value) -> None:
        old = self._values.get(key, _NOTHING)
        if (new := _either(old, value)) != old:
            self._values[key], self._changed = new, True

    def _follow(self, statement: Statement) -> None:
        opcode, operands = statement.opcode, statement.operands
        if opcode == "call":
            self._follow_call(statement)
        elif opcode in ("ld", "st") and any(m.startswith("param") for m in statement.modifiers):
            self._follow_parameter(statement)
        elif self._through_shared and opcode in ("ld", "st") and "shared" in statement.text:
            self._follow_shared(statement)
        elif operands and opcode not in _WRITE_NOTHING and operands[0][0] != "[":
            targets = unwrapped(operands[0])
            value = self._result(statement, whole=len(targets) == 1)
            for name in targets:
                self._include(self._key(statement.scope, name), value)
            self._note_alias(statement)

    def _follow_shared(self, statement: Statement) -> None:
        is_word = item_size(statement) == 8
        for name in unwrapped(statement.operands[statement.opcode == "st"]):
            if statement.opcode == "ld":
                stored = self._values.get("shared", _NOTHING)
                self._include(self._key(statement.scope, name), stored if is_word else _OPAQUE)
            elif (value := self._read(statement, name)).roots() or is_word:
                self._include("shared", value)

    def _result(self, statement: Statement, whole: bool) -> _Value:
        opcode, sources = statement.opcode, statement.operands[1:]
        if opcode in _UNKNOWN_RESULT:
            return _OPAQUE
        if opcode != "mov" and any(re.fullmatch(r"b?f\d\d.*|pred", m) for m in statement.modifiers):
            return _NUMBER
        values = [self._read(statement, name) for each in sources for name in unwrapped(each)]
        if opcode == "mov" and not (whole and len(values) == 1):
            return _either(_OPAQUE, _scrambled(values))  # an address may travel in halves
        if opcode in ("mov", "cvt", "cvta"):
            return values[0]
        if opcode in ("add", "or", "xor", "sub"):
            return _added(values[0], values[1], -1 if opcode == "sub" else 1)
        if opcode in ("neg", "not"):
            return _added(_NUMBER, values[0], -1)
        if opcode == "mad":
            return _added(values[2], _scrambled(values[:2]))
        if opcode in ("selp", "slct", "min", "max"):
            return _either(values[0], values[1])
        if opcode == "and" and (mask := number(sources[1])) is not None:
            bits = 8 * item_size(statement)
            if (mask := mask % 2**bits) >> bits - 8:  # it keeps the high bits, as p & ~3 does
                rounding = min(mask & -mask, _MOST_ROUNDING) if values[0].roots() else 1
                return values[0]._replace(rounding=max(values[0].rounding, rounding))
            return _scrambled(values, min(1 << mask.bit_length(), _MOST_ROUNDING))
        return _scrambled(values) if opcode != "and" else _either(_OPAQUE, _scrambled(values))

    def _parameter_at(self, statement: Statement, operand: str) -> tuple[str, int] | None:
        name, offset = base_and_offset(operand)
        if (found := statement.scope.find(name)) and found[1].space == "param":
            return name, offset
        alias = self._aliases.get(self._key(statement.scope, name))
        return alias and (alias[0], alias[1] + offset)

    def _note_alias(self, statement: Statement) -> None:
        """Notes a register that holds a parameter's address, through which a struct is read."""
        target, *sources = statement.operands
        step = number(sources[1]) if statement.opcode == "add" else 0
        if statement.opcode not in ("mov", "add") or step is None:
            return
        if place := self._parameter_at(statement, sources[0]):
            self._aliases[self._key(statement.scope, target)] = place[0], place[1] + step

    def _follow_parameter(self, statement: Statement) -> None:
        is_load = statement.opcode == "ld"
        listed, address = statement.operands[:2] if is_load else statement.operands[1::-1]
        place = self._parameter_at(statement, address)
        for lane, name in enumerate(unwrapped(listed)):
            if place is None:
                self._include(self._key(statement.scope, name), _OPAQUE if is_load else _NOTHING)
                continue
            key, offset = (
                self._key(statement.scope, place[0]),
                place[1] + lane * item_size(statement),
            )
            if not is_load:
                self._put(key, offset, self._read(statement, name))
            elif (value := self._argument(statement, place[0], offset)) is not None:
                self._include(self._key(statement.scope, name), value)
            else:
                self._include(
                    self._key(statement.scope, name), self._values.get((key, offset), _NOTHING)
                )

    def _argument(self, statement: Statement, name: str, offset: int) -> _Value | None:
        """Returns the value of one of the kernel's own parameters, or None for a call's."""
        names = [each.name for each in self._kernel.parameters]
        if self._function_of[statement] is not self._kernel or name not in names:
            return None
        pointer = Pointer(names.index(name), offset)
        return _of(pointer) if pointer in self._pointers else _OPAQUE

    def _put(self, key: Hashable, offset: int, value: _Value) -> None:
        self._cells.setdefault(key, set()).add(offset)
        self._include((key, offset), value)

    def _pass(self, sources: Iterable[Hashable], targets: Iterable[Hashable]) -> None:
        for source, target in zip(sources, targets, strict=False):
            for offset in list(self._cells.get(source, ())):
                self._put(target, offset, self._values.get((source, offset), _NOTHING))

    def _follow_call(self, statement: Statement) -> None:
        call = call_of(statement)
        callee = self._module.functions[call.callee]
        results = [self._key(statement.scope, name) for name in call.results]
        if not callee.body:
            for key in results:
                self._put(key, 0, _OPAQUE)
            return
        inside = callee.body[0].scope
        arguments = (self._key(statement.scope, name) for name in call.arguments)
        self._pass(arguments, (self._key(inside, each.name) for each in callee.parameters))
        self._pass((self._key(inside, each.name) for each in callee.results), results)
