"""Collectives on GPUs: lays out CuPy's buffers, and describes them to NCCL."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..core.guards import DeviceGuard, MultiStreamGuard
from ..runtime.streams import current_stream
from . import nccl
from .plan import Kind, Plan

_WIDER = {"int16": "int32", "uint16": "uint32"}  # NCCL has no 16-bit integers
_ON_TRUTH_VALUES = {"sum": "max", "prod": "min"}  # NumPy's "or" and "and"


class _Wire(NamedTuple):
    """How data goes through NCCL: buffers hold `stored`, and it sees `seen`, with `op`."""

    stored: np.dtype[Any]
    seen: np.dtype[Any]
    op: str


def _wire_for(plan: Plan) -> _Wire:
    dtype, op, byte = plan.dtype, plan.op, np.dtype("uint8")
    if not plan.kind.reduces:
        return _Wire(dtype, byte, op)
    if dtype.kind == "b":
        return _Wire(dtype, byte, _ON_TRUTH_VALUES.get(op, op))
    if dtype.kind == "c":
        return _Wire(dtype, np.finfo(dtype).dtype, op)
    stored = np.dtype(_WIDER.get(dtype.name, dtype))
    return _Wire(stored, stored, op)


def run(plan: Plan) -> list[Any]:
    cupy, wire = sys.modules["cupy"], _wire_for(plan)
    # With a device current that takes part, NCCL's own switching back touches no other GPU.
    with DeviceGuard(plan.devices[0]) as guard:
        alone = len(plan.devices) == 1
        communicators = [] if alone else nccl.communicators(plan.devices)
        streams = [current_stream(device) for device in plan.devices]
        # CuPy's pool reuses a buffer only on the stream that it was made on, so temporaries made
        # on these streams can be dropped once the collective is queued.
        with MultiStreamGuard(streams):
            sent, received = [], {}
            for rank, array in enumerate(plan.arrays):
                guard.set_device(plan.devices[rank])
                if rank in plan.receivers:
                    received[rank] = cupy.empty(plan.shape, wire.stored)
                unread = plan.kind is Kind.BROADCAST and rank != plan.root
                sent.append(received[rank] if unread else _packed(array, wire))
            if math.prod(plan.shape) and alone:
                received[0].data.copy_from_device_async(sent[0].data, sent[0].nbytes)
            elif math.prod(plan.shape):
                ranks = enumerate(zip(communicators, sent, streams, strict=True))
                nccl.as_group(
                    _call(plan, wire, communicator, source, received.get(rank), stream.handle)
                    for rank, (communicator, source, stream) in ranks
                )
            results = []
            for rank, result in received.items():
                guard.set_device(plan.devices[rank])
                results.append(result.astype(plan.dtype, copy=False))
            return results


def _packed(array: Any, wire: _Wire) -> Any:
    return array.astype(wire.stored, order="C", copy=False)


def _call(
    plan: Plan, wire: _Wire, communicator: Any, source: Any, target: Any, stream: int
) -> Callable[[], object]:
    counted = target if plan.kind is Kind.REDUCE_SCATTER else source
    op = nccl.constant(wire.op)
    method, options = {
        Kind.ALL_REDUCE: (communicator.allReduce, [op]),
        Kind.REDUCE: (communicator.reduce, [op, plan.root]),
        Kind.BROADCAST: (communicator.broadcast, [plan.root]),
        Kind.ALL_GATHER: (communicator.allGather, []),
        Kind.REDUCE_SCATTER: (communicator.reduceScatter, [op]),
    }[plan.kind]
    return functools.partial(
        method,
        source.data.ptr,
        0 if target is None else target.data.ptr,  # reduce writes only at the root
        counted.nbytes // wire.seen.itemsize,
        nccl.constant(wire.seen.name),
        *options,
        stream,
    )
