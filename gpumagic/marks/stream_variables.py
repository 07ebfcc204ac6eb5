"""The CUDA streams that the notebook's variables hold."""

import contextlib
import weakref
from collections.abc import Iterable

from ..backends.cuda import driver
from ..core import bugs, resets
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import Error
from ..core.stream import Stream, is_destroyed
from ..libraries import recognise
from ..memory import walk
from ..session import session

_LOST = "streams that a reset has destroyed may not be known"
# By the object's id, since asking the driver about a stream takes several calls.
_adopted: dict[int, Stream] = {}
# The objects that the driver had not been asked about when a reset was noticed, by their ids.
# It may have destroyed them, so only the user's own word makes gpumagic touch them.
_doubtful: dict[int, object] = {}


def cuda_streams(nested: bool = False, names: Iterable[str] | None = None) -> dict[str, Stream]:
    """Returns the streams in variables, and with `nested` inside them. CUDA must have started."""
    found = {}
    for name, value in _objects(nested, names).items():
        if id(value) not in _doubtful:
            with contextlib.suppress(Error, TypeError, ValueError, AttributeError):
                stream = value if isinstance(value, Stream) else _adopt(name, value)
                if stream.device.type is DeviceType.CUDA and not is_destroyed(stream):
                    found[name] = stream
    return found


def _objects(nested: bool, names: Iterable[str] | None = None) -> dict[str, object]:
    """Returns the user's stream objects that own their handles. It makes no driver call."""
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
            found[name] = value
    return found


def names_by_handle() -> dict[int, str]:
    """Returns stream variables' names by handle. It makes no driver call, so any thread may ask."""
    variables = session.namespace.copy()
    wanted = set(filter(recognise.is_stream_type, set(map(type, variables.values()))))
    found: dict[int, str] = {}
    for name, value in variables.items() if wanted else ():
        if type(value) in wanted and walk.is_users(name):
            with contextlib.suppress(Exception):  # the protocol is anybody's code
                found.setdefault(recognise.stream_handle(value), name)
    return found


def known(value: object) -> Stream | None:
    """Returns what the driver has said of a library's stream, if it was found in a variable."""
    stream = _adopted.get(id(value))
    return stream if stream and stream.handle == recognise.stream_handle(value) else None


def _adopt(name: str, value: object) -> Stream:
    if (stream := known(value)) is None:
        stream = backend_for(DeviceType.CUDA).adopt(
            recognise.stream_handle(value), name, None, None
        )
        with contextlib.suppress(TypeError):
            weakref.finalize(value, _adopted.pop, id(value), None)
            _adopted[id(value)] = stream
    return stream


def _before_reset(index: int) -> None:
    """Learns each stream's GPU while the driver can still be asked."""
    with bugs.contained(_LOST):
        if driver.ready():
            cuda_streams(nested=True)


def _forget(index: int) -> None:
    with bugs.contained(_LOST):
        for value in _objects(nested=True).values():
            if not (isinstance(value, Stream) or id(value) in _adopted):
                _doubtful[id(value)] = value


resets.before.append(_before_reset)
resets.forget.append(_forget)
