"""Under --step, hands every operation on a GPU to the stepper."""

import functools
from typing import Any

from ...core.notices import say_once
from ..hook_points import Step, Stepper
from ..library import lineage
from . import modes


def mode_for(torch: Any, step: Stepper) -> Any:
    """Returns a dispatch mode in which each operation on a GPU goes through `step`."""
    if not hasattr(modes.mode_class(torch).__base__, "ignore_compile_internals"):
        say_once("eager", "with this PyTorch, compiled code runs uncompiled under --step.")
    return modes.mode_class(torch)(functools.partial(_dispatch, torch, step))


def _gpu_of(torch: Any, values: list[Any]) -> int | None:
    for each in modes.leaves(values):
        if isinstance(each, torch.Tensor):
            if each.is_cuda and "torch.FakeTensor" not in lineage(each):
                return int(each.get_device())
        elif isinstance(each, torch.device) and each.type == "cuda":
            return int(torch.cuda.current_device() if each.index is None else each.index)
    return None


def _dispatch(
    torch: Any, step: Stepper, function: Any, types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    call = functools.partial(function, *args, **kwargs)
    gpu = _gpu_of(torch, [*kwargs.values(), *args]) if torch.cuda.is_initialized() else None
    if gpu is None:
        return call()
    name = function.name().removeprefix("aten::").partition(".")[0]
    detail, forward = "", modes.forward_of_running_node()
    if node := torch._C._current_autograd_node():
        detail = f"in {node.name()}, the backward pass"
        if forward is not None:
            detail += " of this line"
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    return step(Step(name, gpu, stream, detail, forward and forward.line), call)
