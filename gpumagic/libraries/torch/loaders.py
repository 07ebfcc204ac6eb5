"""Counts the passes over DataLoaders that have no workers, for the advice of --time."""

import functools
from typing import Any

from ...session import session
from ..imports import when_imported

ADVICE = "a DataLoader loaded its batches in this process. Give it num_workers=4, or more"

passes_without_workers = 0


def count_passes() -> None:
    """Starts counting, now or once PyTorch is imported. Give it to `session.once`."""
    when_imported("torch.utils.data.dataloader", _wrap)


def _wrap(module: Any) -> None:
    iterator = getattr(module, "_SingleProcessDataLoaderIter", None)
    if iterator is None:
        return
    original = iterator.__init__

    @functools.wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        global passes_without_workers
        passes_without_workers += 1
        original(*args, **kwargs)

    session.replace(iterator, "__init__", __init__)
