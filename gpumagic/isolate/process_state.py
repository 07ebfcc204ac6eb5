"""What both processes share: the directory, the path, the environment, generators and switches."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import random
import sys
from typing import Any, NamedTuple

from ..core.health import health
from ..libraries import registry
from ..libraries.imports import when_imported

_NOT_SHARED = "CUDA_VISIBLE_DEVICES"  # the worker has it by UUID
_due: dict[str, dict[str, Any]] = {}  # by library, the state that awaits its import


class ProcessState(NamedTuple):
    """What a cell can change in its process, outside its variables."""

    directory: str | None
    path: list[str]
    environment: dict[str, str]
    random: tuple[Any, ...] | None
    libraries: dict[str, dict[str, Any]]

    @classmethod
    def here(cls) -> ProcessState:
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        environment = {name: value for name, value in os.environ.items() if name != _NOT_SHARED}
        libraries = {
            library.module: library.transfer.global_state(module, not health.dead)
            for library in registry.LIBRARIES
            if (module := sys.modules.get(library.state_in))
        }
        path = list(map(str, sys.path))
        return cls(directory, path, environment, random.getstate(), _due | libraries)

    def since(self) -> ProcessState:
        """The state here, without the generators and switches that are still as in this one."""
        now = self.here()
        libraries = {
            name: {k: v for k, v in state.items() if v != self.libraries.get(name, {}).get(k)}
            for name, state in now.libraries.items()
        }
        drawn = None if now.random == self.random else now.random
        return now._replace(random=drawn, libraries=libraries)

    def adopt(self) -> None:
        now = self.here()
        if self.directory not in (None, now.directory):
            with contextlib.suppress(OSError):
                os.chdir(str(self.directory))
        if self.path != now.path:
            sys.path[:] = self.path
        for name in now.environment.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - now.environment.items())
        importlib.invalidate_caches()
        if self.random is not None:
            random.setstate(self.random)
        for name, state in self.libraries.items():
            is_awaited, _due[name] = name in _due, _due.get(name, {}) | state
            if not is_awaited:
                when_imported(registry.named(name).state_in, functools.partial(_set, name))


def _set(name: str, module: Any) -> None:
    registry.named(name).transfer.set_global_state(module, _due.pop(name), not health.dead)
