"""The AST transformer: a cell's body becomes a `with` block, under its header or `%device`'s."""

import ast
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from ..session import session
from .nodes import (
    OWN_SCOPES,
    bodies,
    header_of,
    is_runner_call,
    magic_call,
    place,
    runner_call,
    runner_statement,
)
from .statements import lines_of, marked

_DEEP = re.compile(r"--(trace|step)\b")
_ISOLATE = re.compile(r"^[^#]*--isolate\b")
_EXTENSION_MAGICS = ("load_ext", "reload_ext", "unload_ext")


class _Shown(ast.NodeTransformer):
    """A rewriting that displays each expression statement, as Python's interactive mode does."""

    def __init__(self, method: str) -> None:
        self._method = method

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Expr):
            if not is_runner_call(node.value):
                node.value = runner_call(self._method, node, node.value)
            return node
        return node if isinstance(node, (*OWN_SCOPES, ast.expr)) else self.generic_visit(node)


def _display_last(body: list[ast.stmt], interactivity: str, method: str) -> None:
    """Does IPython's part for the last statement, which it cannot see inside the block."""
    last = body[-1]
    if interactivity == "last_expr_or_assign":
        targets = getattr(last, "targets", None) or [getattr(last, "target", None)]
        assigns = isinstance(last, ast.Assign | ast.AugAssign | ast.AnnAssign)
        if assigns and len(targets) == 1 and isinstance(targets[0], ast.Name):
            value = ast.Name(targets[0].id, ast.Load(), **place(last))
            body.append(runner_statement(method, last, value))
            return
    is_expression = isinstance(last, ast.Expr)
    if interactivity == "last" or (interactivity.startswith("last_") and is_expression):
        _Shown(method).visit(last)


def _globals_in(body: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], int]]:
    for index, statement in enumerate(body):
        if isinstance(statement, ast.Global):
            yield body, index
        elif not isinstance(statement, (ast.Expr, ast.Assign, *OWN_SCOPES)):
            for inner in bodies(statement):
                yield from _globals_in(inner)


def _without_globals(body: list[ast.stmt]) -> list[ast.stmt]:
    """Replaces the body's `global` statements with `pass`, unless it awaits."""
    # A cell may say `global x` after using x, as IPython compiles its statements one by one.
    found = list(_globals_in(body))
    awaits = (ast.Await, ast.AsyncFor, ast.AsyncWith)
    # With an await, IPython has judged the text synchronous, and would abandon the coroutine.
    if found and not any(isinstance(node, awaits) for s in body for node in ast.walk(s)):
        for block, index in found:
            block[index] = ast.Pass(**place(block[index]))
    return body


def _within(body: list[ast.stmt], where: ast.AST, method: str, *args: Any) -> list[ast.stmt]:
    return [ast.With([ast.withitem(runner_call(method, where, *args))], body, **place(where))]


def _isolated(
    body: list[ast.stmt],
    where: ast.AST,
    header: str | None,
    interactivity: str,
    display: str,
    later: bool = False,
) -> ast.stmt:
    """Returns the statement that runs the body in the isolated worker."""
    # The worker gets the statements as text, by their lines. `later` ones follow other code.
    first, _ = lines_of(body[0])
    code = ast.unparse(ast.Module(body, []))
    call = runner_call("isolate", where, header, first, body[-1].end_lineno, code, later)
    return runner_statement("keep" if interactivity == "none" else display, where, call)


def _after_future_imports(body: list[ast.stmt]) -> int:
    found = [i for i, s in enumerate(body) if getattr(s, "module", "") == "__future__"]
    return found[-1] + 1 if found else 0


def guard_headers(module: ast.Module, interactivity: str, display: str = "show") -> bool:
    """Puts the module's body under its markers' guards, and returns whether it has a marker.

    `display` is the runner's method for values.
    """
    start = _after_future_imports(module.body)
    markers = list(itertools.takewhile(header_of, module.body[start:]))
    if not markers:
        return False
    headers = [header_of(marker) or "" for marker in markers]
    body = _without_globals(module.body[start + len(markers) :])
    if not body:
        module.body = [runner_statement("refuse_empty", markers[0], headers[0])]
        return True
    if any(_ISOLATE.search(header) for header in headers):
        alone = headers[0] if len(headers) == 1 else ""
        module.body[start:] = [_isolated(body, markers[0], alone, interactivity, display)]
        return True
    deep = any(_DEEP.search(header) for header in headers)
    body = marked(body, markers[-1], deep)
    _display_last(body, interactivity, display)
    for marker, header in zip(reversed(markers), reversed(headers), strict=True):
        body = _within(body, marker, "guard", (header, deep))
    if interactivity == "last":  # IPython then runs the last node interactively
        body.append(ast.Pass(**place(markers[0])))
    module.body[start:] = body
    return True


def _is_own_magic(statement: ast.stmt) -> bool:
    magic = magic_call(statement)
    if magic is None or magic.body is not None:
        return False
    about_us = magic.name in _EXTENSION_MAGICS and magic.line.strip() == "gpumagic"
    return about_us or magic.name in ("device", "gpu") or magic.line.startswith("GPUMagic")


def _starts_guarding(statement: ast.stmt) -> bool:
    """Whether it is a line magic after which the rest of its cell needs a block around it."""
    magic = magic_call(statement)
    if magic is None:
        return False
    return magic.name == "device" or (magic.name == "gpu" and "nan" in magic.line.split())


def guard_implicitly(module: ast.Module, interactivity: str, held: str) -> None:
    """Guards the code between gpumagic's own line magics, which may change what is held."""
    start = _after_future_imports(module.body)
    statements = _without_globals(module.body[start:])
    lines = [magic.line for s in statements if (magic := magic_call(s)) and magic.name == "device"]
    deep = any(_DEEP.search(line) for line in (held, *lines))
    may_isolate = any(_ISOLATE.search(line) for line in (held, *lines))
    out: list[ast.stmt] = []
    later = False
    for own, group in itertools.groupby(statements, _is_own_magic):
        part = list(group)
        if own:
            out += part
            continue
        first, last = part[0], part[-1] is statements[-1]
        shown = interactivity if last else "none"
        apart = _isolated(part, first, None, shown, "show", later) if may_isolate else None
        body = marked(part, first, deep)
        _display_last(body, shown, "show")
        body = _within(body, first, "implicit")
        if apart is not None:
            body = [ast.If(runner_call("isolating", first), [apart], body, **place(first))]
        out += [*body, ast.Pass(**place(first))]
        later = True
    module.body[start:] = out


class BlockTransformer(ast.NodeTransformer):
    """The AST transformer of one shell, which puts cells under their guards.

    `held` gives the flags of a cell with no header: None for no guard.
    """

    def __init__(self, shell: Any, held: Callable[[], str | None]) -> None:
        self._shell = shell
        self._held = held

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Module):
            return node
        # A silent execution announces no tree, and a nested one is under its cell's guard.
        whole_cell, session.running.tree_is_due = session.running.tree_is_due, False
        held = self._held() if whole_cell else None
        calls = [s for s in node.body if type(s) is ast.Expr and type(s.value) is ast.Call]
        if calls or held is not None:
            # Raising would unregister this transformer. A marker that stays fails its cell.
            with contextlib.suppress(RecursionError):
                interactivity = self._shell.ast_node_interactivity
                if not guard_headers(node, interactivity) and whole_cell:
                    starts = any(_starts_guarding(each) for each in calls)
                    if held is not None or starts:
                        guard_implicitly(node, interactivity, held or "")
        return node
