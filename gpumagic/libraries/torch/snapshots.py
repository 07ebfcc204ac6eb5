"""What is noted of an operation, so that its rule can be applied to copies of its indices later.

It holds no tensor and no module alive.
"""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from ..hook_points import Arguments, BadValue, Keywords, Note, Operands, Span
from .plain import plain

_KEPT = frozenset({"indices", "index", "target", "offsets"})
# The targets of the first are probabilities. The second has no assert that a copy could explain.
_NOT_KEPT = ("binary_cross_entropy", "multilabel_margin_loss_forward")


class _Tensor(NamedTuple):
    """A tensor's layout. `span` is its place among the copies, if it has one."""

    shape: Sequence[int]
    dtype: Any
    identity: int
    strides: Sequence[int] = ()
    span: int | None = None
    base_shape: Sequence[int] | None = None

    def rebuilt(self, copies: list[bytes]) -> Any:
        torch = sys.modules["torch"]
        if self.span is None:
            return torch.zeros((), dtype=self.dtype, device="cpu").expand(self.shape)
        flat = torch.frombuffer(bytearray(copies[self.span]), dtype=self.dtype)
        values = flat.as_strided(self.shape, self.strides)
        if self.base_shape is not None:
            return values.reshape(self.base_shape).clone().view(self.shape)
        return values.detach()


def running_modules(frame: FrameType | None) -> list[Any]:
    """Returns the modules whose calls have led to a frame, innermost first."""
    running = []
    while frame is not None:
        # Reading a frame's locals keeps their values alive until it ends. Unlike `_call_impl`,
        # this frame has none that change, such as an output that a hook replaces.
        if frame.f_code.co_name == "_wrapped_call_impl":
            module = frame.f_locals.get("self")
            if isinstance(module, sys.modules["torch"].nn.Module):
                running.append(module)
        frame = frame.f_back
    return running


def _kept(value: Any, spans: list[Span]) -> _Tensor:
    """Returns the layout of some indices, and adds their memory to the spans."""
    shape, strides, count = value.shape, value.stride(), value.numel()
    if not count:
        return _Tensor(shape, value.dtype, 0)
    if not value.is_contiguous():
        count = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    # data_ptr() would make a copy-on-write tensor copy its memory.
    address = getattr(value, "const_data_ptr", value.data_ptr)()
    spans.append(Span(address, count * value.itemsize, value.get_device()))
    base = value._base if len(shape) > 1 and shape[1] == 1 else None
    whole = base is not None and base.is_contiguous() and base.numel() == math.prod(shape)
    base_shape = base.shape if base is not None and whole else None
    return _Tensor(shape, value.dtype, 0, strides, len(spans) - 1, base_shape)


def _judge(
    operands: Operands, modules: list[Callable[[], Any]], copies: list[bytes]
) -> BadValue | None:
    from . import explaining, tensors

    def rebuilt(value: Any) -> Any:
        if isinstance(value, _Tensor):
            return value.rebuilt(copies)
        return list(map(rebuilt, value)) if isinstance(value, list) else value

    table = operands.arguments.get("weight", operands.arguments.get("self"))
    arguments = {name: rebuilt(value) for name, value in operands.arguments.items()}
    ranges = tensors.ranges_of(Operands(operands.operation, operands.name, arguments))
    if not (found := tensors.first_violation(ranges)):
        return None
    running = [module for each in modules if (module := each()) is not None]
    return explaining.described(found, operands.name, running, table.identity if table else 0)


def noter(
    operation: str, name: str, parameters: list[str]
) -> Callable[[Arguments, Keywords, FrameType | None], Note | str] | None:
    """Returns the function that notes a call, or says why it cannot. None if it takes no index."""
    if _KEPT.isdisjoint(parameters) or operation in _NOT_KEPT:
        return None
    torch = sys.modules["torch"]
    tensor, plainly, masks = torch.Tensor, torch._C.DisableTorchFunction, (torch.bool, torch.uint8)
    backward_pass = torch._C._current_graph_task_id
    is_deterministic = torch.are_deterministic_algorithms_enabled

    def note(args: Arguments, kwargs: Keywords, caller: FrameType | None) -> Note | str:
        if backward_pass() != -1:
            return ""  # the forward pass has had the same indices
        spans: list[Span] = []
        keys, values = parameters, [*args[1:]]
        if kwargs:
            keys, values = [*keys[: len(values)], *kwargs], [*values, *kwargs.values()]
        try:
            with plainly():
                for at, value in enumerate(values):
                    if not isinstance(value, tensor):
                        if keys[at] != "indices":
                            continue
                        indices = plain(value)
                        if all(each is None or each.dtype in masks for each in indices):
                            return ""
                        values[at] = [
                            None if each is None else _kept(each, spans) for each in indices
                        ]
                    elif keys[at] in _KEPT:
                        values[at] = _kept(plain(value), spans)
                    else:
                        operand = plain(value)
                        values[at] = _Tensor(operand.shape, operand.dtype, id(value))
        except RuntimeError:
            return "they are not in a plain dense tensor"
        modules: list[Callable[[], Any]] = [*map(weakref.ref, running_modules(caller))]
        deterministic = is_deterministic()  # which may have changed by the time of a fault

        def judge(copies: list[bytes]) -> BadValue | None:
            arguments = dict(zip(keys, values, strict=False), deterministic=deterministic)
            return _judge(Operands(operation, name, arguments), modules, copies)

        return Note(spans, judge)

    return note
