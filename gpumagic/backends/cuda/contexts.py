"""The GPUs' primary contexts, which every library shares, and the thread's current one."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from ...core import codes, resets
from ...core.errors import LaunchError
from ...core.undo import TemporaryChange
from . import detect, driver

LEGACY = 0
_DEEPEST_STACK = 64

_lock = threading.RLock()
_primary: dict[int, int] = {}
_ids: dict[int, int | None] = {}  # the primary contexts' ids; a reset changes them, not the handles
_active: set[int] = set()
_ordinals: dict[int, int] = {}
_proxy_streams: dict[int, int] = {}


def primary(index: int) -> int:
    """Returns the GPU's primary context, created if need be, and held until the GPU is reset."""
    if index not in _primary:
        with _lock:
            if index not in _primary:
                context = int(driver.call("cuDevicePrimaryCtxRetain", index))
                _ordinals[context] = index
                _ids[index] = _id_of(context)[1]
                _primary[index] = context
                _active.add(index)
    return _primary[index]


def _id_of(context: int) -> tuple[int, int | None]:
    """Returns the driver's status, and the context's id if it gives one."""
    if not _has_ids():
        return 0, None
    code, number = driver.attempt("cuCtxGetId", context)
    return code, None if code else int(number)


@functools.cache
def _has_ids() -> bool:
    return (detect.driver_cuda_version() or 0) >= 12000


def notice_reset(index: int) -> bool:
    """Asks whether the GPU has been reset unannounced, and announces it. It takes one call."""
    moment = resets.now()
    if index not in _active:
        return False
    if (known := _ids.get(index)) and (context := _primary.get(index)):
        code, number = _id_of(context)
        gone = code in (codes.INVALID_CONTEXT, codes.CONTEXT_IS_DESTROYED)
        gone = gone or number not in (known, None)
    else:
        code, active = driver.attempt("cuDevicePrimaryCtxGetState", index)
        gone = not (code or active)
    if gone:
        with resets.lock:
            if not resets.since(index, moment):  # another thread may have been quicker
                resets.announce(index)
    return gone


def _forget(index: int) -> None:
    # A reset does not release the context, so its handle stays valid, and stays in `_ordinals`.
    _active.discard(index)
    for table in (_primary, _ids, _proxy_streams):
        table.pop(index, None)


resets.forget.append(_forget)


def is_closed(index: int) -> bool:
    """Whether the GPU was reset and has no new context. A mark or an event must not make one."""
    return resets.since(index, 0) and not is_active(index)


def is_active(index: int) -> bool:
    """Whether the GPU has a context. It asks the driver, so it notices a reset."""
    notice_reset(index)
    if index not in _active and driver.call("cuDevicePrimaryCtxGetState", index):
        _active.add(index)
    return index in _active


def seen_active(index: int | None) -> bool:
    """Whether the GPU has been seen to have a context. It makes no driver call."""
    return index in _active


def several() -> bool:
    """Whether more than one GPU has been seen to have a context."""
    return len(_active) > 1


def current() -> int:
    """Returns the thread's current context, or 0 if there is none."""
    return int(driver.call("cuCtxGetCurrent"))


def ordinal_of(context: int) -> int:
    if context in _ordinals:
        return _ordinals[context]
    try:
        with _made_current(context):
            index = int(driver.call("cuCtxGetDevice"))
        if is_active(index):
            primary(index)  # most likely this very context, which is then known next time
    except LaunchError as error:
        if not error.sticky:
            raise
        return _unknown_and_dead()
    return index


def _unknown_and_dead() -> int:
    """Returns the ordinal of the first GPU whose context cannot be retained, or else 0."""
    # That is the GPU of a dead context, which may not say whose it is.
    for index in range(int(driver.call("cuDeviceGetCount"))):
        try:
            if is_active(index):
                primary(index)
        except LaunchError:
            return index
    return 0


def make_current(context: int) -> None:
    driver.call("cuCtxSetCurrent", context)
    if not context:  # that popped one context, and Numba may have pushed more
        for _ in range(_DEEPEST_STACK):
            if not current():
                break
            driver.call("cuCtxSetCurrent", 0)


class _made_current(TemporaryChange):
    def __init__(self, context: int) -> None:
        self._before = self._wanted = context

    def _make(self) -> None:
        self._before = current()
        if self._before != self._wanted:
            driver.call("cuCtxSetCurrent", self._wanted)

    def _revert(self) -> None:
        if self._before != self._wanted:
            code, _ = driver.attempt("cuCtxSetCurrent", self._before)
            if code and code not in codes.FATAL:  # there is no going back to a dead context
                raise driver.failure(code)


def bound(index: int) -> TemporaryChange:
    """A block in which a GPU's context is current. No library is told."""
    return _made_current(primary(index))


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Makes the current context current again after a block, which may be what starts CUDA."""
    before = current() if driver.ready() else 0
    try:
        yield
    finally:
        if driver.ready():
            make_current(before)


def proxy_stream(index: int) -> int:
    """A private blocking stream, which follows the legacy stream's work.

    Events and marks go there: on the legacy stream itself they would be a barrier between the
    user's blocking streams.
    """
    if index not in _proxy_streams:
        with _lock, bound(index):
            if index not in _proxy_streams:
                _proxy_streams[index] = int(driver.call("cuStreamCreateWithPriority", 0, 0))
    return _proxy_streams[index]
