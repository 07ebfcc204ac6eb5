"""Seeded random programs, run plain and isolated, and all that they leave as comparable data."""

import collections
import random


def describe(variables):
    """Values, and which objects are the same one: each mutable object has a number."""
    numbers = {}

    def visit(value):
        kind = type(value).__name__
        if isinstance(value, int | float | str | bytes | None):
            return repr(value)
        if isinstance(value, tuple):
            return [visit(each) for each in value]
        if id(value) in numbers:
            return numbers[id(value)][0]
        numbers[id(value)] = len(numbers), value
        if kind in ("DataFrame", "Series"):
            return kind, value.to_json(orient="split")
        if kind in ("Tensor", "Parameter"):
            return kind, str(value.dtype), value.tolist(), value.requires_grad, visit(value.grad)
        if kind == "ndarray":
            return kind, value.shape, [visit(each) for each in value.ravel().tolist()]
        if isinstance(value, dict):
            return kind, [(visit(k), visit(v)) for k, v in value.items()]
        if isinstance(value, set | bytearray):
            return kind, sorted(value)
        if isinstance(value, list | collections.deque):
            return kind, [visit(each) for each in value]
        if hasattr(value, "named_parameters"):
            return kind, value.training, [visit(each) for each in value.parameters()]
        if hasattr(value, "param_groups"):
            return kind, visit(value.param_groups), visit(value.state)
        return kind, [(name, visit(getattr(value, name, None))) for name in ("a", "b")]

    return [(name, visit(variables[name])) for name in sorted(variables)]


def compare(shell, setup, statements, names, seed):
    """`statements` may hold {any}, for one of `names`, and {n}, for a small number."""
    chance = random.Random(seed)

    def cell():
        picked = chance.choices(statements, k=chance.randint(1, 4))
        lines = [s.format(any=chance.choice(names), n=chance.randint(0, 2)) for s in picked]
        return "\n".join(f"try: {line}\nexcept LookupError: pass" for line in lines)

    before, middle, after = cell() + "\n" + cell(), cell(), cell() + "\n" + cell()
    results = []
    for header in ("", "%%device cpu --isolate\n"):
        shell.ok(f"{setup}\n{before}")
        shell.ok(header + middle)
        seen = describe({name: shell.variables[name] for name in names})
        shell.ok(after)  # shows what shares memory
        results.append((seen, describe({name: shell.variables[name] for name in names})))
    assert results[0] == results[1], (
        f"seed {seed}\n{before}\n# isolated:\n{middle}\n# then:\n{after}"
    )
