"""The sizes that were requested of CuPy's pool, which keeps only rounded ones and lists none."""

import gc
import sys
import weakref
from typing import Any

from . import redzones

_ROUNDING = 512

# The arrays from before --check was turned on, or None until they are needed.
_older: list[weakref.ref[Any]] | None = None


def forget_older_arrays() -> None:
    global _older
    _older = None


def _owners() -> list[Any]:
    """Returns the older arrays that own their memory."""
    global _older
    if _older is None:
        kind = sys.modules["cupy"].ndarray
        arrays = (each for each in gc.get_objects() if type(each) is kind)
        _older = [weakref.ref(each) for each in arrays if each.base is None]
    return [array for each in _older if (array := each()) is not None]


def _is_unowned(memory: Any) -> bool:
    """Whether it is another allocator's, so that its size is only what someone has claimed."""
    is_wrapped = isinstance(memory, sys.modules["cupy"].cuda.UnownedMemory)
    return is_wrapped and not redzones.has_redzones(memory)


def _requested(array: Any) -> range:
    memory = array.data.mem
    is_its_own_size = array.data.ptr == memory.ptr and 0 <= memory.size - array.nbytes < _ROUNDING
    size = array.nbytes if is_its_own_size and array.flags.forc else memory.size
    return range(memory.ptr, memory.ptr + size)


def on_gpu(index: int) -> list[range]:
    """Returns the addresses of the live allocations."""
    found = [range(m.ptr, m.ptr + m.size) for m in list(redzones.live) if m.device_id == index]
    for array in _owners():
        if array.data.device_id == index and array.size and not _is_unowned(array.data.mem):
            found.append(_requested(array))
    return found


def behind(pointer: Any) -> range | None:
    """Returns the allocation of a MemoryPointer, such as `x.data`, unless it is not CuPy's."""
    memory = pointer.mem
    if _is_unowned(memory):
        return None
    if not redzones.has_redzones(memory):
        for array in _owners():
            if array.data.mem is memory:
                return _requested(array)
    return range(memory.ptr, memory.ptr + memory.size)
