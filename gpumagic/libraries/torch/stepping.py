"""Under --step, a dispatch mode that hands every operation on a GPU to the stepper."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ...core.notices import say_once
from ..library import lineage
from ..seams import Step, Stepper

_MOST_ORIGINS = 200_000


def _own_line(frame: FrameType | None) -> tuple[CodeType, int] | None:
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "gpumagic"):
        frame = frame.f_back
    return (frame.f_code, frame.f_lineno) if frame else None


@functools.cache
def mode_class(torch: Any) -> Callable[[Stepper], Any]:
    modes = importlib.import_module("torch.utils._python_dispatch")
    base = modes.TorchDispatchMode
    leaves = importlib.import_module("torch.utils._pytree").tree_leaves

    def gpu_of(args: Any, kwargs: dict[str, Any]) -> int | None:
        for each in leaves((kwargs, args)):
            if (
                isinstance(each, torch.Tensor)
                and each.is_cuda
                and "torch.FakeTensor" not in lineage(each)
            ):
                return int(each.get_device())
            if isinstance(each, torch.device) and each.type == "cuda":
                return int(torch.cuda.current_device() if each.index is None else each.index)
        return None

    class Stepping(base):  # type: ignore[misc, valid-type]
        supports_higher_order_operators = True

        def __init__(self, step: Stepper) -> None:
            super().__init__()
            self._step = step
            # The line that made each of autograd's nodes, by the node's number.
            self._origins: dict[int, tuple[CodeType, int] | None] = {}
            if not hasattr(base, "ignore_compile_internals"):
                say_once("eager", "with this PyTorch, compiled code runs uncompiled under --step.")

        def __exit__(self, *error: object) -> None:
            """Leaves the stack, also from under a mode that the cell has left open."""
            stack = modes._get_current_dispatch_mode_stack()
            above = stack[stack.index(self) + 1 :] if self in stack else []
            for _ in above:
                modes._pop_mode()
            super().__exit__(*error)
            for each in above:
                modes._push_mode(each)

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # gpumagic's frames are skipped anyway, and this would import Dynamo

        def __torch_dispatch__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            call = functools.partial(function, *args, **kwargs or {})
            with torch._C.DisableTorchFunction():
                gpu = gpu_of(args, kwargs or {}) if torch.cuda.is_initialized() else None
            if gpu is None:
                return call()
            name, detail, origin = (
                function.name().removeprefix("aten::").partition(".")[0],
                "",
                None,
            )
            if node := torch._C._current_autograd_node():
                origin = self._origins.get(node._sequence_nr())
                detail = f"in {node.name()}, the backward pass" + " of this line" * bool(origin)
            elif (number := torch.autograd._get_sequence_nr() - 1) not in self._origins:
                if len(self._origins) > _MOST_ORIGINS:
                    self._origins.clear()
                self._origins[number] = _own_line(sys._getframe(1))
            return self._step(
                Step(name, gpu, torch._C._cuda_getCurrentRawStream(gpu), detail, origin), call
            )

    return Stepping
