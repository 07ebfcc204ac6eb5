"""The adapters of the libraries that the user has imported."""

from __future__ import annotations

import functools
from collections.abc import Callable

from . import cupy
from .adapter import Adapter
from .imports import when_imported

# Each function gets the imported module, and calls `wake` once the library can be steered.
_WATCHERS = {"cupy": cupy.watch}


def watch(wake: Callable[[Adapter], None]) -> None:
    """Calls `wake` for each library, now or on the thread that first imports or starts it."""
    for name, watcher in _WATCHERS.items():
        when_imported(name, functools.partial(watcher, wake=wake))
