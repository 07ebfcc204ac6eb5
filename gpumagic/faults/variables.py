"""The CUDA streams that the notebook's variables hold."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable

from ..core.device import DeviceType
from ..core.errors import Error
from ..core.stream import Stream
from ..libraries import recognise
from ..memory import walk
from . import notebook

# By the object's id, since asking the driver about a stream takes several calls.
_adopted: dict[int, Stream] = {}


def _is_owned_stream(kind: type) -> bool:
    """An ExternalStream owns nothing, so its handle may dangle."""
    return recognise.is_stream_type(kind) and kind.__name__ != "ExternalStream"


def cuda_streams(nested: bool = False, names: Iterable[str] | None = None) -> dict[str, Stream]:
    """By variable name; with `nested`, also from inside them. CUDA must have started."""
    if names is None:
        variables = notebook.namespace.copy()
    else:
        variables = {name: notebook.namespace.get(name) for name in names}
    if nested:
        search, roots = walk.Search(notebook.namespace, 20_000), walk.users_variables(variables)
        inside = search.find(roots, lambda value: _is_owned_stream(type(value)))
        variables = {f"{name} ({id(value):#x})": value for name, value in inside}
    wanted = set(filter(_is_owned_stream, set(map(type, variables.values()))))
    found = {}
    for name, value in variables.items() if wanted else ():
        # Numba's external streams own nothing either.
        if type(value) in wanted and walk.is_users(name) and not getattr(value, "external", False):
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
