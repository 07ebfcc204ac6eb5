"""Which devices PyTorch's tensors are on, for the error about mixing them."""

from collections.abc import Callable, Iterable
from typing import Any

from ..library import lineage

_MOST_PARTS = 200


def is_tensor(value: object) -> bool:
    return "torch.Tensor" in lineage(value)


def devices(tensors: Iterable[Any]) -> list[str]:
    # PyTorch lets a scalar on the CPU mix with anything, and optimizers count their steps so.
    return sorted({str(each.device) for each in tensors if each.dim() or not each.is_cpu})


def fields(value: object) -> dict[str, Any]:
    """Returns an object's attributes, with a module's parameters, buffers and submodules."""
    found = dict(getattr(value, "__dict__", {}))
    for registry in ("_modules", "_parameters", "_buffers"):
        found |= found.pop(registry, {})
    return found


def path_to_cpu(
    path: str, value: Any, devices_in: Callable[[object], list[str]], depth: int = 6
) -> str | None:
    """Returns the path of a tensor on the CPU inside the value, such as `net.block.mask`."""
    if not depth or "cpu" not in devices_in(value):
        return None
    if type(value) in (list, tuple):
        parts = [(f"{path}[{n}]", each) for n, each in enumerate(value)]
    elif isinstance(value, dict) or is_tensor(value):
        return path
    else:
        parts = [
            (f"{path}[{n}]" if n.isdigit() else f"{path}.{n}", v) for n, v in fields(value).items()
        ]
    found = (path_to_cpu(name, each, devices_in, depth - 1) for name, each in parts[:_MOST_PARTS])
    return next(filter(None, found), path)


def help_with(stray: str | None) -> str:
    if stray is None:
        return (
            "help: move one to the other's device. "
            "A tensor's .to() returns a copy: x = x.to(device)"
        )
    return (
        f"help: {stray} is on the CPU. A model's .to() moves only parameters, registered "
        "buffers and submodules, and no optimizer's state: move that yourself"
    )
