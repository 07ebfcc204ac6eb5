"""The blocks that PyTorch's caching allocator has handed out."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Block(NamedTuple):
    """A live block. `size` is what the allocator has rounded `requested` up to."""

    address: int
    size: int
    requested: int
    stream: int


def live_blocks(torch: Any, index: int) -> Iterator[Block]:
    """Yields those on one GPU. Other allocators than the native one keep no list."""
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"] if segment["device"] == index else ():
            if block["state"] == "active_allocated":
                yield Block(address, block["size"], block["requested_size"], segment["stream"])
            address += block["size"]
