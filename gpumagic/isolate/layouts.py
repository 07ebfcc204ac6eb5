"""Arrays of any library as addresses and strides, and back again."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ..core.guards import DeviceGuard
from ..libraries import recognise, registry
from ..libraries.arrays import Layout


def layout_of(array: Any) -> Layout | None:
    return recognise.of(array).transfer.layout(array)


def _on(gpu: int | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if gpu is None else DeviceGuard(gpu)


def allocate(libraries: set[str], gpu: int | None, size: int) -> tuple[Any, int]:
    """Bytes that those libraries' arrays can all view, and their address."""
    # A tensor needs a storage of PyTorch's own, and the others can borrow any address.
    with _on(gpu):
        block = registry.named("torch" if "torch" in libraries else min(libraries)).transfer.empty(
            size, gpu
        )
    layout = layout_of(block)
    assert layout is not None
    return block, layout.address


def view(layout: Layout, owners: Sequence[Any]) -> Any:
    with _on(layout.gpu):
        return registry.named(layout.library).transfer.view(layout, owners)
