"""The wrapper that a PyTorch scheduler puts around its optimizer's `step`, made to be pickled."""

import inspect
import types
import weakref
from typing import Any


class _Step:
    """Notes each step, without which the scheduler warns that it was called too early."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = self._optimizer()
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Step, (self._optimizer(),)


def is_step(value: object) -> bool:
    if type(value) is types.FunctionType:
        return "opt_ref" in value.__code__.co_freevars and "_wrapped_by_lr_sched" in vars(value)
    return type(value) is _Step


def reduce(step: Any) -> tuple[Any, ...]:
    return _Step, (inspect.getclosurevars(step).nonlocals["opt_ref"](),)
