"""Compiles a kernel's translation, and runs it."""

import _thread
import array
import atexit
import ctypes
import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterable
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from .. import native
from .parsing import Module

_FOLDER = Path(__file__).parent
_FLAGS = ("-w", "-fwrapv", "-fno-strict-aliasing", "-frounding-math", "-ffp-contract=off")
# A kernel runs this many turns within the call that starts it, so a short one ends there.
_FIRST_TURNS = 500_000

_running: set["Run"] = set()


class _Launch(ctypes.Structure):
    _fields_ = (
        *[(name, c_void_p) for name in ("kernel", "regions")],
        ("parameters", c_char_p),
        *[(name, c_uint64) for name in ("variables", "workspace")],
        *[(name, c_uint32) for name in ("region_count", "parameter_size")],
        *[(name, c_uint32) for name in ("static_shared", "dynamic_shared")],
        *[(name, c_uint32 * 3) for name in ("nctaid", "ntid")],
        *[(name, c_uint32) for name in ("cooperative", "racing_clock", "seed", "stop", "fault")],
        *[(name, c_char_p) for name in ("printed", "asserts")],
        ("state", c_void_p),
    )


@functools.cache
def _runtime() -> ctypes.CDLL:
    source = "".join((_FOLDER / n).read_text() for n in ("runtime.h", "scheduler.c", "helpers.c"))
    library = ctypes.CDLL(native.build("libsimulatorptx.so", source, "-O2", *_FLAGS, "-lm"))
    library.ptx_run.argtypes = c_void_p, c_uint64
    return library


@functools.cache
def _own_digest() -> bytes:
    sources = sorted(each for each in _FOLDER.iterdir() if each.is_file())
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).digest()


class Kernel:
    """A kernel, compiled for the CPU or taken from the cache. Raises UnsupportedError."""

    def __init__(self, module: Module, name: str) -> None:
        def source() -> str:
            from .translation import translate  # which a cached kernel has no need of

            return (_FOLDER / "runtime.h").read_text() + translate(module, name)

        key, flags = (_own_digest(), module.digest, name), (*_FLAGS, "-x", "none", _runtime()._name)
        library = ctypes.CDLL(
            native.build_once(key, "libsimulatorkernel.so", source, *flags, "-lm")
        )
        self.address = c_void_p.in_dll(library, "kernel").value
        self.static_shared = c_uint32.in_dll(library, "static_shared").value


class Shape(NamedTuple):
    """The sizes of a launch. All the blocks of a cooperative one run side by side."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    cooperative: bool = False

    @property
    def threads(self) -> int:
        return math.prod(self.block)


class Run:
    """One run of a kernel. A long one goes on in a thread of its own, without the GIL.

    `memory` is asked, when the run starts, for the ranges that may be touched, and for an object
    that keeps them mapped. A racing clock leaps ahead at each reading, which ends timed loops.
    A seed other than 0 runs the threads of several blocks side by side, in a random order.
    """

    def __init__(
        self,
        kernel: Kernel,
        shape: Shape,
        parameters: bytes,
        variables: int,
        memory: Callable[[], tuple[Iterable[tuple[int, int]], object]],
        seed: int,
        racing_clock: bool,
    ) -> None:
        self.seconds, self.fault, self.printed, self.asserts = 0.0, 0, "", ""
        self._memory = memory
        self._started = self._over = False
        self._workspace = (c_uint32 * 4)()  # where cooperative groups keep the grid's barrier
        self._launch = _Launch(
            kernel=kernel.address,
            parameters=parameters,
            parameter_size=len(parameters),
            variables=variables,
            workspace=ctypes.addressof(self._workspace) if shape.cooperative else 0,
            static_shared=kernel.static_shared,
            dynamic_shared=shape.shared,
            nctaid=shape.grid,
            ntid=shape.block,
            cooperative=shape.cooperative,
            racing_clock=racing_clock,
            seed=seed,
        )

    def advance(self) -> bool:
        """Starts the run if need be, and returns whether it is over."""
        if not self._started:
            self._started = True
            ranges, self._mapped = self._memory()
            workspace = ctypes.addressof(self._workspace)
            ordered = sorted([*ranges, (workspace, workspace + ctypes.sizeof(self._workspace))])
            self._ends = array.array("Q", [end for pair in ordered for end in pair])
            self._launch.regions = self._ends.buffer_info()[0]
            self._launch.region_count = len(ordered)
            self._run(_FIRST_TURNS)
            if not self._over:
                _running.add(self)
                # Like a driver's own threads, this one stays out of `threading.enumerate()`.
                _thread.start_new_thread(self._run, (0,))
        return self._over

    def stop(self) -> None:
        self._launch.stop = True

    def _run(self, turns: int) -> None:
        launch, start = self._launch, time.monotonic()
        over = _runtime().ptx_run(ctypes.byref(launch), turns)
        self.seconds += time.monotonic() - start
        if over:
            self.fault = launch.fault
            self.printed = launch.printed.decode(errors="replace")
            self.asserts = launch.asserts.decode(errors="replace")
            _runtime().ptx_free(ctypes.byref(launch))
            self._mapped, self._over = None, True
            _running.discard(self)


@atexit.register
def _stop_all() -> None:
    for run in list(_running):
        run.stop()
