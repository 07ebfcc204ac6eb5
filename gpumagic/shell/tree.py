"""The AST transformer: a marker and what follows it become a `with` block with marks."""

from __future__ import annotations

import ast
from typing import Any

from .text import RUNNER

# Calls in a kernel's arguments that queue no work which could fault.
_HARMLESS_CALLS = frozenset(
    "abs arange bool bool_ ceil complex complex64 complex128 double empty empty_like float float16 "  # noqa: SIM905
    "float32 float64 floor full full_like int int8 int16 int32 int64 intc len max min ones "
    "ones_like round tuple uint8 uint16 uint32 uint64 uintp zeros zeros_like".split()
)
_OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def _place(node: ast.AST) -> dict[str, Any]:
    line = getattr(node, "lineno", 1)
    return {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0}


def _call(method: str, where: ast.AST, *args: Any) -> ast.Call:
    place = _place(where)
    function = ast.Attribute(ast.Name(RUNNER, ast.Load(), **place), method, ast.Load(), **place)
    values = [a if isinstance(a, ast.expr) else ast.Constant(a, **place) for a in args]
    return ast.Call(function, values, [], **place)


def _statement(method: str, where: ast.AST, *args: Any) -> ast.stmt:
    return ast.Expr(_call(method, where, *args), **_place(where))


def _header_of(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name), [ast.Constant(str(header))])) if name == RUNNER:
            return header
    return None


def _callee(statement: ast.stmt) -> str | None:
    """The variable called, if the statement is one direct call that queues nothing else."""
    match statement:
        case ast.Expr(ast.Call(ast.Name(name)) as call):
            inner = [n.func for n in ast.walk(call) if isinstance(n, ast.Call) and n is not call]
            names = {getattr(f, "attr", None) or getattr(f, "id", None) for f in inner}
            return name if names <= _HARMLESS_CALLS else None
    return None


def _lines(statement: ast.stmt) -> tuple[int, int]:
    decorators = getattr(statement, "decorator_list", None)
    first = decorators[0].lineno if decorators else statement.lineno
    return first, statement.end_lineno or statement.lineno


class _Shown(ast.NodeTransformer):
    """Displays each expression statement, as Python's interactive mode does."""

    def __init__(self, method: str) -> None:
        self._method = method

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Expr):
            if not (isinstance(node.value, ast.Call) and _is_ours(node.value)):
                node.value = _call(self._method, node, node.value)
            return node
        return node if isinstance(node, (*_OWN_SCOPES, ast.expr)) else self.generic_visit(node)


def _is_ours(call: ast.Call) -> bool:
    return getattr(getattr(call.func, "value", None), "id", None) == RUNNER


def _displayed(body: list[ast.stmt], interactivity: str, method: str) -> None:
    """Does IPython's part for the last statement, which it cannot see inside the block."""
    last = body[-1]
    if interactivity == "last_expr_or_assign":
        targets = getattr(last, "targets", None) or [getattr(last, "target", None)]
        assigns = isinstance(last, ast.Assign | ast.AugAssign | ast.AnnAssign)
        if assigns and len(targets) == 1 and isinstance(targets[0], ast.Name):
            body.append(
                _statement(method, last, ast.Name(targets[0].id, ast.Load(), **_place(last)))
            )
            return
    if interactivity == "last" or (
        interactivity.startswith("last_") and isinstance(last, ast.Expr)
    ):
        _Shown(method).visit(last)


def _marked(body: list[ast.stmt], header: ast.AST) -> list[ast.stmt]:
    marked: list[ast.stmt] = []
    for before, statement in zip([header, *body], body, strict=False):
        # On the line before, since it ends that statement's site.
        marked += [_statement("at", before, *_lines(statement), _callee(statement)), statement]
    return marked


def _without_globals(body: list[ast.stmt]) -> list[ast.stmt]:
    """A cell may say `global x` after using x, as IPython compiles its statements one by one."""
    if not any(isinstance(statement, ast.Global) for statement in body):
        return body
    awaits = (ast.Await, ast.AsyncFor, ast.AsyncWith)
    if any(isinstance(node, awaits) for statement in body for node in ast.walk(statement)):
        return body  # IPython has judged the text synchronous, and would abandon the coroutine
    return [ast.Pass(**_place(s)) if isinstance(s, ast.Global) else s for s in body]


def guarded(module: ast.Module, interactivity: str, display: str = "show") -> ast.Module:
    """Leaves a module with no marker alone. `display` is the runner's method for values."""
    start = 0
    while start < len(module.body) and getattr(module.body[start], "module", "") == "__future__":
        start += 1
    end = start
    while end < len(module.body) and _header_of(module.body[end]) is not None:
        end += 1
    if end == start:
        return module
    markers, body = module.body[start:end], _without_globals(module.body[end:])
    if body:
        body = _marked(body, markers[-1])
        _displayed(body, interactivity, display)
    else:
        return ast.Module([_statement("refuse_empty", markers[0], _header_of(markers[0]))], [])
    for marker in reversed(markers):
        item = ast.withitem(_call("guard", marker, _header_of(marker)))
        body = [ast.With([item], body, **_place(marker))]
    # IPython runs the last node interactively in some modes, and that must not be the block.
    module.body[start:] = [*body, ast.Pass(**_place(markers[0]))]
    return module


class BlockTransformer(ast.NodeTransformer):
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Module):
            return node
        try:
            return guarded(node, self._shell.ast_node_interactivity)
        except RecursionError:
            # Raising would unregister this transformer. The marker stays, and fails the cell.
            return node
