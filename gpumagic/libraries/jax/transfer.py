"""Sends JAX's arrays, devices and settings to the isolated worker, and back."""

import enum
import importlib
from collections.abc import Callable
from typing import Any

from ...core.notices import say
from ..library import Transfer, lineage

ARRAY = "jaxlib.ArrayImpl"
_DEVICE = "jaxlib.Device"
_PLAIN = (bool, int, float, str, type(None))


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Returns the reduction of a JAX array or device, and None for anything else.

    JAX's own pickle puts every array on the default device, and narrows it to 32 bits unless
    `jax_enable_x64` is on at that moment. It refuses a device, and so a mesh or a sharding.
    """
    kinds = lineage(value)
    if _DEVICE in kinds:
        return _device, (value.platform, value.id)
    if ARRAY not in kinds:
        return None
    if value.is_deleted():  # as after it was donated to a compiled function
        return _deleted_array, (value.shape, value.dtype)
    home = min(value.devices(), key=lambda device: device.id)
    return _array, (*value.__reduce__(), home, value.sharding if value.committed else None)


def _device(platform: str, number: int) -> Any:
    for device in importlib.import_module("jax").local_devices(backend=platform):
        if device.id == number:
            return device
    raise LookupError(f"JAX has no {platform}:{number} in the process that receives it")


def _array(rebuild: Callable[..., Any], arguments: Any, home: Any, sharding: Any) -> Any:
    jax = importlib.import_module("jax")
    # The public name of this block differs between JAX's versions.
    with jax._src.config.enable_x64(True), jax.default_device(home):
        array = rebuild(*arguments)
        return array if sharding is None else jax.device_put(array, sharding)


def _deleted_array(shape: tuple[int, ...], dtype: Any) -> Any:
    jax = importlib.import_module("jax")
    with jax._src.config.enable_x64(True):
        array = jax.numpy.empty(shape, dtype)
    array.delete()
    return array


class JaxTransfer(Transfer):
    """How JAX's settings travel to the isolated worker."""

    def global_state(self, module: Any, with_cuda: bool) -> dict[str, Any]:
        settings = dict(module.config.values)
        del settings["jax_default_device"]  # each process's guards set that
        for name, value in settings.items():
            if isinstance(value, enum.Enum):  # whose class the other process would have to import
                settings[name] = value.value
        return {name: value for name, value in settings.items() if type(value) in _PLAIN}

    def set_global_state(self, module: Any, state: dict[str, Any], with_cuda: bool) -> None:
        now = self.global_state(module, with_cuda)
        for name, value in state.items():
            if name in now and value != now[name]:
                try:
                    module.config.update(name, value)
                except RuntimeError as error:  # a few are fixed once JAX has started
                    say(f"{name} differs between the notebook and the isolated worker: {error}")
