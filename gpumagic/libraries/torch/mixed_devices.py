"""Explains PyTorch's error about tensors on different devices: which tensor, and how to move it."""

import ast
import collections
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..library import lineage
from . import explaining

_MOST_OBJECTS = 20_000
_REGISTRIES = ("_modules", "_parameters", "_buffers")
# After one of these, the tensor itself is no operand.
_NOT_THE_TENSOR = {"to", "cuda", "cpu", "shape", "size", "device", "dtype", "item"}

_MOVE_ONE = (
    "move one to the other's device, as in x = x.to(device). A tensor that the line makes, as with "
    "torch.zeros(), is on the CPU unless it is given device="
)


class FailedFrame(NamedTuple):
    """A frame of the error's traceback, with the expression that it was evaluating."""

    frame: FrameType
    expression: ast.AST | None
    is_installed: bool


class Explanation(NamedTuple):
    """What is on the wrong device, if that is known, and the fix."""

    facts: list[str]
    fix: str


class _Found(NamedTuple):
    """A value that an operand leads to."""

    path: str  # such as `batch["labels"]`
    value: Any
    parent: "_Found | None" = None
    is_registered: bool = False  # with its parent, a module, whose .to() then moves it

    def ancestry(self) -> list["_Found"]:
        """Returns the values from the operand down to this one."""
        return [*self.parent.ancestry(), self] if self.parent else [self]


def explain(error: BaseException, frames: list[FailedFrame]) -> Explanation:
    """Explains the error. `frames` are those of its traceback, outermost first."""
    selves: list[Any] = [each.frame.f_locals.get("self") for each in frames]
    running = list({id(each): each for each in selves if _is(each, "Module")}.values())
    models = [each for each in running if not _is(each, "DataParallel")]
    wrapped = [each.module for each in running if _is(each, "DataParallel")]
    if wrapped and "must have its parameters" in str(error):
        return Explanation(
            _split(wrapped),
            "DataParallel needs the whole model on its first GPU: call model.cuda() first. "
            "transformers' Trainer wraps a model in it when it sees several GPUs, unless the "
            "model has a device map",
        )
    pair = next(filter(None, map(_operands_that_met, reversed(frames))), None)
    facts, fix = [], _MOVE_ONE
    if pair is not None:
        stray, other = (_as_the_user_calls_it(each, frames) or each for each in pair)
        facts = [f"{stray.path} is on {_place(stray)}, but {other.path} is on {_place(other)}"]
        # A library's own name for a tensor is of no use in the user's code.
        if _as_the_user_calls_it(pair[0], frames) or stray.path.startswith("self."):
            is_current = other.value.device.index == sys.modules["torch"].cuda.current_device()
            fix = _fix(stray, "cuda" if is_current else str(other.value.device))
    if "." in (layer := explaining.path_of(models[::-1])) and facts:
        facts.append(f"they met inside {layer}")
    if split := _split(models):
        return Explanation(
            facts + split,
            "where the model passes from one GPU to the next, move the tensor along with .to(), "
            "or else put the whole model on one GPU",
        )
    return Explanation(facts, fix)


def _is(value: object, kind: str) -> bool:
    return f"torch.{kind}" in lineage(value)


def _place(found: _Found) -> str:
    return "the CPU" if found.value.is_cpu else str(found.value.device)


def _split(models: list[Any]) -> list[str]:
    for model in models:
        tensors = _tensors([_Found("", model)])
        gpus = sorted({str(each.value.device) for each in tensors if each.value.is_cuda})
        if len(gpus) > 1:
            return [f"the model, a {type(model).__name__}, is split over {' and '.join(gpus)}"]
    return []


def _operands_that_met(failed: FailedFrame) -> tuple[_Found, _Found] | None:
    """Returns a tensor on the wrong device and one on a GPU, if the expression has both."""
    tensors = list(_tensors(_operands(failed), into_any_object=False))
    first = next((each for each in tensors if each.value.is_cuda), None)
    if first is None:
        return None
    stray = next((each for each in tensors if each.value.device != first.value.device), None)
    return None if stray is None else (stray, first)


def _as_the_user_calls_it(found: _Found, frames: list[FailedFrame]) -> _Found | None:
    """Looks for a tensor, or the one that it is a view of, in the user's own expressions."""
    for failed in frames:
        for each in () if failed.is_installed else _tensors(_operands(failed)):
            if each.value is found.value or each.value is found.value._base:
                return each
    return None


