"""A kernel's parameters: their names from its source, and their types from there or its symbol."""

import ctypes
import functools
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class CType(NamedTuple):
    """A C type: `width` numbers of `size` bytes. `kind` is NumPy's letter, or "V" for any other."""

    kind: str
    size: int
    width: int = 1


class Parameter(NamedTuple):
    """A kernel's parameter, as it is declared."""

    name: str | None
    spelling: str  # of the type, without qualifiers and stars
    type: CType
    stars: int
    is_resolved: bool = False  # by the compiler, so that `size_t` reads `unsigned long`

    def __str__(self) -> str:
        return f"{self.spelling}{'*' * self.stars} {self.name or ''}".rstrip()

    @property
    def element_size(self) -> int | None:
        """The bytes of what it points to, if that is known."""
        if self.stars == 1 and self.type.kind != "V":
            return self.type.size * self.type.width
        return None


def _builtin_types() -> dict[tuple[str, ...], CType]:
    """Returns C's built-in types by their sorted words, since C takes those in any order."""
    types = {"void": CType("V", 1), "bool": CType("b", 1)}
    types |= {"float": CType("f", 4), "double": CType("f", 8)}
    sizes = {"char": 1, "short": 2, "": 4, "long": struct.calcsize("l"), "long long": 8}
    for sign, kind in (("", "i"), ("signed", "i"), ("unsigned", "u")):
        for word, size in sizes.items():
            for suffix in ("",) if word == "char" else ("", "int"):
                types[f"{sign} {word} {suffix}"] = CType(kind, size)
    return {tuple(sorted(words.split())): each for words, each in types.items() if words.strip()}


def _library_types() -> dict[str, CType]:
    types = {f"int{8 * size}_t": CType("i", size) for size in (1, 2, 4, 8)}
    types |= {f"uint{8 * size}_t": CType("u", size) for size in (1, 2, 4, 8)}
    types |= dict.fromkeys(("size_t", "uintptr_t"), CType("u", 8))
    types |= dict.fromkeys(("ptrdiff_t", "intptr_t"), CType("i", 8))
    types |= dict.fromkeys(("half", "__half", "float16"), CType("f", 2))
    types |= dict.fromkeys(("c10::Half", "at::Half"), CType("f", 2))
    types |= dict.fromkeys(("half2", "__half2"), CType("f", 2, 2))
    types |= dict.fromkeys(("complex<float>", "cuComplex", "cuFloatComplex"), CType("c", 8))
    types |= dict.fromkeys(("complex<double>", "cuDoubleComplex"), CType("c", 16))
    for width in (1, 2, 3, 4):
        types |= {f"float{width}": CType("f", 4, width), f"double{width}": CType("f", 8, width)}
        for word, size in (("char", 1), ("short", 2), ("int", 4), ("longlong", 8)):
            types[f"{word}{width}"] = CType("i", size, width)
            types[f"u{word}{width}"] = CType("u", size, width)
    return types


# A template whose instance for a kernel's type has a symbol that holds that type.
TYPED = "gpumagic_typed"

_BUILTIN = _builtin_types()
_KEYWORDS = {word for words in _BUILTIN for word in words}
_LIBRARY = _library_types()
_LIBRARY_WORDS = {name.partition("<")[0] for name in _LIBRARY}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}
_ATTRIBUTES = {"__launch_bounds__", "__maxnreg__", "__cluster_dims__"}
_SPECIFIERS = {"extern", '"C"', "__global__", "void", "static", "inline", "__noinline__"}
_NAMESPACES = re.compile(r"^(?:cuda::std|std|thrust)::(?:(?:__\d|THRUST_\w+)::)?")
_DECLARERS = {"struct", "class", "union", "enum", "using"}

# An unclosed comment or literal matches too, or each opener would scan the rest again.
_TOKEN = re.compile(
    r"""(?P<blank> [^\S\n]+ | //[^\n]* | /\*.*?(?:\*/|\Z) )
    | (?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\( .*? (?:\)(?P=fence)"|\Z)
    | "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.)*+'?
    | \d(?:'?[\w.])*+ | \w+ | :: | .""",
    re.VERBOSE | re.DOTALL,
)
# Headers of the toolkit, CuPy and C, which give no new meaning to the words read here.
_KNOWN_HEADER = re.compile(
    r"""[<"](?: (?:cupy|cub|cuda|thrust|cooperative_groups)/[\w/.]+
    | (?:cuda|cuda_fp16|cuda_bf16|cuda_fp8|cuda_runtime|cuComplex|curand_kernel|mma|math_constants
        |cooperative_groups|vector_types|device_launch_parameters)\.h
    | (?:assert|float|limits|math|stddef|stdint|stdio|stdlib)\.h
    | c(?:assert|float|limits|math|stddef|stdint|stdio|stdlib) | type_traits )[>"]""",
    re.VERBOSE,
)
_INCLUDING_OPTION = re.compile(r"(?:^|[\s,=])(?:--pre-include|-include|--options-file|-optf)")
_DEFINING_OPTION = re.compile(r"(?:^|\s)(?:-D|--define-macro)[\s=]*+(\S+)")


