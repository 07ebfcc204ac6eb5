"""Reads what PyTorch's tensors, autograd graphs and pool hold, past any subclass's code."""

import contextlib
import functools
import math
import sys
from collections.abc import Collection
from typing import Any

from ..arrays import Buffer, PoolUse
from ..library import Memory, lineage
from .blocks import live_blocks

_BLOCK = 512  # its allocator rounds sizes up to this many bytes
_MOST_NODES = 500_000


def _read(tensor: Any, attribute: str) -> Any:
    """Returns a tensor's attribute, past the code of a subclass or of a PyTorch mode."""
    native = sys.modules["torch"]._C
    with native.DisableTorchFunction():
        found = getattr(native.TensorBase, attribute).__get__(tensor)
        return found() if attribute == "untyped_storage" else found


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


class PyTorchMemory(Memory):
    """How PyTorch holds GPU memory."""

    def is_gpu_array(self, value: Any) -> bool | None:
        if "torch.Tensor" not in (kinds := lineage(value)):
            return None
        return "torch.FakeTensor" not in kinds and bool(_read(value, "is_cuda"))

    def buffer(self, array: Any) -> Buffer | None:
        try:
            storage = _read(array, "untyped_storage")
            if storage.device.type != "cuda":  # a subclass may only claim to be there
                return None
            size = math.ceil(storage.nbytes() / _BLOCK) * _BLOCK
            return Buffer(storage.device.index, storage.data_ptr(), size)
        except (RuntimeError, TypeError):  # as for a sparse tensor
            return None

    def attached(self, array: Any) -> list[object]:
        is_leaf = "torch.Tensor" in lineage(array) and _read(array, "is_leaf")
        return [_read(array, "grad")] if is_leaf else []

    def saved(self, array: Any, seen: set[object]) -> list[object]:
        """Returns the saved tensors, past the unpack hooks, which could run a checkpoint again."""
        left, found = [_read(array, "grad_fn")] if "torch.Tensor" in lineage(array) else [], []
        while left and len(seen) < _MOST_NODES:
            if (node := left.pop()) is None or node in seen:
                continue
            seen.add(node)
            left += [following for following, _ in node.next_functions]
            for name in _saved_names(type(node)):  # type: ignore[arg-type]
                with contextlib.suppress(RuntimeError, AttributeError):  # freed, or before 2.9
                    raw = getattr(node, name)
                    found += [each.data for each in (raw if isinstance(raw, tuple) else [raw])]
        return [each for each in found if self.is_gpu_array(each)]

    def limit_reached(self, error: Any) -> str | None:
        if "iB allowed;" not in str(error):
            return None
        return "PyTorch has a limit: raise it with set_per_process_memory_fraction()"

    def pool_use(self, index: int) -> PoolUse | None:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return None
        try:
            counts = cuda.memory_stats_as_nested_dict(index)
            live, reserved, stuck = (
                counts[f"{kind}_bytes"]["all"]
                for kind in ("allocated", "reserved", "inactive_split")
            )
        except (RuntimeError, KeyError):  # a pluggable allocator, such as RMM's, keeps none
            return None
        cached = reserved["current"] - live["current"]
        return PoolUse(live["current"], cached, stuck["current"], live["peak"])

    def allocations(self, index: int) -> list[range]:
        blocks = live_blocks(sys.modules["torch"], index)
        return [range(each.address, each.address + each.requested) for each in blocks]

    def workspaces(self, index: int, traced: Collection[int]) -> list[Buffer]:
        from .workspaces import find

        return find(sys.modules["torch"], index, traced)

    def may_have_run_out_on(self, index: int, error: Any) -> bool:
        return f" GPU {index} " in str(error)

    def has_emptied_cache(self, error: Any) -> bool:
        return "torch.OutOfMemoryError" in lineage(error)

    def release(self, index: int) -> None:
        if (use := self.pool_use(index)) and use.cached:
            sys.modules["torch"].cuda.empty_cache()
