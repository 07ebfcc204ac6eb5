"""The adapters of the libraries that the user has imported."""

from __future__ import annotations

import functools
from collections.abc import Callable

from . import cupy, torch
from .adapter import Adapter, Bind
from .imports import when_imported


def watch(wake: Callable[[Adapter], None], bind: Bind) -> None:
    """Calls `wake` for each library, now or on the thread that first imports or starts it.

    Numba needs no adapter: it takes the driver's context, and has no current stream. JAX has
    only a default device, which `jax.py` steers for both device types.
    """
    when_imported("cupy", functools.partial(cupy.watch, wake=wake, bind=bind))
    when_imported("torch", functools.partial(torch.watch, wake=wake, bind=bind))
