"""JAX: its errors, its memory, and its way to the isolated worker."""

import sys
from typing import Any

from ...core import codes
from .. import error_text
from ..library import Errors, Library, Memory, lineage
from .transfer import ARRAY, JaxTransfer


def has_started_on_cuda() -> bool:
    return "cuda" in getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())


class JaxErrors(Errors):
    """How JAX's errors are recognised."""

    def error_code(self, error: Any) -> int | None:
        own = type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError")
        if own and "RESOURCE_EXHAUSTED" in str(error) and has_started_on_cuda():
            return codes.OUT_OF_MEMORY
        return error_text.code_by_name(error) if own else None


class JaxMemory(Memory):
    """How JAX holds GPU memory."""

    def is_gpu_array(self, value: Any) -> bool | None:
        if ARRAY not in lineage(value):
            return False
        return any(device.platform == "gpu" for device in value.sharding.device_set)


class Jax(Library):
    """What is known about JAX, apart from its default device."""

    name, module, packages = "JAX", "jax", ("jax", "jaxlib")
    state_in = "jax"

    errors = JaxErrors()
    memory = JaxMemory()
    transfer = JaxTransfer()
