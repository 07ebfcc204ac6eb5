"""Collectives on CPU devices, through NumPy."""

from typing import Any

import numpy as np

from ..runtime.streams import current_stream
from .plan import OPS, Kind, Plan


def run(plan: Plan) -> list[Any]:
    # No stream orders the caller's next NumPy call, so the results must be complete on return.
    for device in plan.devices:
        current_stream(device).synchronize()
    arrays = [np.asarray(array) for array in plan.arrays]
    if plan.kind is Kind.BROADCAST:
        whole = arrays[plan.root]
    elif plan.kind is Kind.ALL_GATHER:
        whole = np.concatenate([np.atleast_1d(array) for array in arrays], dtype=plan.dtype)
    else:
        whole = arrays[0].copy()
        with np.errstate(all="ignore"):  # a GPU overflows without a warning too
            for array in arrays[1:]:
                OPS[plan.op](whole, array, out=whole)
    if plan.kind is Kind.REDUCE_SCATTER:
        return [part.copy() for part in np.split(whole, len(arrays))]
    return [whole.copy() for _ in plan.receivers]
