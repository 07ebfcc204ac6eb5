"""Reads PTX into variables, functions and instructions. It trusts the text to be valid."""

import functools
import hashlib
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

# A function's address is a number in a range where no memory lies.
FIRST_FUNCTION = 0x0300_0000_0000_0000

_TYPE = re.compile(r"pred|[bus](8|16|32|64)|b?f16(x2)?|t?f32|f64")
_NOISE = re.compile(
    r"//[^\n]*|/\*.*?\*/|\.(?:loc|file|version|target|address_size)\s[^\n]*"
    r'|\.section\s+\S+\s*\{[^}]*\}|\.pragma\s+"[^;]*;|\.attribute\([^)]*\)',
    re.S,
)
_HEAD = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$%]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])"
)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$%]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+")
_DECLARATION = re.compile(
    r"((?:\.[\w:]+\s*(?:(?<=align)\s*\d+|(?<=align\s)\s*\d+)?\s*)+)([^=]*)(?:=(.*))?", re.S
)
_SPACES = ("reg", "param", "local", "shared", "global", "const")


class UnsupportedError(Exception):
    """The executor lacks the instruction, directive or function that the message names."""


def bits_of(kind: str) -> int:
    """Returns the width of a PTX type."""
    if kind == "pred":
        return 8
    return 32 if kind.endswith("x2") else int(kind.lstrip("bustf"))


