"""The runtime's calls about the kernels and variables of a C++ extension, which has PTX to run."""

import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from . import images, native, status
from .driver_kernels import KernelCalls
from .model import Machine
from .native import Int, Pointer
from .status import Refusal

_INVALID_SYMBOL, _INVALID_FUNCTION = 13, 98


class Symbol(NamedTuple):
    """A kernel or a variable that a library has registered with the runtime."""

    name: str
    fatbin: int  # the address of its code


class RegisteredCode:
    """Loads registered code into the driver, as the runtime does when it is first needed."""

    def __init__(self, machine: Machine, symbol_at: Callable[[int], Symbol | None]) -> None:
        self.driver = KernelCalls.of(machine)
        self._machine = machine
        self.symbol_at = symbol_at
        self._library = functools.cache(self._load)

    def _load(self, fatbin: int) -> int | None:
        ptx = images.ptx_in_fatbin(fatbin)
        return (
            _result(self.driver.cuLibraryLoadData, native.address_of(ctypes.c_char_p(ptx)))
            if ptx
            else None
        )

    def kernel(self, function: int) -> int | None:
        """Returns the CUkernel for a stub's address or a CUkernel, or None if it has no PTX."""
        if self.driver.is_kernel(function):
            return function
        symbol = self.symbol_at(function)
        if symbol is None or (library := self._library(symbol.fatbin)) is None:
            return None
        return _result(self.driver.cuLibraryGetKernel, library, symbol.name)

    def _variable(self, address: int, offset: int = 0, size: int = 0) -> int:
        if (symbol := self.symbol_at(address)) is None:
            raise Refusal(_INVALID_SYMBOL)
        if (library := self._library(symbol.fatbin)) is None:
            raise Refusal(self._machine.lack(f"the variable {symbol.name}, which has no PTX"))
        length = ctypes.c_size_t()
        start = _result(
            self.driver.cuLibraryGetGlobal, Pointer(ctypes.addressof(length)), library, symbol.name
        )
        if offset + size > length.value:
            raise Refusal(status.INVALID_VALUE)
        return start + offset

    def cudaGetFuncBySymbol(self, out: Pointer, function: int) -> None:
        if self.symbol_at(function) is None or (kernel := self.kernel(function)) is None:
            raise Refusal(_INVALID_FUNCTION)
        self.driver.cuKernelGetFunction(out, kernel)

    def cudaGetSymbolAddress(self, out: Pointer, symbol: int) -> None:
        out.write("P", self._variable(symbol))

    def cudaMemcpyToSymbol(self, symbol: int, source: int, size: int, offset: int) -> None:
        self._machine.memory.copy(self._variable(symbol, offset, size), source, size, 0, wait=True)

    def cudaMemcpyFromSymbol(self, target: int, symbol: int, size: int, offset: int) -> None:
        self._machine.memory.copy(target, self._variable(symbol, offset, size), size, 0, wait=True)

    def cudaMemcpyToSymbolAsync(
        self, symbol: int, source: int, size: int, offset: int, kind: Int, stream: int
    ) -> None:
        self._machine.memory.copy(self._variable(symbol, offset, size), source, size, stream)

    def cudaMemcpyFromSymbolAsync(
        self, target: int, symbol: int, size: int, offset: int, kind: Int, stream: int
    ) -> None:
        self._machine.memory.copy(target, self._variable(symbol, offset, size), size, stream)


def _result(call: Callable[..., None], *args: Any) -> int:
    """Makes a driver call whose first argument takes its result."""
    out = ctypes.c_uint64()
    call(Pointer(ctypes.addressof(out)), *args)
    return out.value


def prepare_builds(module: Any) -> None:
    """Lets `torch.utils.cpp_extension` build code that can run here, with pip's nvcc if need be."""
    # Compressed PTX could not be read. Such builds are kept apart from the user's others.
    if "--no-compress" not in (flags := os.environ.get("NVCC_APPEND_FLAGS", "")):
        os.environ["NVCC_APPEND_FLAGS"] = f"{flags} --no-compress"
    # Each PyTorch has its own folder, since an older one waits for ever at a newer one's lock file.
    builds = native.CACHE / "extensions" / sys.modules["torch"].__version__
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(builds))
    wheels = Path(module.__file__).parents[2] / "nvidia" / "cu13"
    if not shutil.which("ninja"):  # pip's, in an environment that is not activated
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    # It is of PyTorch's own version, which the machine's may not be.
    if not os.environ.get("CUDA_HOME") and (wheels / "bin" / "nvcc").exists():
        module.CUDA_HOME = str(wheels)
        # The wheels lack the name that the linker looks for.
        script = native.CACHE / "linking" / "libcudart.so"
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text("INPUT(libcudart.so.13)\n")
        folders = [str(script.parent), os.environ.get("LIBRARY_PATH")]
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
