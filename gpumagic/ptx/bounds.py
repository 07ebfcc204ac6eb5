"""The test that goes before an access. It has no branch, so a warp stays together."""

from collections.abc import Callable, Mapping

from .accesses import Access
from .results import NULL_BELOW, TABLE, Entry, Instrumented
from .syntax import Statement, Variable
from .tracing import Local, Origin, Pointer, Root, base_and_offset, number

REGISTERS = """\
.reg .b64 %gm_address, %gm_start, %gm_room, %gm_offset, %gm_first, %gm_wide;
.reg .b32 %gm_word;
.reg .pred %gm_bad, %gm_skip, %gm_go, %gm_if;"""


def space_of(root: Root) -> str:
    if isinstance(root, Pointer):
        return "global"
    return root.variable.space if isinstance(root, Local) else root.space


def with_guard(operation: str, guard: str, operands: str) -> str:
    """Returns a `setp`, such as `eq.u32`, that also needs a guard to hold."""
    comparison, kind = operation.split(".")
    if not guard:
        return f"setp.{comparison}.{kind} {operands};"
    return f"setp.{comparison}.and.{kind} {operands}, {guard};"


class Tests:
    """Writes tests. Each sets `%gm_bad`, and leaves in `%gm_first` what a record would need."""

    def __init__(self, result: Instrumented, table_space: str, moved: Mapping[str, int]) -> None:
        self._result = result
        self._table_space = table_space
        self._moved = moved  # the variables that stay in the original's module, by name

    def of(
        self,
        statement: Statement,
        access: Access,
        origin: Origin | None,
        add: Callable[[str], object],
    ) -> None:
        self._address(statement, access, add)
        add("mov.b64 %gm_first, %gm_address;")
        if origin is None:
            limit = NULL_BELOW if access.space in ("", "global") else 0
            add(f"setp.lt.u64 %gm_bad, %gm_address, {limit};")
        else:
            for position, root in enumerate(origin.roots):
                self._outside(root, access, origin.rounding, add)
                # With several roots it is bad only if it is outside them all.
                add(
                    with_guard(
                        "ge.u64", "%gm_bad" * bool(position), "%gm_bad, %gm_offset, %gm_room"
                    )
                )
                if position == 0 and not isinstance(root, Pointer):
                    add("sub.s64 %gm_first, %gm_address, %gm_start;")
        if access.width > 1:
            add(
                f"cvt.u32.u64 %gm_word, %gm_address; "
                f"and.b32 %gm_word, %gm_word, {access.width - 1};"
            )
            add("setp.ne.or.u32 %gm_bad, %gm_word, 0, %gm_bad;")
        if access.length:
            if _is_predicate(statement, access.length):
                add(f"@{access.length} mov.pred %gm_bad, 0;")
            else:
                add(with_guard("ne.u32", "%gm_bad", f"%gm_bad, {access.length}, 0"))
        if access.lanes:
            add(
                f"mov.u32 %gm_word, %laneid; "
                f"{with_guard('lt.u32', '%gm_bad', f'%gm_bad, %gm_word, {access.lanes}')}"
            )
        if statement.guard:
            add(f"and.pred %gm_bad, %gm_bad, {statement.guard};")

    def _address(self, statement: Statement, access: Access, add: Callable[[str], object]) -> None:
        base, offset = base_and_offset(statement.operands[access.operand])
        found = statement.scope.find(base)
        if found and found[1].space == "reg" and found[1].size == 4:
            add(f"add.s32 %gm_word, {base}, {offset}; cvt.u64.u32 %gm_address, %gm_word;")
            return
        add(f"mov.u64 %gm_address, {self._moved.get(base, base)};")
        add(f"add.s64 %gm_address, %gm_address, {offset};")
        if access.space not in ("", "global") and number(base) is None:
            add("and.b64 %gm_address, %gm_address, 0xFFFFFFFF;")  # only these bits count there

    def _outside(
        self, root: Root, access: Access, rounding: int, add: Callable[[str], object]
    ) -> None:
        """Leaves an offset and a room, such that the access is outside if the first is no less."""
        size = len(access.used)
        if isinstance(root, Pointer):
            entries, entry = self._result.entries, Entry(root, size, rounding)
            if entry not in entries:
                entries.append(entry)
            row = f"{TABLE}+{16 * entries.index(entry)}"
            add(f"ld.{self._table_space}.v2.u64 {{%gm_start, %gm_room}}, [{row}];")
        else:
            self._variable(
                root.variable if isinstance(root, Local) else root, access, rounding, add
            )
        add(
            f"sub.s64 %gm_offset, %gm_address, %gm_start; "
            f"add.s64 %gm_offset, %gm_offset, {access.used.start};"
        )
        if access.length.startswith("%r"):  # its last byte too, unless the first is below the start
            add(f"cvt.u64.u32 %gm_wide, {access.length}; add.s64 %gm_wide, %gm_wide, %gm_offset;")
            add("sub.s64 %gm_wide, %gm_wide, 1; max.u64 %gm_offset, %gm_offset, %gm_wide;")

    def _variable(
        self, variable: Variable, access: Access, rounding: int, add: Callable[[str], object]
    ) -> None:
        add(f"mov.u64 %gm_start, {self._moved.get(variable.name, variable.name)};")
        if not access.space and variable.space != "global":
            add(f"cvta.{variable.space}.u64 %gm_start, %gm_start;")
        slack = rounding - 1 if variable.alignment < rounding else 0
        add(f"and.b64 %gm_start, %gm_start, {~slack};")
        spare = slack + 1 - len(access.used)
        if variable.size:
            add(f"mov.u64 %gm_room, {max(0, variable.size + -variable.size % rounding + spare)};")
        else:
            add("mov.u32 %gm_word, %dynamic_smem_size; cvt.u64.u32 %gm_room, %gm_word;")
            add(
                f"add.s64 %gm_room, %gm_room, {spare + rounding - 1}; "
                f"max.s64 %gm_room, %gm_room, 0;"
            )


def _is_predicate(statement: Statement, name: str) -> bool:
    found = statement.scope.find(name)
    return found is not None and ".pred" in found[1].declaration
