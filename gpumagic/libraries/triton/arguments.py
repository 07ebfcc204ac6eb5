"""What may be wrong with the tensors that a Triton kernel is given."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ...session import session
from ..arrays import Extent
from ..hook_points import Problem
from ..torch.extents import extent_of


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _leaves(f"{name}[{position}]", item)
    else:
        yield name, unwrapped(value)


def unwrapped(value: Any) -> Any:
    """Returns the tensor inside a `triton.reinterpret`, or the number inside a `tl.constexpr`."""
    kind = type(value).__name__
    if kind == "TensorWrapper":
        return value.base
    return value.value if kind == "constexpr" else value


class Arguments:
    """A launch's tensors and integers, by the names of the kernel's parameters."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._values = dict(leaf for each in given.items() for leaf in _leaves(*each))
        extents = ((name, extent_of(value)) for name, value in self._values.items())
        self._tensors: dict[str, Extent] = {name: each for name, each in extents if each}

    def without_strides(self) -> list[Problem]:
        """Returns the problem of each strided tensor whose strides are not given."""
        numbers = [each for each in self._values.values() if type(each) is int]
        return [
            Problem(
                f"{name} is not contiguous (shape {tensor.shape}, strides "
                f"{tuple(stride // tensor.itemsize for stride in tensor.strides)}), and no "
                f"argument is its stride of {missing[0]}",
                f"Pass {name}.contiguous(), or pass its strides and use them.",
            )
            for name, tensor in self._tensors.items()
            if (missing := tensor.strides_missing_from(numbers))
        ]

    def on_another_gpu(self, index: int) -> Problem | None:
        """Returns the problem of a tensor that is not on the GPU of the launch."""
        gpus = {name: t.gpu for name, t in self._tensors.items() if t.size and t.gpu is not None}
        if (name := next((name for name, gpu in gpus.items() if gpu != index), None)) is None:
            return None
        what = f"{name} is on cuda:{gpus[name]}, but the launch is on cuda:{index}"
        if len(set(gpus.values())) > 1:
            return Problem(what, f'Move them all to one GPU, as in {name}.to("cuda:{index}").')
        block = f"`with torch.cuda.device({name}.device):`"
        if session.namespace:
            block = f"%%device {gpus[name]}, or {block}"
        return Problem(what, f"Triton launches on the current GPU. Run it under {block}.")

    def on_the_cpu(self) -> Problem | None:
        """Returns the problem of a tensor in host memory that no GPU can reach."""
        for name, tensor in self._tensors.items():
            is_pinned = sys.modules["torch"].Tensor.is_pinned
            if tensor.gpu is None and tensor.size and not is_pinned(self._values[name]):
                return Problem(f"{name} is on the CPU", f"Move it to the GPU, with {name}.cuda().")
        return None