class _Source:
    """The heads of a source's kernel definitions, and the words whose meaning it may change."""

    def __init__(self, code: str, options: tuple[str, ...]) -> None:
        self.heads: list[tuple[list[str], bool]] = []  # with whether an #if covers any of it
        self.macros: set[str] = set()
        self.in_macros: set[str] = set()
        self.redeclared: set[str] = set()
        self._open_conditions = 0
        command = " ".join(options)
        self.reads_own_files = bool(_INCLUDING_OPTION.search(command))
        for definitions in _DEFINING_OPTION.findall(command):
            self.macros.update(re.findall(r"(?:^|,)[\"']?(\w+)", definitions))
            self.in_macros.update(re.findall(r"\w+", definitions))
        self._scan(code)

    def _scan(self, code: str) -> None:
        statement: list[str] = []
        conditional = typedef_seen = False
        previous = ""
        for line in _lines(code):
            if line[0] == "#":
                self._directive(line[1:])
                continue
            for token in line:
                conditional |= self._open_conditions > 0
                typedef_seen |= token == "typedef"
                if previous in _DECLARERS:
                    self.redeclared.add(token)
                elif token in ("{", "=") or (typedef_seen and token in (";", ",", "[")):
                    self.redeclared.add(previous)
                previous = token
                if token not in (";", "{", "}"):
                    statement.append(token)
                    continue
                if token == "{" and "__global__" in statement:
                    self.heads.append((statement, conditional))
                statement, conditional = [], False

    def _directive(self, tokens: list[str]) -> None:
        word = tokens[0] if tokens else ""
        if word in ("if", "ifdef", "ifndef"):
            self._open_conditions += 1
        elif word == "endif":
            self._open_conditions -= 1
        elif word == "define":
            self.macros.update(tokens[1:2])
            self.in_macros.update(tokens[1:])
        elif word.startswith("include") and not _KNOWN_HEADER.fullmatch("".join(tokens[1:])):
            self.reads_own_files = True

    def heads_of(self, name: str) -> list[tuple[list[str], bool]]:
        """Returns the heads that define a kernel of that name."""
        return [each for each in self.heads if (name, "(") in itertools.pairwise(each[0])]

    def doubtful_words(self) -> set[str]:
        macros_declare = self.in_macros & {"typedef", *_DECLARERS}
        return self.macros | (
            _LIBRARY_WORDS if macros_declare else _LIBRARY_WORDS & self.redeclared
        )


def _lines(code: str) -> Iterator[list[str]]:
    """The tokens of each line that has any."""
    spliced = re.sub(r"\r\n?", "\n", code.removeprefix("\ufeff")).replace("\\\n", "")
    line: list[str] = []
    for match in _TOKEN.finditer(spliced):
        if match[0] == "\n":
            if line:
                yield line
            line = []
        elif not match["blank"]:
            line.append(match[0])
    if line:
        yield line


def _without_asides(head: list[str]) -> list[str]:
    """Drops attributes and array bounds, where a macro changes no type. A bound leaves "[]"."""
    kept: list[str] = []
    depth, previous = 0, ""
    for token in head:
        if depth:
            depth += (token in ("(", "[")) - (token in (")", "]"))
            if previous == token == "[" and kept[-1:] == ["[]"]:
                kept.pop()  # [[an attribute]]
        elif token == "[":
            depth = 1
            kept.append("[]")
        elif token == "(" and previous in _ATTRIBUTES:
            depth = 1
        elif token not in _ATTRIBUTES:
            kept.append(token)
        previous = token
    return kept


def _listed(head: list[str]) -> list[list[str]]:
    """Returns the tokens of each parameter in the parentheses that end a head."""
    groups: list[list[str]] = [[]]
    depth = 0
    for token in reversed(head[:-1]):
        if token == "(" and not depth:
            break
        depth += (token in (")", ">")) - (token in ("(", "<"))
        if token == "," and not depth:
            groups.append([])
        else:
            groups[-1].append(token)
    return [] if groups in ([[]], [["void"]]) else [each[::-1] for each in reversed(groups)]


