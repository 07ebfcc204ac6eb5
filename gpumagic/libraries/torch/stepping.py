"""Under --step, a dispatch mode that hands every operation on a GPU to the stepper."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ...core.notices import say_once
from ..hook_points import Step, Stepper
from ..library import lineage

_ORIGIN = "gpumagic_origin"  # the key in a node's metadata
Origin = tuple[CodeType, int] | None


def _own_line(frame: FrameType | None) -> Origin:
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "gpumagic"):
        frame = frame.f_back
    return (frame.f_code, frame.f_lineno) if frame else None


class _Origins:
    """Stores in each of autograd's nodes the line that made it.

    A node's sequence number cannot stand for it, as each thread counts for itself. A result gets
    its node only after the mode has returned it, so its line is stored at the next operation.
    """

    def __init__(self) -> None:
        self._weak_reference = importlib.import_module("torch.utils.weak").TensorWeakRef
        self._due: list[tuple[Callable[[], Any], Origin]] = []

    def note(self, results: list[Any], origin: Origin) -> None:
        self._due += [(self._weak_reference(each), origin) for each in results]

    def store(self) -> None:
        due, self._due = self._due, []
        for reference, origin in due:
            result = reference()
            with contextlib.suppress(RuntimeError):  # a view may refuse to give its node
                if result is not None and result.grad_fn is not None:
                    result.grad_fn.metadata.setdefault(_ORIGIN, origin)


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
            self._origins = _Origins()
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
                self._origins.store()
                gpu = gpu_of(args, kwargs or {}) if torch.cuda.is_initialized() else None
            if gpu is None:
                return call()
            name, detail, origin = (
                function.name().removeprefix("aten::").partition(".")[0],
                "",
                None,
            )
            if node := torch._C._current_autograd_node():
                origin = node.metadata.get(_ORIGIN)
                detail = f"in {node.name()}, the backward pass"
                if origin is not None:
                    detail += " of this line"
            stream = torch._C._cuda_getCurrentRawStream(gpu)
            result = self._step(Step(name, gpu, stream, detail, origin), call)
            with torch._C.DisableTorchFunction():
                results = [each for each in leaves(result) if isinstance(each, torch.Tensor)]
                if args and (result is args[0] or (name.startswith("_foreach") and result is None)):
                    # A write gives its target, and a view's base, a new node only in grad mode.
                    targets = leaves(args[0]) if torch.is_grad_enabled() else []
                    results = [each for each in targets if isinstance(each, torch.Tensor)]
                    results += [each._base for each in results if each._base is not None]
                self._origins.note(results, _own_line(sys._getframe()) or origin)
            return result

    return Stepping
