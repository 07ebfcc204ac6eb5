"""A GPU through cuda-bindings alone: its context, the kernels of kernels.cu, and marks."""

import ctypes
import functools
import importlib
import mmap
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).with_name("kernels.cu")
FAULTS = {
    "bad store": "fault_700_store",
    "assert": "fault_710_assert",
    "bad load": "fault_700_load",
    "misaligned": "fault_716_misaligned",
    "trap": "fault_719_trap",
}
LEGACY = 0
_PORTABLE_AND_MAPPED = 3


class DriverError(Exception):
    """A call failed that the experiment does not ask about."""


@functools.cache
def api() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _named(status: Any) -> str:
    return f"{status.name.removeprefix('CUDA_ERROR_')} ({int(status)})" if int(status) else "ok"


def attempt(function: str, *args: object) -> str:
    """Makes a call that may fail, and names its status."""
    return _named(getattr(api(), function)(*args)[0])


def call(function: str, *args: object) -> Any:
    """Makes a call of the driver or NVRTC that must succeed, and returns its last result."""
    library = importlib.import_module("cuda.bindings.nvrtc") if "nvrtc" in function else api()
    answer = getattr(library, function)(*args)
    if int(answer[0]):
        raise DriverError(f"{function} returned {_named(answer[0])}")
    return answer[-1]


@functools.cache
def compiled(architecture: str) -> bytes:
    """kernels.cu as machine code, with its line numbers."""
    program = call("nvrtcCreateProgram", SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], [])
    options = [f"--gpu-architecture={architecture}".encode(), b"-lineinfo"]
    try:
        call("nvrtcCompileProgram", program, len(options), options)
    except DriverError as error:
        log = b" " * call("nvrtcGetProgramLogSize", program)
        call("nvrtcGetProgramLog", program, log)
        raise DriverError(f"{error}: {log.decode(errors='replace')}") from None
    image: bytes = b" " * call("nvrtcGetCUBINSize", program)
    call("nvrtcGetCUBIN", program, image)
    return image


def new_stream(blocking: bool = True) -> Any:
    """gpumagic's named streams, and its proxy stream of the legacy stream, are blocking ones."""
    return call("cuStreamCreate", 0 if blocking else 1)


def launch(kernel: Any, stream: Any, blocks: int = 1, threads: int = 1) -> None:
    call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, stream, 0, 0)


class Gpu:
    """One GPU's primary context, made current, with kernels.cu loaded."""

    def __init__(self, index: int = 0) -> None:
        call("cuInit", 0)
        self.device = call("cuDeviceGet", index)
        self.context = call("cuDevicePrimaryCtxRetain", self.device)
        self.use()
        keys = api().CUdevice_attribute
        major, minor = (
            call("cuDeviceGetAttribute", key, self.device)
            for key in (
                keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.image = compiled(f"sm_{major}{minor}")
        self.module = call("cuModuleLoadData", self.image)

    def use(self) -> None:
        call("cuCtxSetCurrent", self.context)

    def kernel(self, name: str) -> Any:
        return call("cuModuleGetFunction", self.module, name.encode())

    def warm(self, name: str, stream: Any) -> Any:
        """A kernel that has run once, so that its next launch has nothing to prepare."""
        kernel = self.kernel(name)
        launch(kernel, stream)
        call("cuCtxSynchronize")
        return kernel


class Mark:
    """A number in registered host memory that a stream can write, made as gpumagic makes them."""

    # The driver holds their addresses, so they must never be unmapped.
    _pages: list[mmap.mmap] = []  # noqa: RUF012

    def __init__(self) -> None:
        page = mmap.mmap(-1, mmap.PAGESIZE)
        self._pages.append(page)
        self._number = ctypes.c_uint32.from_buffer(page)
        self.host = ctypes.addressof(self._number)
        call("cuMemHostRegister", self.host, len(page), _PORTABLE_AND_MAPPED)
        self.address = int(call("cuMemHostGetDevicePointer", self.host, 0))

    def queue(self, stream: Any) -> str:
        """Returns the call's status."""
        return attempt("cuStreamWriteValue32", stream, self.address, 1, 0)

    @property
    def arrived(self) -> bool:
        """Reading makes no CUDA call."""
        return bool(self._number.value)
