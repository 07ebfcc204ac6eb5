"""The test that goes before an access. It has no branch, so a warp stays together."""

from collections.abc import Callable, Mapping, Sequence

from .accesses import Access
from .results import NULL_BELOW, TABLE, Entry, Instrumented
from .syntax import Statement, Variable
from .tracing import Local, Origin, Pointer, Root, base_and_offset
from .variables import Variables

REGISTERS = """\
.reg .b64 %gm_address, %gm_start, %gm_room, %gm_offset, %gm_first, %gm_wide, %gm_gap, %gm_least;
.reg .b32 %gm_word, %gm_size, %gm_nearest;
.reg .pred %gm_bad, %gm_skip, %gm_go, %gm_if;"""


def space_of(root: Root) -> str:
    if isinstance(root, Pointer):
        return "global"
    return root.variable.space if isinstance(root, Local) else root.space


def needs_choice(roots: Sequence[Root]) -> bool:
    """Whether only the kernel can tell which root is nearest, as the host knows no variable's."""
    return len(roots) > 1 and not all(isinstance(each, Pointer) for each in roots)


def with_guard(operation: str, guard: str, operands: str) -> str:
    """Returns a `setp`, such as `eq.u32`, that also needs a guard to hold."""
    comparison, kind = operation.split(".")
    if not guard:
        return f"setp.{comparison}.{kind} {operands};"
    return f"setp.{comparison}.and.{kind} {operands}, {guard};"


def is_plainly_inside(address: str, access: Access, variables: Mapping[str, Variable]) -> bool:
    """Whether an address such as `[tile+8]` names a variable, and is aligned and inside it."""
    name, offset = base_and_offset(address)
    if (variable := variables.get(name)) is None or variable.space != access.space:
        return False
    is_aligned = not (offset % access.width or variable.alignment % access.width)
    return is_aligned and 0 <= offset <= variable.size - access.width


def load_address(
    statement: Statement, access: Access, variables: Variables, add: Callable[[str], object]
) -> None:
    """Adds the code that leaves an access's address in `%gm_address`."""
    base, offset = base_and_offset(statement.operands[access.operand])
    found = statement.scope.find(base)
    if found and found[1].space == "reg" and found[1].size == 4:
        add(f"add.s32 %gm_word, {base}, {offset}; cvt.u64.u32 %gm_address, %gm_word;")
    else:
        add(f"mov.u64 %gm_address, {variables.address(base)};")
        add(f"add.s64 %gm_address, %gm_address, {offset};")


