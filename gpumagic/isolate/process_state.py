"""The working directory, the import path and the environment, which both processes share."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import NamedTuple

_NOT_SHARED = "CUDA_VISIBLE_DEVICES"  # the worker has it by UUID


class ProcessState(NamedTuple):
    """What a cell can change in its process, outside its variables."""

    directory: str | None
    path: list[str]
    environment: dict[str, str]

    @classmethod
    def here(cls) -> ProcessState:
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        environment = {name: value for name, value in os.environ.items() if name != _NOT_SHARED}
        return cls(directory, list(map(str, sys.path)), environment)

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
