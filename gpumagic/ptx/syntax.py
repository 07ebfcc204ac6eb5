"""PTX as functions, statements and variables, each statement with its line in the source."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.S)
_SECTION = re.compile(r"\.section\s+\S+\s*\{([^}]*)\}")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"[^\n]*')
_HEADER = re.compile(r"\.(?:version|target|address_size)\s[^\n]*")
_FUNCTION = re.compile(
    r"\s*(?P<start>(?:\.\w+\s+)*?\.(?P<kind>entry|func)\b\s*(?:\((?P<results>[^)]*)\))?\s*"
    r"(?P<name>[\w$%]+))\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^;{]*)(?P<end>[;{])"
)
_OTHER = re.compile(r"\s*([^;]*);")
_PIECE = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s(?P<loc>[^\n]*)|(?P<label>[\w$%]+)\s*:(?!:)|(?P<text>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)(.*)", re.S)
_ITEM = re.compile(r"(?:[^,\[{(]|\[[^\]]*\]|\{[^}]*\}|\([^)]*\))+")
_TYPE = re.compile(r"\.(pred|[a-z]+?(\d+)(x2)?)\b")
_SPACE = re.compile(r"\.(reg|param|local|shared|const|global)\b")
_INLINE_ASM = re.compile(r"// begin inline asm.*?// end inline asm", re.S)
AXES_MARKER = "gpumagic_axes"  # a comment that is read as an instruction; see axes.py
NAME = re.compile(r"(?<![\w$%.])[A-Za-z_$%][\w$]*")


class CannotInstrumentError(Exception):
    """The kernel cannot be instrumented. The message is a clause that says why."""


class Location(NamedTuple):
    """A line of source. `function` is mangled, and a line of 0 is unknown."""

    function: str
    file: str
    line: int


class Variable(NamedTuple):
    """A declared name. `size` is in bytes, and 0 for dynamic shared memory."""

    space: str
    name: str
    size: int
    alignment: int
    declaration: str  # without its initializer
    initializer: str = ""

    def text(self) -> str:
        """Returns the C string that it holds."""
        data = bytes(int(each) & 255 for each in re.findall(r"-?\d+", self.initializer))
        return data.partition(b"\0")[0].decode(errors="replace")


def _variables(text: str) -> Iterator[Variable]:
    declaration, _, initializer = (part.strip() for part in text.partition("="))
    space = _SPACE.search(declaration)
    kind = next((m for m in _TYPE.finditer(declaration) if m[1][0] != "v"), None)
    if not (space and kind):
        return
    vector = re.search(r"\.v(\d)", declaration)
    item = int(kind[2] or 0) // 8 * (2 if kind[3] else 1) * (int(vector[1]) if vector else 1)
    alignment = re.search(r"\.align\s+(\d+)", declaration)
    names = re.sub(r"\.align\s+\d+|\.attribute\([^)]*\)|\.[\w:]+", "", declaration)
    for name in items(names):
        lengths = re.findall(r"\[(\d*)\]", name)
        size = item * math.prod(int(n) if n else len(items(initializer[1:-1])) for n in lengths)
        aligned = int(alignment[1]) if alignment else item
        yield Variable(space[1], name.partition("[")[0], size, aligned, declaration, initializer)


def items(text: str) -> list[str]:
    """Returns the items of a list with commas, without their white space."""
    return _ITEM.findall("".join(text.split()))


def negated(guard: str) -> str:
    """Returns the guard that holds when this one does not."""
    return guard[1:] if guard[0] == "!" else f"!{guard}"


def unwrapped(operand: str) -> list[str]:
    """Returns the names in an operand such as `{%f1,%f2}`, `(a,b)` or `%r1|%p1`."""
    return re.findall(r"[^{}(),|]+", operand)


class Scope:
    """The names that one pair of braces declares."""

    def __init__(self, outer: "Scope | None") -> None:
        self.outer = outer
        self.names: dict[str, Variable] = {}
        self.labels: dict[str, int] = {}  # each one's position, once it has been passed
        self._found: dict[str, tuple[Scope, Variable] | None] = {}

    def find(self, name: str) -> "tuple[Scope, Variable] | None":
        """Returns the scope that declares a name, and the declaration."""
        if name not in self._found:
            own = self.names.get(name) or self.names.get(name.rstrip("0123456789") + "<")
            inherited = self.outer.find(name) if self.outer else None
            self._found[name] = (self, own) if own else inherited
        return self._found[name]

    def declare(self, variable: Variable) -> None:
        prefix, bracket, _ = variable.name.partition("<")
        self.names[prefix + bracket] = variable

    def position_of(self, label: str) -> int | None:
        inherited = self.outer.position_of(label) if self.outer else None
        return self.labels.get(label, inherited)


@dataclass(eq=False)
class Statement:
    """An instruction, or a brace, a label or a declaration, which have no opcode."""

    text: str
    scope: Scope
    lines: tuple[Location, ...] = ()  # innermost first, through the functions that were inlined
    guard: str = ""
    opcode: str = ""
    modifiers: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    loops_to: int | None = None  # the position of the earlier label that it may branch to

    def written(self, guard: str, operands: list[str] | None = None) -> str:
        """Returns the instruction's text with another guard, and perhaps other operands."""
        name = ".".join([self.opcode, *self.modifiers])
        return f"{guard and '@' + guard} {name} {', '.join(operands or self.operands)};"


