"""Which of the notebook's variables a cell needs."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..runtime.references import names_in_text

_READ_BY_NAME = (
    *("run_line_magic", "run_cell_magic", "system", "getoutput"),
    *("globals", "locals", "vars", "dir", "eval", "exec", "query"),
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Needs(NamedTuple):
    """The names that a cell reads."""

    certain: set[str]
    # Names read after a conditional assignment, as a local, or in a text. Sent if they can travel.
    possible: set[str]
    attributes: set[str]
    imports: set[str]  # the full names of imported modules, as `import a.b` binds only a
    in_order: list[ast.expr]  # what the cell iterates over, and its calls of hash()

    def depends_on_hashes(self, namespace: Mapping[str, Any]) -> bool:
        """Whether it plainly uses `hash`, or the order of a set that may hold text."""
        for node in self.in_order:
            match node:
                case ast.Call(ast.Name("set" | "frozenset" | "hash")) | ast.SetComp():
                    return True
                case ast.Name(name) if type(held := namespace.get(name)) in (set, frozenset):
                    if str in map(type, held or ()):
                        return True
        return False


def of_cell(module: ast.Module, variables: Iterable[str]) -> Needs:
    """Returns what a cell needs. One that may look up any name may need all the `variables`."""
    needs = Needs(set(), set(), set(), set(), [])
    assigned: set[str] = set()
    for statement in module.body:
        nodes = list(ast.walk(statement))
        updated = {getattr(n.target, "id", "") for n in nodes if isinstance(n, ast.AugAssign)}
        read = {n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store)}
        surely = _surely_bound(statement)
        simple = isinstance(statement, ast.Assign | ast.AnnAssign)
        maybe = _bound(nodes) - updated - (surely if simple else set())
        needs.certain.update((read | updated) - maybe - assigned)
        needs.possible.update((read & maybe | _in_texts(nodes)) - assigned)
        if any(map(_is_the_namespace, nodes)):
            needs.possible.update(set(variables) - assigned)
        needs.attributes.update(n.attr for n in nodes if isinstance(n, ast.Attribute))
        needs.imports.update(a.name for n in nodes if isinstance(n, ast.Import) for a in n.names)
        needs.in_order.extend(each for node in nodes for each in _in_order(node))
        assigned |= surely
    return needs


def _is_the_namespace(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("globals" | "locals" | "vars" | "dir"), []):
            return True
        case ast.Call(ast.Name("eval" | "exec"), [text]):
            return not isinstance(text, ast.Constant)
    return False


def _in_order(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.For() | ast.comprehension():
            return [node.iter]
        case ast.Call(ast.Name("list" | "tuple" | "enumerate" | "zip" | "iter")):
            return node.args
        case ast.Call(ast.Name("hash")):
            return [node]
    return []


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)) and node.name:
            names.add(node.name)
    return names


def _surely_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    targets: list[ast.AST] = []
    if isinstance(statement, ast.Assign):
        targets += statement.targets
    elif isinstance(statement, ast.AnnAssign) and statement.value is not None:
        targets.append(statement.target)
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        targets += statement.names
    elif isinstance(statement, ast.With):
        targets += [item.optional_vars for item in statement.items if item.optional_vars]
    return _bound(node for target in targets for node in ast.walk(target))


def _in_texts(nodes: list[ast.AST]) -> set[str]:
    used = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}
    if used.isdisjoint(_READ_BY_NAME):
        return set()
    texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return {name for t in texts if isinstance(t, str) for name in names_in_text(t)}
