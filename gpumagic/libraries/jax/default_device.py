"""JAX's default device, which follows the guards of both device types. JAX is never started."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from ...core.backend import Undo
from ...core.device import DeviceType
from ...core.notices import say_once
from ...session import session
from ..imports import when_imported

_TYPES = {"cpu": DeviceType.CPU, "gpu": DeviceType.CUDA, "cuda": DeviceType.CUDA}


# Returns a block after which the thread has the CUDA context that it had before.
KeepContext = Callable[[], contextlib.AbstractContextManager[object]]


class _Thread(threading.local):
    keep_context: KeepContext  # set with `wanted`
    wanted: tuple[DeviceType, int] | None = None
    given: object = None  # the JAX device that a guard set last


_thread = _Thread()


class _DefaultDevice:
    """JAX's setting. Its public `with` block cannot begin halfway through a guard."""

    def __init__(self, jax: Any) -> None:
        self._bridge = jax._src.xla_bridge
        self._setting = jax._src.config.default_device
        self._unset = jax._src.config.config_ext.unset
        self._devices: dict[DeviceType, dict[int, Any]] = {}
        self._clear_caches = jax.clear_caches
        self._first_device: object = None  # what the call that started JAX was steered to
        self._hooked = hasattr(self._bridge, "register_backend_initialization_hook")
        self.initial = self._unset, self._setting.get_global()
        if self._hooked:
            self._bridge.register_backend_initialization_hook(self._started)
        self._executor = jax._src.interpreters.pxla

    def watch_start(self) -> None:
        start, read = self._bridge.backends, self._executor.get_default_device

        @functools.wraps(start)
        def backends() -> Any:
            """Starts JAX, and keeps the current context.

            XLA opens each GPU in turn, and would leave the last one's context current.
            """
            if _thread.wanted is None or self._bridge._backends:
                return start()
            with _thread.keep_context():
                return start()

        @functools.wraps(read)
        def get_default_device() -> Any:
            """Returns JAX's default device, after starting JAX if this thread has chosen one.

            JAX's first call reads the default device and then starts, which is too late.
            """
            if _thread.wanted is not None and not self._devices:
                backends()  # `read` is about to do the same
                self.catch_up()
            return read()

        if not self._bridge._backends:
            session.replace(self._bridge, "backends", backends)
            session.replace(self._executor, "get_default_device", get_default_device)

    def _learn(self, client: Any) -> None:
        kind = _TYPES.get(client.platform)
        if kind is not None and kind not in self._devices:
            self._devices[kind] = {
                device.local_hardware_id if kind is DeviceType.CUDA else position: device
                for position, device in enumerate(client.local_devices())
            }

    def _started(self, client: Any) -> None:
        """Learns the devices of a new client, and applies this thread's choice.

        It runs under JAX's lock, so it may ask the client but not JAX.
        """
        self._learn(client)
        before = _thread.given
        self.catch_up()
        if _thread.given is not before:
            self._first_device = _thread.given

    def forget_first_call(self) -> None:
        """Clears JAX's caches if its first call ran on any device but the first.

        JAX caches that call as made with no default device, and would run it there again.
        """
        device, self._first_device = self._first_device, None
        if device is not None and device != self._bridge.local_devices()[0]:
            self._clear_caches()

    def catch_up(self) -> None:
        """Applies this thread's device, unless the user's `with jax.default_device` is in force."""
        local = self._setting.get_local()
        if local is self._unset or local is _thread.given:
            self.apply()

    def apply(self) -> None:
        if not self._hooked:
            for client in list(self._bridge._backends.values()):
                self._learn(client)
        if _thread.wanted is not None and (device := self._find(*_thread.wanted)) is not None:
            self._setting.set_local(device)
            _thread.given = device

    def _find(self, kind: DeviceType, index: int) -> Any:
        devices = self._devices.get(kind)
        if not devices or index in devices:
            return (devices or {}).get(index)
        if kind is DeviceType.CUDA:
            say_once(("JAX", kind, index), f"JAX has no cuda:{index}, so it stays where it was.")
            return None
        say_once(("JAX", kind, index), f"JAX has no cpu:{index}, so it uses its first CPU device.")
        return devices[0]

    def save(self) -> tuple[object, object]:
        return self._setting.get_local(), self._setting.get_global()

    def restore(self, local: object, shared: object) -> None:
        self._setting.set_local(local)
        # Other threads share that one, so only the main thread's guards put it back.
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and self._setting.get_global() is not shared:
            self._setting._set(shared)


_jax: _DefaultDevice | None = None


def follow(kind: DeviceType, index: int, keep_context: KeepContext) -> None:
    """Makes that device JAX's default on this thread, now or once JAX has started."""
    _thread.keep_context, _thread.wanted = keep_context, (kind, index)
    if _jax is not None:
        _jax.apply()


def catch_up() -> None:
    """Gives JAX this thread's device, if it was chosen before another thread started JAX."""
    if _jax is not None:
        _jax.catch_up()


def save() -> Undo:
    session.once(_find)
    wanted, given = _thread.wanted, _thread.given
    saved = None if _jax is None else _jax.save()

    def undo() -> None:
        _thread.wanted, _thread.given = wanted, given
        if _jax is not None:
            _jax.restore(*(saved or _jax.initial))
            _jax.catch_up()  # JAX may have started inside this guard, and an outer one holds
            if wanted is None:
                _jax.forget_first_call()

    return undo


def _wake(jax: Any) -> None:
    global _jax
    try:
        _jax = _jax or _DefaultDevice(jax)
        _jax.watch_start()
    except AttributeError:
        say_once("JAX's version", "this version of JAX does not follow the guards' device.")


def _find() -> None:
    when_imported("jax", _wake)
