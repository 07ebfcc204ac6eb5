"""A module's variables, which the instrumented kernel shares with the original.

Global variables are used in place, in the original's module. `__constant__` ones are copied before
each launch, but a generic pointer to one still points to the original's.
"""

from collections.abc import Callable

from .syntax import NAME, CannotInstrumentError, Module, Statement, Variable, unwrapped
from .tracing import Local, Origin, Root, base_and_offset, item_size


class Variables:
    """The variables that some statements use, and the code that reaches the original's.

    `address_of` gives a variable's address in the original's module, or None if the instrumented
    kernel is to have its own. `origin` traces an operand of a statement.
    """

    def __init__(
        self,
        module: Module,
        statements: list[Statement],
        address_of: Callable[[Variable], int | None],
        origin: Callable[[Statement, str], Origin | None],
    ) -> None:
        self._module, self._origin = module, origin
        self.in_place: dict[str, int] = {}  # the global variables' addresses
        self.copied: dict[str, int] = {}  # those of the constants
        self._declared: dict[str, str] = {}
        operands = (each.operands for each in statements if each.opcode != "call")
        names = list(dict.fromkeys(NAME.findall(" ".join(map(" ".join, operands)))))
        for name in names:  # which grows as it is read
            if name in module.functions:
                raise CannotInstrumentError("it takes the address of a function")
            if (variable := module.variables.get(name)) is None or name in self._declared:
                continue
            address = address_of(variable) if variable.space in ("global", "const") else None
            if address is None:
                initializer = f" = {variable.initializer}" if variable.initializer else ""
                self._declared[name] = f"{variable.declaration}{initializer};"
                names += NAME.findall(variable.initializer)
            elif variable.space == "global":
                self.in_place[name] = address
            else:
                layout = f".align {variable.alignment} .b8 {name}[{variable.size}]"
                self._declared[name] = f".visible .const {layout};"
                self.copied[name] = address

    def names(self) -> list[str]:
        """Returns the names of all the variables in use."""
        return [*self._declared, *self.in_place]

    def declarations(self) -> list[str]:
        """Returns the declarations that the instrumented module needs, in the original's order."""
        ordered = (self._declared.get(name) for name in self._module.variables)
        return list(dict.fromkeys(filter(None, ordered)))

    def address(self, name: str) -> str:
        """Returns an operand for a variable's address in its own space. Other names stay."""
        return str(self.in_place.get(name, name))

    def operand(self, operand: str, add: Callable[[str], object]) -> str:
        """Returns the operand, with the original's address for one of its global variables."""
        name = NAME.search(operand)
        if name is None or name[0] not in self.in_place:
            return operand
        offset = int(operand.strip("[]")[len(name[0]) :].lstrip("+") or "0", 0)
        add(f"mov.u64 %gm_start, {self.in_place[name[0]] + offset};")
        return "[%gm_start]" if operand[0] == "[" else "%gm_start"

    def _behind(self, statement: Statement, operand: str) -> list[Variable]:
        origin = self._origin(statement, operand)
        return [each for each in (origin.roots if origin else ()) if isinstance(each, Variable)]

    def conversion(self, statement: Statement) -> str | None:
        """Returns the code for a `cvta` to or from a copied constant, or else None.

        The kernel may store the generic pointer, or compare it with one that was stored.
        """
        if statement.opcode != "cvta" or "const" not in statement.modifiers or not self.copied:
            return None
        target, source = statement.operands
        variables = self._behind(statement, source)
        if variables and not any(each.name in self.copied for each in variables):
            return None
        base, offset = base_and_offset(source)
        lines = [
            "{ .reg .b64 %gm_given, %gm_moved, %gm_from, %gm_to;",
            f"mov.u64 %gm_given, {base}; add.s64 %gm_given, %gm_given, {offset};",
            f"{'.'.join(['cvta', *statement.modifiers])} %gm_moved, %gm_given;",
        ]
        names = [variables[0].name] if len(variables) == 1 else list(self.copied)
        # A pointer just past one variable's end may be the start of the next, which must win.
        for comparison in ("eq", "lt"):
            for name in names:
                old, new = name, str(self.copied[name])
                if "to" in statement.modifiers:
                    old, new = new, old
                size = self._module.variables[name].size
                only_inside = "" if len(variables) == 1 else "@%gm_if "
                lines.append(
                    f"mov.u64 %gm_from, {old}; mov.u64 %gm_to, {new}; "
                    "sub.s64 %gm_wide, %gm_given, %gm_from; "
                    f"setp.{comparison}.u64 %gm_if, %gm_wide, {size}; "
                    f"{only_inside}add.s64 %gm_moved, %gm_to, %gm_wide;"
                )
        guard = statement.guard and f"@{statement.guard}"
        return "\n".join([*lines, f"{guard} mov.u64 {target}, %gm_moved; }}"])

    def refuse_escaping_address(self, statement: Statement) -> None:
        """Raises if the statement stores an address that ends with the instrumented module."""
        if statement.opcode not in ("st", "atom", "red") or item_size(statement) != 8:
            return
        if any(word.startswith(("param", "local", "shared")) for word in statement.modifiers):
            return
        at = next(n for n, each in enumerate(statement.operands) if each[0] == "[")
        target = self._origin(statement, statement.operands[at])
        if target is not None and all(map(_ends_with_the_launch, target.roots)):
            return
        values = [name for each in statement.operands[at + 1 :] for name in unwrapped(each)]
        for variable in (each for value in values for each in self._behind(statement, value)):
            is_originals = variable.name in self.in_place or variable.name in self.copied
            if variable.space in ("global", "const") and not is_originals:
                raise CannotInstrumentError("it stores the address of a string or a table")


def _ends_with_the_launch(root: Root) -> bool:
    return isinstance(root, Local) or (isinstance(root, Variable) and root.space == "shared")
