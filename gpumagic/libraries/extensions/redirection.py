"""Redirects an extension's launches through the shim, which makes each a watched call."""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ...core import bugs
from ...core.errors import LaunchError
from ...core.notices import say_once
from ..hook_points import HookPoint, Kind, Watch
from . import held, slots
from .builds import Build
from .launches import ENTRIES, Kernels, NativeLaunch, Record


@functools.cache
def _shim_code() -> bytes:
    """Returns the shim as a library, built by the compiler that builds extensions."""
    compiler = shlex.split(sys.modules["torch.utils.cpp_extension"].get_cxx_compiler())
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("shim.c"), Path(folder, "shim.so")
        options = ["-x", "c", "-w", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
        subprocess.run(
            [*compiler, *options, source, "-o", library], check=True, capture_output=True
        )
        return library.read_bytes()


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Redirection:
    """One extension's launches. The shim calls `see`, `hold` and `raise_on_main_thread`."""

    def __init__(self, build: Build, watch: Watch) -> None:
        # Its own CUDA runtime is found through it, and may not be PyTorch's.
        self.runtime = ctypes.CDLL(str(build.library), os.RTLD_NOLOAD | os.RTLD_LAZY)
        self.obstacle = ""  # why its launches cannot be redirected
        self._build = build
        self._replaced: dict[int, int] = {}  # what each slot held
        self._kernels = Kernels(build, self.runtime)
        point = HookPoint(
            Kind.KERNEL,
            ("torch",),
            locate=lambda args, _: (args[0].name, None, args[0].stream, None),
            describe=lambda args, _: args[0],
            is_native_launch=True,
        )
        self._watched = watch(NativeLaunch.make_original, point)

    @property
    def is_on(self) -> bool:
        return bool(self._replaced)

    @functools.cached_property
    def _shim(self) -> ctypes.CDLL:
        """A copy of its own, since a shim holds the functions of one runtime."""
        file = os.memfd_create("gpumagic-shim")  # left open, so that no other has its path
        os.write(file, _shim_code())
        shim = ctypes.CDLL(f"/proc/self/fd/{file}")
        originals = (ctypes.c_void_p * len(ENTRIES)).in_dll(shim, "originals")
        originals[:] = [_address(getattr(self.runtime, name, None)) for name in ENTRIES]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # a launch may still be on its way
        ctypes.c_void_p.in_dll(shim, "handler").value = id(self)
        return shim

    @functools.cached_property
    def _slots(self) -> dict[int, str]:
        return slots.find(self.runtime, ENTRIES)

    def turn(self, on: bool) -> None:
        while self._replaced and not on:
            slots.exchange(*self._replaced.popitem())
        if not on or self._replaced or self.obstacle:
            return
        if not self._slots:
            self.obstacle = "it launches nothing through a shared CUDA runtime"
        try:
            for slot, name in self._slots.items():
                entry = _address(self._shim[f"entry{ENTRIES.index(name)}"])
                self._replaced[slot] = slots.exchange(slot, entry)
        except (OSError, subprocess.CalledProcessError) as error:
            bugs.log(error)
            self.obstacle = f"its launches could not be redirected ({type(error).__name__})"
            self.turn(False)

    def see(self, address: int) -> None:
        """Makes a launch as a watched call. The shim makes it if this does not."""
        if held.is_interrupted(sys._getframe().f_back):
            return
        try:
            launch = NativeLaunch.of(Record.from_address(address), self._kernels, self._shim)
        except LaunchError as error:
            if not error.sticky:  # or the launch itself says so
                name = self._build.library.stem
                say_once(
                    ("unknown kernel", name), f"--check cannot find a kernel of {name}: {error}"
                )
        except Exception as error:
            bugs.contain("a launch of a C++ extension was not checked", error)
        else:
            self._watched(launch)

    def hold(self, error: BaseException, address: int) -> bool:
        record = Record.from_address(address) if address else None
        # One that a check has refused is still handed to the runtime, which refuses it too.
        is_refused = record is not None and (not record.is_made or record.status)
        take = self.runtime.cudaGetLastError if is_refused else None
        return held.hold(error, take, sys._getframe().f_back)

    raise_on_main_thread = staticmethod(held.raise_on_main_thread)