def _fix(stray: _Found, device: str) -> str:
    ancestry, move = stray.ancestry(), f'.to("{device}")'
    at = next((n for n, each in enumerate(ancestry) if _is(each.value, "Module")), None)
    if at is not None:
        model = ancestry[at]
        if not all(each.is_registered for each in ancestry[at + 1 :]):
            return (
                "a model's .to() moves only its parameters, buffers and submodules. Use "
                "register_buffer() for a tensor, and nn.ModuleList for a list of layers"
            )
        name = "model" if model.path == "self" else model.path
        if any(each.value.is_cuda for each in _tensors([model])):
            return (
                f"call {name}{move} again. A layer that is added or replaced after that call "
                "starts on the CPU"
            )
        return f"call {name}{move} first"
    if any(_is(each.value, "Optimizer") for each in ancestry):
        return (
            "a model's .to() does not move its optimizer's state. Move the model first, and then "
            "make the optimizer or load its state"
        )
    if stray.value.is_leaf and stray.value.requires_grad:
        return (
            f'make {stray.path} with device="{device}". The copy that .to() returns is no leaf, so '
            "an optimizer would not train it"
        )
    holder = stray.parent
    if holder is not None and type(holder.value) is tuple:
        return f"move it where it is used: {stray.path}{move}"
    entries = [*(_entries(holder.value) or {}).values()] if holder else []
    if holder and entries[1:] and all(_is(each, "Tensor") and each.is_cpu for each in entries):
        name = holder.path
        return f"move every entry: {name} = {{k: v{move} for k, v in {name}.items()}}"
    return f"move it, and keep the copy that .to() returns: {stray.path} = {stray.path}{move}"


def _operands(failed: FailedFrame) -> list[_Found]:
    """Returns the variables, attributes and entries that an expression names. No code runs."""
    variables = {**failed.frame.f_globals, **failed.frame.f_locals}
    operands: list[_Found] = []

    def follow(node: ast.AST) -> _Found | None:
        """Returns the node's value. If that is unknown, its known parts count as operands."""
        if isinstance(node, ast.Name):
            return _Found(node.id, variables[node.id]) if node.id in variables else None
        if not isinstance(node, ast.Attribute | ast.Subscript):
            operands.extend(filter(None, map(follow, ast.iter_child_nodes(node))))
            return None
        owner = follow(node.value)
        if isinstance(node, ast.Subscript):
            key = follow(node.slice)
            operands.extend(filter(None, [key]))
            index: Any = key.value if key else getattr(node.slice, "value", None)
            step = _subscript(index)
        elif node.attr in _NOT_THE_TENSOR:
            return None
        else:
            step = f".{node.attr}"
        if owner is None:
            return None
        part = next((each for each in _parts(owner) if each.path == owner.path + step), None)
        if part is None:
            operands.append(owner)
        return part

    if failed.expression is not None:
        operands.extend(filter(None, [follow(failed.expression)]))
    return operands


def _subscript(key: object) -> str:
    if type(key) is str:
        return f'["{key}"]'
    return f"[{key}]" if type(key) is int else "[...]"


def _attributes(value: object) -> dict[str, Any]:
    if issubclass(type(value), type) or type(value) is type(ast):
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _entries(value: Any) -> dict[Any, Any] | None:
    """Returns a dict's entries, or those of a UserDict such as a tokenizer's batch."""
    if "collections.UserDict" in lineage(value):
        value = _attributes(value).get("data")
    return dict(dict.items(value)) if issubclass(type(value), dict) else None


def _parts(found: _Found) -> Iterator[_Found]:
    path, value = found.path, found.value
    if _is(value, "Tensor"):
        return
    if (entries := _entries(value)) is not None:
        for key, each in entries.items():
            yield _Found(path + _subscript(key), each, found)
    elif type(value) in (list, tuple):
        yield from (_Found(f"{path}[{n}]", each, found) for n, each in enumerate(value))
    else:
        attributes = _attributes(value)
        for registry in _REGISTRIES if _is(value, "Module") else ():
            for name, each in attributes.pop(registry, {}).items():
                yield _Found(
                    path + (f"[{name}]" if name.isdigit() else f".{name}"), each, found, True
                )
        yield from (_Found(f"{path}.{name}", each, found) for name, each in attributes.items())


def _tensors(roots: list[_Found], into_any_object: bool = True) -> Iterator[_Found]:
    """Yields the tensors that the roots lead to, nearest first.

    Without `into_any_object`, it looks only into containers and modules.
    """
    queue, seen = collections.deque(roots), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        found = queue.popleft()
        value = found.value
        if id(value) in seen:
            continue
        seen.add(id(value))
        is_container = type(value) in (list, tuple) or _entries(value) is not None
        if _is(value, "Tensor"):
            # PyTorch lets a scalar on the CPU mix with anything.
            if value.dim() or not value.is_cpu:
                yield found
        elif into_any_object or is_container or _is(value, "Module"):
            queue.extend(itertools.islice(_parts(found), _MOST_OBJECTS // 20))
