"""Which of the notebook's variables a cell needs."""

import ast
from collections.abc import Iterable
from typing import NamedTuple

from ..runtime.references import names_in_text

_READ_BY_NAME = (
    *("run_line_magic", "run_cell_magic", "system", "getoutput"),
    *("globals", "locals", "vars", "dir", "eval", "exec", "query"),
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Needs(NamedTuple):
    """The names that a cell reads."""

    certain: set[str]
    # Read after a conditional assignment, as a local, or in a text. Sent if they can travel.
    possible: set[str]
    attributes: set[str]
    imports: set[str]  # `import a.b` binds only a


def of_cell(module: ast.Module) -> Needs:
    needs = Needs(set(), set(), set(), set())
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
        needs.attributes.update(n.attr for n in nodes if isinstance(n, ast.Attribute))
        needs.imports.update(a.name for n in nodes if isinstance(n, ast.Import) for a in n.names)
        assigned |= surely
    return needs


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