@dataclass(eq=False)
class Function:
    """A kernel or a device function. One that is only declared has no body."""

    name: str
    start: str  # its text up to the parameters
    results: list[Variable]
    parameters: list[Variable]
    directives: str
    body: list[Statement] | None = None


@dataclass
class Module:
    """The parts of one PTX file, or of several that are linked together."""

    header: str = ""
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)


def parse(text: str) -> Module:
    module = Module()
    # Triton counts the lines of such a text as if they were lines of the source.
    text = _INLINE_ASM.sub(lambda found: re.sub(r"\.loc\s.*", "", found[0]), text)
    text = text.replace(f"// {AXES_MARKER}.", f"{AXES_MARKER}.")
    text = _COMMENT.sub(lambda found: found[1] or " ", text.rstrip("\0"))
    for file in re.split(r"(?=\.version\s)", text)[1:]:
        module.header = "\n".join(_HEADER.findall(file)).replace(", debug", "")
        _Reader(file, module).read()
    return module


class _Reader:
    """Reads one file into a module."""

    def __init__(self, text: str, module: Module) -> None:
        self._module = module
        self._files = dict(_FILE.findall(text))
        self._strings: dict[str, str] = {}
        for section in _SECTION.findall(text):
            for label, data in re.findall(r"([\w$]*info_string\d+):([^:$]*)", section):
                codes = re.findall(r"(?<![\w.])\d+", data)
                self._strings[label] = bytes(map(int, codes)).rstrip(b"\0").decode(errors="replace")
        self._text = _HEADER.sub("", _FILE.sub("", _SECTION.sub("", text)))
        self._at = 0

    def read(self) -> None:
        while True:
            if found := _FUNCTION.match(self._text, self._at):
                self._at = found.end()
                self._function(found)
            elif found := _OTHER.match(self._text, self._at):
                self._at = found.end()
                for variable in _variables(found[1]):
                    if ".extern" not in found[1] or variable.name not in self._module.variables:
                        self._module.variables[variable.name] = variable
            else:
                return

    def _function(self, head: re.Match[str]) -> None:
        results, parameters = (
            [each for item in (head[part] or "").split(",") for each in _variables(item)]
            for part in ("results", "parameters")
        )
        function = Function(head["name"], head["start"], results, parameters, head["directives"])
        if head["end"] == "{":
            function.body = self._body(function)
        known = self._module.functions.get(function.name)
        if known is None or known.body is None:
            self._module.functions[function.name] = function

    def _body(self, function: Function) -> list[Statement]:
        scope = outermost = Scope(None)
        for variable in (*function.results, *function.parameters):
            scope.declare(variable)
        body: list[Statement] = []
        lines: tuple[Location, ...] = ()
        chains: dict[tuple[str, ...], tuple[Location, ...]] = {}
        tables: dict[str, list[str]] = {}
        while piece := _PIECE.match(self._text, self._at):
            self._at = piece.end()
            if piece["loc"]:
                lines = self._locate(piece["loc"], function.name, chains) or lines
            elif piece["brace"] == "}" and scope is outermost:
                return body
            elif piece["brace"]:
                scope = Scope(scope) if piece["brace"] == "{" else scope.outer or outermost
                body.append(Statement(piece["brace"], scope))
            elif piece["label"]:
                scope.labels[piece["label"]] = len(body)
                body.append(Statement(f"{piece['label']}:", scope))
            elif piece["text"].startswith("."):
                if piece["text"].startswith(".branchtargets"):
                    tables[body[-1].text[:-1]] = items(piece["text"].split(maxsplit=1)[1])
                body += self._declaration(piece["text"], scope)
            elif found := _INSTRUCTION.fullmatch(piece["text"]):
                opcode, *modifiers = found[2].split(".")
                statement = Statement(
                    text=f"{piece['text']};",
                    scope=scope,
                    lines=lines,
                    guard="".join((found[1] or "").split()),
                    opcode=opcode,
                    modifiers=modifiers,
                    operands=items(found[3]),
                )
                if opcode in ("bra", "brx"):
                    labels = tables.get(target := statement.operands[-1], [target])
                    passed = (scope.position_of(label) for label in labels)
                    statement.loops_to = min((at for at in passed if at is not None), default=None)
                body.append(statement)
        raise CannotInstrumentError("its PTX could not be read")

    def _declaration(self, text: str, scope: Scope) -> list[Statement]:
        declared = [] if text.startswith(".callprototype") else list(_variables(text))
        if declared and declared[0].space == "shared":
            # It goes back to the module's level, where the functions that are called can name it.
            self._module.variables.update({each.name: each for each in declared})
            return []
        for variable in declared:
            scope.declare(variable)
        return [Statement(f"{text};", scope)]

    def _locate(
        self, text: str, function: str, chains: dict[tuple[str, ...], tuple[Location, ...]]
    ) -> tuple[Location, ...]:
        """Returns the lines that a .loc stands for, and none for code that is of no one line."""
        own = tuple(text.replace(",", " ").split()[:3])
        outer: tuple[Location, ...] = ()
        if caller := re.search(r"inlined_at\s+(\d+)\s+(\d+)\s+(\d+)", text):
            direct = Location(function, self._files.get(caller[1], ""), int(caller[2]))
            outer = chains.get(caller.groups(), (direct,))
            name = re.search(r"function_name\s+([\w$]+)", text)
            function = self._strings.get(name[1], "") if name else ""
        chains[own] = (Location(function, self._files.get(own[0], ""), int(own[1])), *outer)
        return chains[own] if int(own[1]) else ()