def literal_bits(text: str, kind: str) -> int:
    """Returns the bits of a number, as an operand of that type has them."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        raw, single = int(text[2:], 16), text[1] in "fF"
        if kind != ("f64" if single else "f32"):
            return raw
        number = struct.unpack(">f" if single else ">d", bytes.fromhex(text[2:]))[0]
    elif kind in ("f32", "f64"):
        number = float(text)
    else:
        digits = text.removesuffix("U")
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0) % 2**64
    return int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", number), "little")


def split(operands: str) -> list[str]:
    """Returns the items of a list, without the brackets around it."""
    return [each.strip() for each in operands.strip("{}() \t\n").split(",") if each.strip()]


def align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


@dataclass
class Variable:
    """A declared name. A size of 0 means that the launch decides it."""

    space: str
    name: str
    kind: str
    size: int
    alignment: int
    initial: list[str]


@dataclass
class Instruction:
    guard: str | None
    name: str  # in full, such as ld.global.f32
    operands: list[str]

    def __post_init__(self) -> None:
        self.opcode, *words = self.name.split(".")
        self.types = [word for word in words if _TYPE.fullmatch(word)]
        self.modifiers = [word for word in words if not _TYPE.fullmatch(word)]

    @property
    def kind(self) -> str:
        """The first of its types, which is that of its result."""
        return self.types[0]

    def has(self, *modifiers: str) -> str:
        """Returns the first of these modifiers that it has, or an empty string."""
        return next((each for each in modifiers if each in self.modifiers), "")


@dataclass
class Label:
    name: str


@dataclass
class Block:
    """A pair of braces, and so a scope for names."""

    variables: list[Variable] = field(default_factory=list)
    tables: dict[str, list[str]] = field(default_factory=dict)  # of labels, for brx.idx
    body: list["Instruction | Label | Block"] = field(default_factory=list)


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: str  # such as .maxntid
    text: str

    def parse(self) -> Block:
        blocks = [Block()]
        for brace, label, statement in _STATEMENT.findall(self.text):
            block = blocks[-1]
            if brace == "{":
                blocks.append(Block())
                block.body.append(blocks[-1])
            elif brace:
                blocks.pop()
            elif label:
                block.body.append(Label(label))
            elif statement.startswith((".branchtargets", ".callprototype", ".calltargets")):
                named = block.body.pop()
                assert isinstance(named, Label)
                block.tables[named.name] = split(statement.split(maxsplit=1)[1])
            elif statement.startswith("."):
                block.variables += _declared(statement)
            elif found := _INSTRUCTION.fullmatch(statement):
                operands = _OPERAND.findall(re.sub(r"\s+", "", found[3]))
                block.body.append(Instruction(found[1], found[2], operands))
        return blocks[0]


def _declared(text: str) -> Iterator[Variable]:
    found = _DECLARATION.fullmatch(text.strip())
    words = re.findall(r"\w+", found[1]) if found else []
    space = next((word for word in words if word in _SPACES), None)
    kind = next((word for word in words if _TYPE.fullmatch(word)), None)
    if not (found and space and kind) or {"v2", "v4"} & {*words}:
        raise UnsupportedError(" ".join(text.split())[:60])
    item = bits_of(kind) // 8
    # An alignment that comes after the type is that of what a pointer points to.
    before = words[: words.index(kind)]
    alignment = int(before[before.index("align") + 1]) if "align" in before else item
    initial = [each.strip() for each in re.sub(r"[{}]", "", found[3] or "").split(",")]
    initial = [each for each in initial if each]
    for name in split(found[2]):
        size = item
        for length in re.findall(r"\[\s*(\d*)\s*\]", name):
            size *= int(length or len(initial))
        yield Variable(space, name.partition("[")[0].strip(), kind, size, alignment, initial)


def _end_of_body(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return len(text)


class Module:
    """One or more PTX files that are linked together, and the layout of their variables."""

    def __init__(self, text: str) -> None:
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self.functions: dict[str, Function] = {}
        self._outside = ""
        text, position = _NOISE.sub(" ", text), 0
        while head := _HEAD.search(text, position):
            self._outside += text[position : head.start()].rpartition(";")[0] + ";"
            position = head.end()
            if head[6] == "{":
                end = _end_of_body(text, position)
                results, parameters = (
                    [each for item in split(listed or "") for each in _declared(item)]
                    for listed in (head[2], head[4])
                )
                self.functions[head[3]] = Function(
                    head[3], head[1] == "entry", results, parameters, head[5], text[position:end]
                )
                position = end + 1
        self._outside += text[position:]

    @functools.cached_property
    def variables(self) -> dict[str, Variable]:
        statements = (each for each in self._outside.split(";") if each.strip())
        return {each.name: each for statement in statements for each in _declared(statement)}

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        """Where the global and constant variables lie, in one allocation."""
        found, end = {}, 0
        for each in self.variables.values():
            if each.space in ("global", "const"):
                found[each.name] = align(end, max(each.alignment, 16))
                end = found[each.name] + each.size
        return found

    @property
    def size(self) -> int:
        ends = (offset + self.variables[name].size for name, offset in self.offsets.items())
        return max(ends, default=0)

    def address_of_function(self, name: str) -> int:
        return FIRST_FUNCTION + list(self.functions).index(name)

    def initial_bytes(self, base: int) -> bytes:
        """Returns the first contents of the variables, for an allocation at `base`."""
        image = bytearray(self.size)
        for name, offset in self.offsets.items():
            kind = self.variables[name].kind
            item = bits_of(kind) // 8
            values = (self._initial(each, kind, base) for each in self.variables[name].initial)
            data = b"".join(value.to_bytes(8, "little")[:item] for value in values)
            image[offset : offset + len(data)] = data
        return bytes(image)

    def _initial(self, text: str, kind: str, base: int) -> int:
        if byte := re.fullmatch(r"(0[xX][fF]{2}0*)\((.*)\)", text):  # one byte of an address
            mask = int(byte[1], 16)
            return (self._initial(byte[2], "u64", base) & mask) >> mask.bit_length() - 8
        symbol = re.fullmatch(r"(?:generic\()?([A-Za-z_$%][\w$]*)\)?(?:\s*\+\s*(\d+))?", text)
        if symbol is None:
            return literal_bits(text, kind)
        if symbol[1] in self.functions:
            return self.address_of_function(symbol[1])
        if symbol[1] not in self.offsets:
            raise UnsupportedError(f"the address of {symbol[1]}")
        return base + self.offsets[symbol[1]] + int(symbol[2] or 0)
