"""The calls before a guarded cell's statements, which tell its tracker where it is."""

import ast

from .nodes import OWN_SCOPES, bodies, magic_call, runner_statement

# Calls in a kernel's arguments that queue no work which could fault.
_HARMLESS_CALLS = frozenset(
    "abs arange bool bool_ ceil complex complex64 complex128 double empty empty_like float float16 "  # noqa: SIM905
    "float32 float64 floor full full_like int int8 int16 int32 int64 intc len max min ones "
    "ones_like round tuple uint8 uint16 uint32 uint64 uintp zeros zeros_like".split()
)
# In a callee's place: the statement only hands a function and its arguments to `launch`.
ONLY_LAUNCHES = ""
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def marked(body: list[ast.stmt], header: ast.AST, deep: bool) -> list[ast.stmt]:
    """Returns the body with a call before each statement that tells the tracker where it is.

    With `deep`, also inside loops and blocks, but never inside a function or a class.
    """
    return _block(body, header, deep, ())


def _block(
    body: list[ast.stmt], before: ast.AST, deep: bool, loops: tuple[ast.stmt, ...]
) -> list[ast.stmt]:
    out: list[ast.stmt] = []
    for statement in body:
        enters = deep and not isinstance(statement, OWN_SCOPES) and bool(bodies(statement))
        # Each call sits on the line before, since it ends that statement's site.
        if isinstance(statement, ast.Continue) and loops:
            out.append(_at_head(loops[-1], before, loops[:-1]))
        elif enters:
            out.append(_at_head(statement, before, loops))
            if isinstance(statement, _LOOPS):
                out.append(runner_statement("loop", statement, statement.lineno))
            _enter(statement, loops)
        else:
            place = *lines_of(statement), _callee(statement), tuple(loop.lineno for loop in loops)
            out.append(runner_statement("at", before, place))
        out.append(statement)
        before = statement
    return out


def _enter(statement: ast.stmt, loops: tuple[ast.stmt, ...]) -> None:
    for body in bodies(statement):
        main, last = body is getattr(statement, "body", None), body[-1]
        repeats = main and isinstance(statement, _LOOPS)
        body[:] = _block(body, statement, True, (*loops, statement) if repeats else loops)
        if repeats:
            body.insert(0, _lap(statement))
        body.append(_at_head(statement, last, loops))  # a loop's or a `with`'s head runs again


def _at_head(statement: ast.stmt, where: ast.AST, loops: tuple[ast.stmt, ...]) -> ast.stmt:
    parts = [getattr(statement, field, None) for field in ("test", "iter", "subject")]
    parts += [item.context_expr for item in getattr(statement, "items", ())]
    last = max([statement.lineno, *(part.end_lineno for part in parts if part is not None)])
    lines = tuple(loop.lineno for loop in loops)
    return runner_statement("at", where, (statement.lineno, last, None, lines))


def _lap(loop: ast.stmt) -> ast.stmt:
    target = getattr(loop, "target", None)
    while isinstance(target, ast.Tuple | ast.List) and target.elts:
        target = target.elts[0]
    if not isinstance(target, ast.Name):
        return runner_statement("lap", loop, loop.lineno, None, None)
    value = ast.copy_location(ast.Name(target.id, ast.Load()), target)
    return runner_statement("lap", loop, loop.lineno, target.id, value)


def _callee(statement: ast.stmt) -> str | None:
    """The variable called, if the statement is one direct call that queues nothing else."""
    if type(getattr(statement, "value", None)) is not ast.Call:
        return None  # matching is slow
    match statement:
        case ast.Expr(ast.Call(ast.Name("launch") | ast.Attribute(_, "launch"), args, keywords)):
            values = [*args, *(keyword.value for keyword in keywords)]
            return ONLY_LAUNCHES if all(map(_reads_no_data, values)) else None
        case ast.Expr(ast.Call(ast.Name(name)) as call):
            inner = [n.func for n in ast.walk(call) if isinstance(n, ast.Call) and n is not call]
            names = {getattr(f, "attr", None) or getattr(f, "id", None) for f in inner}
            values = [*call.args[2:], *(k.value for k in call.keywords if k.arg in ("args", None))]
            starred = [each for each in call.args[:2] if isinstance(each, ast.Starred)]
            plain = names <= _HARMLESS_CALLS and not any(map(_may_compute, [*values, *starred]))
            return name if plain else None
    return None


def _may_compute(arguments: ast.expr) -> bool:
    """Whether one of a kernel's arguments may be an array operation, like `x[i]` or `a @ b`."""
    if isinstance(arguments, ast.Subscript):
        return getattr(arguments.value, "attr", None) != "shape"
    if isinstance(arguments, ast.BinOp | ast.Compare | ast.UnaryOp):
        return not isinstance(getattr(arguments, "operand", None), ast.Constant)
    if isinstance(arguments, ast.Call):  # a harmless one, such as a scalar's type
        return False
    inner = [each for each in ast.iter_child_nodes(arguments) if isinstance(each, ast.expr)]
    return any(map(_may_compute, inner))


def _reads_no_data(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple | ast.List):
        return all(map(_reads_no_data, node.elts))
    return isinstance(node, ast.Name | ast.Constant | ast.Attribute | ast.Lambda)


def lines_of(statement: ast.stmt) -> tuple[int, int]:
    if (magic := magic_call(statement)) and magic.body is not None:
        return statement.lineno, statement.lineno + len(magic.body.rstrip().splitlines())
    decorators = getattr(statement, "decorator_list", None)
    first = decorators[0].lineno if decorators else statement.lineno
    return first, statement.end_lineno or statement.lineno
