"""The CUDA streams that the notebook's variables hold."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref

from ..core.device import DeviceType
from ..core.errors import Error
from ..core.stream import Stream
from ..libraries import recognise
from ..memory.walk import is_users
from . import notebook

# By the object's id, since asking the driver about a stream takes several calls.
_adopted: dict[int, Stream] = {}


def cuda_streams() -> dict[str, Stream]:
    """By variable name. CUDA must have started."""
    variables = notebook.namespace.copy()
    kinds = set(map(type, variables.values()))
    # An ExternalStream owns nothing, so its handle may dangle.
    wanted = {k for k in kinds if recognise.is_stream_type(k) and k.__name__ != "ExternalStream"}
    found = {}
    for name, value in variables.items() if wanted else ():
        if type(value) in wanted and is_users(name):
            with contextlib.suppress(Error, TypeError, ValueError, AttributeError):
                stream = value if isinstance(value, Stream) else _adopt(name, value)
                if stream.device.type is DeviceType.CUDA:
                    found[name] = stream
    return found


def _adopt(name: str, value: object) -> Stream:
    from ..backends.cuda import backend

    handle = recognise.stream_handle(value)
    known = _adopted.get(id(value))
    if known is None or known.handle != handle:
        known = dataclasses.replace(backend.adopt(handle, name, None, None), owner=None)
        with contextlib.suppress(TypeError):
            weakref.finalize(value, _adopted.pop, id(value), None)
            _adopted[id(value)] = known
    return known
