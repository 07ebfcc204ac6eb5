"""The CUDA streams that the notebook's variables hold."""

import contextlib
import weakref
from collections.abc import Iterable

from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import Error
from ..core.stream import Stream
from ..libraries import recognise
from ..memory import walk
from ..session import session

# By the object's id, since asking the driver about a stream takes several calls.
_adopted: dict[int, Stream] = {}


def cuda_streams(nested: bool = False, names: Iterable[str] | None = None) -> dict[str, Stream]:
    """By variable name; with `nested`, also from inside them. CUDA must have started."""
    if names is None:
        variables = session.namespace.copy()
    else:
        variables = {name: session.namespace.get(name) for name in names}
    if nested:
        search, roots = walk.Search(session.namespace, 20_000), walk.users_variables(variables)
        inside = search.find(roots, recognise.is_stream)
        variables = {}
        for name, value in inside:
            variables[f"{name} ({id(value):#x})" if name in variables else name] = value
    wanted = set(filter(recognise.is_stream_type, set(map(type, variables.values()))))
    found = {}
    for name, value in variables.items() if wanted else ():
        owned = type(value) in wanted and not recognise.of(value).borrows_handle(value)
        if owned and walk.is_users(name):
            with contextlib.suppress(Error, TypeError, ValueError, AttributeError):
                stream = value if isinstance(value, Stream) else _adopt(name, value)
                if stream.device.type is DeviceType.CUDA:
                    found[name] = stream
    return found


def names_by_handle() -> dict[int, str]:
    """Makes no driver call, so any thread may ask."""
    variables = session.namespace.copy()
    wanted = set(filter(recognise.is_stream_type, set(map(type, variables.values()))))
    found: dict[int, str] = {}
    for name, value in variables.items() if wanted else ():
        if type(value) in wanted and walk.is_users(name):
            with contextlib.suppress(Exception):  # the protocol is anybody's code
                found.setdefault(recognise.stream_handle(value), name)
    return found


def _adopt(name: str, value: object) -> Stream:
    handle = recognise.stream_handle(value)
    known = _adopted.get(id(value))
    if known is None or known.handle != handle:
        known = backend_for(DeviceType.CUDA).adopt(handle, name, None, None)
        with contextlib.suppress(TypeError):
            weakref.finalize(value, _adopted.pop, id(value), None)
            _adopted[id(value)] = known
    return known
