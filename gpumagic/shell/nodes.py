"""The few kinds of syntax node that the rewriting deals in."""

import ast
from typing import Any, NamedTuple

from ..session import RUNNER

OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_LOAD = ast.Load()


def place(node: ast.AST) -> dict[str, Any]:
    line = getattr(node, "lineno", 1)
    return {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0}


def runner_call(method: str, where: ast.AST, *args: Any) -> ast.Call:
    at = place(where)
    function = ast.Attribute(ast.Name(RUNNER, _LOAD, **at), method, _LOAD, **at)
    values = [a if isinstance(a, ast.expr) else ast.Constant(a, **at) for a in args]
    return ast.Call(function, values, [], **at)


def runner_statement(method: str, where: ast.AST, *args: Any) -> ast.stmt:
    return ast.Expr(runner_call(method, where, *args), **place(where))


def is_runner_call(node: ast.expr) -> bool:
    owner = getattr(getattr(node, "func", None), "value", None)
    return getattr(owner, "id", None) == RUNNER


def header_of(statement: ast.stmt) -> str | None:
    """The header that a marker carries."""
    call = getattr(statement, "value", None)
    if type(call) is ast.Call and getattr(call.func, "id", None) == RUNNER and call.args:
        return getattr(call.args[0], "value", None)
    return None


class Magic(NamedTuple):
    """A call of a magic."""

    name: str
    line: str
    body: str | None = None


def magic_call(statement: ast.stmt) -> Magic | None:
    """Returns the magic that a statement calls, in the form that IPython gives it, or None."""
    if type(getattr(statement, "value", None)) is not ast.Call:
        return None  # matching is slow
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(_, "run_line_magic" | "run_cell_magic"), args)):
            texts = [a.value for a in args if isinstance(a, ast.Constant) and type(a.value) is str]
            if len(texts) == len(args) and len(texts) in (2, 3):
                return Magic(*texts)
    return None


def bodies(statement: ast.stmt) -> list[list[ast.stmt]]:
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, field, None) for field in ("body", "orelse", "finalbody")]
    return [body for body in (*own, *(clause.body for clause in clauses)) if body]
