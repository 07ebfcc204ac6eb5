"""Recognises an address in host memory that a GPU cannot reach, such as a CPU tensor's."""

import functools
from collections.abc import Sequence

from ...core import codes, mappings
from . import driver


@functools.cache
def _reaches_pageable_memory(gpu: int) -> bool:
    """Whether kernels may use any host memory, as with HMM or on a Grace Hopper."""
    return bool(driver.device_attribute(gpu, "PAGEABLE_MEMORY_ACCESS"))


def _is_unknown_to_cuda(address: int) -> bool:
    key = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    code, _ = driver.attempt("cuPointerGetAttribute", key, address)
    return code == codes.INVALID_VALUE


def is_out_of_reach(gpu: int, addresses: Sequence[int]) -> bool:
    """Whether the first address is in host memory, and the GPU can reach none of them.

    In doubt it returns False, as on any system but Linux.
    """
    if _reaches_pageable_memory(gpu):
        return False
    if not any(start <= addresses[0] < stop for start, stop in mappings.readable()):
        return False
    return all(map(_is_unknown_to_cuda, addresses))  # so they are neither pinned nor managed