def _declared(tokens: list[str]) -> tuple[str | None, list[str], int]:
    """Splits a parameter into its name, the words of its type, and its count of stars."""
    words = [token for token in tokens if token not in _QUALIFIERS]
    stars, name = 0, None
    while words[-1:] == ["[]"]:
        words.pop()
        stars = 1  # float x[][4] is one pointer, to floats
    if words[-3:] == ["(", "*", ")"]:  # as the compiler spells that
        del words[-3:]
    if len(words) > 1 and words[-1].isidentifier() and words[-1] not in _KEYWORDS:
        name = words.pop() if words[-2] != "::" else None
    while words[-1:] == ["*"]:
        words.pop()
        stars += 1
    return name, words, stars


def _parameter(tokens: list[str]) -> Parameter:
    """Returns a parameter. A type that is not known has the kind "V", as void has."""
    name, words, stars = _declared(tokens)
    if builtin := _BUILTIN.get(tuple(sorted(words)) if len(words) <= 4 else ()):
        return Parameter(name, " ".join(words), builtin, stars)
    spelling = " ".join(words).replace(" :: ", "::").replace(" < ", "<").replace(" >", ">")
    library = _LIBRARY.get(_NAMESPACES.sub("", spelling), CType("V", 1))
    return Parameter(name, spelling, library, stars)


@functools.lru_cache(maxsize=64)
def _source(code: str, options: tuple[str, ...]) -> _Source:
    return _Source(code, options)


@functools.lru_cache(maxsize=512)
def read(code: str, name: str, options: tuple[str, ...] = ()) -> tuple[Parameter, ...] | None:
    """Returns the parameters of the kernel `name`, or None if the compiler might see others."""
    source = _source(code, options)
    heads = source.heads_of(name)
    if len(heads) != 1 or heads[0][1] or source.in_macros & {name, "__global__"}:
        return None
    head = _without_asides(heads[0][0])
    if source.reads_own_files or name not in head or source.doubtful_words().intersection(head):
        return None
    start = head.index(name) + 1
    if not _SPECIFIERS.issuperset(head[: start - 1]) or head[start:][:1] + head[-1:] != ["(", ")"]:
        return None
    if "(" in head[start + 1 :]:
        return None
    parameters = tuple(map(_parameter, _listed(head)))
    is_known = (p.type.kind != "V" or (p.spelling == "void" and p.stars) for p in parameters)
    return parameters if all(is_known) else None


@functools.lru_cache(maxsize=512)
def names(code: str, name: str, count: int) -> list[str]:
    """Returns the names of a kernel's `count` parameters. Each is empty if it is not known."""
    heads = (_without_asides(head) for head, _ in _source(code, ()).heads_of(name))
    lists = (_listed(head) for head in heads)
    found = {tuple(_declared(p)[0] or "" for p in each) for each in lists if len(each) == count}
    return list(found.pop()) if len(found) == 1 else [""] * count


def _demangled(symbol: str) -> str | None:
    """Returns the declaration that a C++ symbol stands for, with its parameters' types."""
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(symbol.encode(), None, None, None)):
        return None
    text = ctypes.string_at(address).decode()
    library.free(ctypes.c_void_p(address))
    return text


@functools.lru_cache(maxsize=512)
def of_symbol(symbol: str, code: str, name: str) -> Sequence[Parameter] | None:
    """Returns the parameters of the kernel `name`, with the types that its mangled symbol holds."""
    if not symbol.startswith("_Z") or (text := _demangled(symbol)) is None:
        return None
    if text.startswith(f"void {TYPED}<"):
        text = text.removesuffix(">()")
    tokens = _without_asides(next(_lines(text)))
    if not tokens or tokens[-1] != ")":
        return None
    groups = _listed(tokens)
    parameters = []
    for group, called in zip(groups, names(code, name, len(groups)), strict=True):
        parameter = _parameter(group)._replace(name=called or None, is_resolved=True)
        if parameter.spelling in ("half", "half2"):  # a struct of the user's; CUDA's is __half
            parameter = parameter._replace(type=CType("V", 1))
        parameters.append(parameter)
    return parameters


def may_read_own_files(code: str, options: tuple[str, ...]) -> bool:
    """Whether the compiler may read a header that is neither the toolkit's nor CuPy's."""
    has_path = any(option.lstrip().startswith(("-I", "--include-path")) for option in options)
    return has_path or _source(code, options).reads_own_files