class Tests:
    """Writes tests. Each sets `%gm_bad`, and leaves in `%gm_first` what a record would need."""

    def __init__(
        self,
        result: Instrumented,
        table_space: str,
        variables: Variables,
        add: Callable[[str], object],
    ) -> None:
        self._result = result
        self._table_space = table_space
        self._variables = variables
        self._add = add

    def write(self, statement: Statement, access: Access, origin: Origin | None) -> None:
        load_address(statement, access, self._variables, self._add)
        self._add("mov.b64 %gm_first, %gm_address;")
        if origin is None:
            limit = 0 if access.is_narrow else NULL_BELOW
            self._add(f"setp.lt.u64 %gm_bad, %gm_address, {limit};")
        else:
            for position, root in enumerate(origin.roots):
                self._test_bounds(root, access, origin.rounding, is_first=not position)
                if needs_choice(origin.roots):
                    self._keep_if_nearest(root, position, access)
        if access.width > 1:
            self._add("cvt.u32.u64 %gm_word, %gm_address;")
            self._add(f"and.b32 %gm_word, %gm_word, {access.width - 1};")
            self._add("setp.ne.u32 %gm_if, %gm_word, 0; or.pred %gm_bad, %gm_if, %gm_bad;")
        if access.length and _is_predicate(statement, access.length):
            self._add(f"@{access.length} mov.pred %gm_bad, 0;")
        elif access.length:
            self._add(f"setp.ne.and.u32 %gm_bad, {access.length}, 0, %gm_bad;")
        if access.lanes:
            self._add("mov.u32 %gm_word, %laneid;")
            self._add(f"setp.lt.and.u32 %gm_bad, %gm_word, {access.lanes}, %gm_bad;")
        if statement.guard:
            self._add(f"and.pred %gm_bad, %gm_bad, {statement.guard};")

    def _test_bounds(self, root: Root, access: Access, rounding: int, is_first: bool) -> None:
        """Adds the test against one root. With several, an access is bad if it is outside all."""
        if isinstance(root, Pointer):
            self.load_row(Entry(root, len(access.used), rounding))
        else:
            self._measure(root.variable if isinstance(root, Local) else root, access, rounding)
        self._add("sub.s64 %gm_offset, %gm_address, %gm_start;")
        also = "" if is_first else "%gm_bad"
        if access.is_narrow:
            self._add("cvt.u32.u64 %gm_word, %gm_offset; cvt.u32.u64 %gm_size, %gm_room;")
            if is_first:
                self._add("mov.b64 %gm_first, %gm_offset;")
            self._add(f"add.s32 %gm_word, %gm_word, {access.used.start};")
            self._add(with_guard("ge.u32", also, "%gm_bad, %gm_word, %gm_size"))
            return
        if is_first and not isinstance(root, Pointer):
            self._add("mov.b64 %gm_first, %gm_offset;")
        self._add(f"add.s64 %gm_offset, %gm_offset, {access.used.start};")
        if access.length.startswith("%r"):  # its last byte too, unless the first is below the start
            self._add(f"cvt.u64.u32 %gm_wide, {access.length}; add.s64 %gm_wide, %gm_wide, -1;")
            self._add("add.s64 %gm_wide, %gm_wide, %gm_offset;")
            self._add("max.u64 %gm_offset, %gm_offset, %gm_wide;")
        self._add(with_guard("ge.u64", also, "%gm_bad, %gm_offset, %gm_room"))

    def _keep_if_nearest(self, root: Root, position: int, access: Access) -> None:
        """Leaves in `%gm_nearest` the position of the nearest root of those tested so far."""
        self._add("sub.s64 %gm_offset, %gm_address, %gm_start;")
        if access.is_narrow:
            self._add("cvt.u32.u64 %gm_word, %gm_offset; cvt.s64.s32 %gm_offset, %gm_word;")
        self._add("neg.s64 %gm_gap, %gm_offset; sub.s64 %gm_wide, %gm_offset, %gm_room;")
        self._add("max.s64 %gm_gap, %gm_gap, %gm_wide;")
        if not position:
            self._add("mov.b64 %gm_least, %gm_gap; mov.u32 %gm_nearest, 0;")
            return
        value = "%gm_address" if isinstance(root, Pointer) else "%gm_offset"
        self._add("setp.lt.s64 %gm_if, %gm_gap, %gm_least; min.s64 %gm_least, %gm_least, %gm_gap;")
        self._add(f"@%gm_if mov.u32 %gm_nearest, {position}; @%gm_if mov.b64 %gm_first, {value};")

    def load_row(self, entry: Entry) -> None:
        """Loads an array's start, and its room: how many offsets the access may begin at."""
        entries = self._result.entries
        if entry not in entries:
            entries.append(entry)
        row = f"{TABLE}+{16 * entries.index(entry)}"
        self._add(f"ld.{self._table_space}.v2.u64 {{%gm_start, %gm_room}}, [{row}];")

    def _measure(self, variable: Variable, access: Access, rounding: int) -> None:
        """Computes a variable's start and room."""
        if not access.space and variable.name in self._variables.copied:
            self._add(f"mov.u64 %gm_start, {self._variables.copied[variable.name]};")
        else:
            self._add(f"mov.u64 %gm_start, {self._variables.address(variable.name)};")
            if not access.space and variable.space != "global":
                self._add(f"cvta.{variable.space}.u64 %gm_start, %gm_start;")
        slack = rounding - 1 if variable.alignment < rounding else 0
        self._add(f"and.b64 %gm_start, %gm_start, {~slack};")
        spare = slack + 1 - len(access.used)
        if variable.size:
            room = max(0, variable.size + -variable.size % rounding + spare)
            self._add(f"mov.u64 %gm_room, {room};")
        else:
            self._add("mov.u32 %gm_word, %dynamic_smem_size; cvt.u64.u32 %gm_room, %gm_word;")
            self._add(f"add.s64 %gm_room, %gm_room, {spare + rounding - 1};")
            self._add("max.s64 %gm_room, %gm_room, 0;")


def _is_predicate(statement: Statement, name: str) -> bool:
    found = statement.scope.find(name)
    return found is not None and ".pred" in found[1].declaration
