"""cuBLAS and cuBLASLt for PyTorch. A product computes nothing, but is a kernel on its stream.

PyTorch loads NVIDIA's two libraries by their paths. This one comes before them in the search for
symbols, and has all of theirs, so that no handle of its own reaches them.
"""

import ctypes
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import native
from .cudart_calls import RUNTIME
from .model import Machine
from .native import Int, Pointer
from .status import Refusal

_NOT_INITIALIZED, _EXECUTION_FAILED, _NOT_SUPPORTED = 1, 13, 15
_VERSION = 130101
_HEURISTIC_RESULT = "96x"  # All zeros is an algorithm that succeeds and needs no workspace.
_ONE = (1, 1, 1)

_PRODUCT = re.compile(r"cublas(?!Lt|Xt)\w*([Gg]em[mv]|[Dd]ot)")
_MAKES_DESCRIPTOR = re.compile(r"cublasLt\w*Create")
_HAS_NO_EFFECT = re.compile(r"cublasLt\w*(Destroy|SetAttribute)|cublasSet(Workspace|SmCountTarget)")


@dataclass
class _Handle:
    stream: int = 0
    math_mode: int = 0
    pointer_mode: int = 0


class _Blas:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._handles: dict[int, _Handle] = {}

    def function(self, symbol: str) -> native.Function:
        name = symbol.removesuffix("_v2")

        def product(handle: int) -> None:
            self._launch(name, self._handle(handle).stream)

        def make_descriptor(out: Pointer) -> None:
            out.write("P", next(self._machine.scheduler.handles))

        def refuse() -> int:
            self._machine.lack(name)
            return _NOT_SUPPORTED

        if _PRODUCT.match(name):
            return product
        if _MAKES_DESCRIPTOR.match(name):
            return make_descriptor
        return (lambda: None) if _HAS_NO_EFFECT.match(name) else getattr(self, name, refuse)

    def around(self, name: str, body: Callable[[], int | None]) -> int | None:
        try:
            return self._machine.call(name, body)
        except Refusal as refusal:
            if refusal.code == _NOT_INITIALIZED or name.startswith("cublasCreate"):
                return _NOT_INITIALIZED
            return _EXECUTION_FAILED

    def _handle(self, handle: int) -> _Handle:
        if handle not in self._handles:
            raise Refusal(_NOT_INITIALIZED)
        return self._handles[handle]

    def _launch(self, name: str, stream: int) -> None:
        self._machine.start_runtime(RUNTIME)
        self._machine.launch(name, _ONE, _ONE, 0, stream)

    def cublasCreate(self, out: Pointer) -> None:
        self._machine.timeline.check(self._machine.start_runtime(RUNTIME))
        self._machine.scheduler.unsafe_call()  # The real one allocates.
        handle = next(self._machine.scheduler.handles)
        self._handles[handle] = _Handle()
        out.write("P", handle)

    def cublasDestroy(self, handle: int) -> None:
        self._handle(handle)
        del self._handles[handle]

    def cublasSetStream(self, handle: int, stream: int) -> None:
        self._handle(handle).stream = stream

    def cublasSetMathMode(self, handle: int, mode: Int) -> None:
        self._handle(handle).math_mode = mode

    def cublasGetMathMode(self, handle: int, out: Pointer) -> None:
        out.write("i", self._handle(handle).math_mode)

    def cublasSetPointerMode(self, handle: int, mode: Int) -> None:
        self._handle(handle).pointer_mode = mode

    def cublasGetPointerMode(self, handle: int, out: Pointer) -> None:
        out.write("i", self._handle(handle).pointer_mode)

    def cublasLtGetVersion(self) -> int:
        return _VERSION

    def cublasLtMatmulAlgoGetHeuristic(
        self,
        handle: int,
        operation: int,
        a: int,
        b: int,
        c: int,
        d: int,
        preference: int,
        wanted: Int,
        results: Pointer,
        count: Pointer,
    ) -> None:
        results.write(_HEURISTIC_RESULT)
        count.write("i", 1)

    def cublasLtMatmul(
        self,
        handle: int,
        operation: int,
        alpha: int,
        a: int,
        a_layout: int,
        b: int,
        b_layout: int,
        beta: int,
        c: int,
        c_layout: int,
        d: int,
        d_layout: int,
        algorithm: int,
        workspace: int,
        workspace_size: int,
        stream: int,
    ) -> None:
        self._launch("cublasLtMatmul", stream)


def load(machine: Machine, folder: Path) -> None:
    """`folder` holds NVIDIA's libraries, whose lists of symbols are copied."""
    if real := sorted(folder.glob("libcublas*.so.1[23]")):
        symbols = subprocess.check_output(["nm", "-D", *real], text=True)
        blas = _Blas(machine)
        exports = {name: blas.function(name) for name in re.findall(r" T (cublas\w+)", symbols)}
        native.export("libsimulatorblas.so", exports, blas.around)
        ctypes.CDLL("libsimulatorblas.so", ctypes.RTLD_GLOBAL)
