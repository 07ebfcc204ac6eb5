"""The calls of the CUDA runtime that PyTorch makes, beyond those that only rename the driver's."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

from . import asserts, status
from .cudart_kernels import RegisteredCode
from .devices import (
    CAPABILITY,
    CUDA_VERSION,
    MAX_BLOCK,
    MAX_GRID,
    MAX_SHARED_BYTES,
    MAX_THREADS,
    PROCESSORS,
)
from .executor import Shape
from .model import Machine
from .native import Int, Pointer, Unsigned, static_text
from .status import Refusal

RUNTIME = "libcudart"
_INVALID_CONFIGURATION = 9
_PER_THREAD_STREAM = 2
_BLOCKS_PER_PROCESSOR = 32
_REGISTERS = 32
_UNREGISTERED, _PINNED, _DEVICE = range(3)


class _Properties(NamedTuple):
    """The size of cudaDeviceProp, and the offsets of the fields that moved in CUDA 13."""

    size: int
    processors: int
    pci_bus: int
    threads_per_processor: int
    shared_per_processor: int
    registers_per_processor: int
    shared_on_request: int
    blocks_per_processor: int


_CUDA_12 = _Properties(1032, 388, 584, 624, 640, 648, 696, 712)
_CUDA_13 = _Properties(1008, 384, 568, 604, 624, 632, 672, 696)


class _Thread(threading.local):
    last_error = 0
    default_stream = 0
    configuration = (0, 0, 0, 0, 0, 0)


class CudartCalls:
    """A dim3 arrives as two words: x and y in one, then z."""

    def __init__(self, machine: Machine, code: RegisteredCode) -> None:
        self.thread = _Thread()
        self._machine = machine
        self._code = code

    def cudaGetLastError(self) -> int:
        code, self.thread.last_error = self.thread.last_error, 0
        return code

    def cudaPeekAtLastError(self) -> int:
        return self.thread.last_error

    def cudaGetErrorString(self, code: Int) -> int:
        if code == _INVALID_CONFIGURATION:
            return static_text("invalid configuration argument")
        return static_text(status.known_statuses().get(code, ("", "unrecognized error code"))[1])

    def cudaGetErrorName(self, code: Int) -> int:
        name, _ = status.known_statuses().get(code, ("CUDA_ERROR_UNKNOWN", ""))
        return static_text("cuda" + name.removeprefix("CUDA_").title().replace("_", ""))

    def cudaRuntimeGetVersion(self, out: Pointer) -> None:
        out.write("i", CUDA_VERSION)

    def cudaGetDriverEntryPointByVersion(
        self, name: int, out: int, version: Unsigned, flags: int, outcome: int
    ) -> int:
        words = map(ctypes.c_void_p, (name, out, version, flags, outcome))
        return int(ctypes.PyDLL("libcuda.so.1").cuGetProcAddress_v2(*words))

    def cudaGetDevice(self, out: Pointer) -> None:
        out.write("i", self._machine.runtime_device(RUNTIME))

    def cudaSetDevice(self, device: Int) -> None:
        self._machine.set_runtime_device(device, RUNTIME)

    def cudaGetDriverEntryPoint(self, name: int, out: int, flags: int, outcome: int) -> int:
        return self.cudaGetDriverEntryPointByVersion(name, out, 12000, flags, outcome)

    def cudaGetDeviceProperties(self, out: int, device: Int) -> None:
        self._describe(out, device, _CUDA_13)

    def cudaGetDeviceProperties_v2(self, out: int, device: Int) -> None:
        self._describe(out, device, _CUDA_12)

    def _describe(self, out: int, device: int, layout: _Properties) -> None:
        gpu = self._machine.devices[device]
        ctypes.memset(out, 0, layout.size)
        Pointer(out).write("256s16s", gpu.name.encode(), gpu.uuid_bytes)
        Pointer(out + 288).write("2N", gpu.total, MAX_SHARED_BYTES)
        for offset in (layout.shared_per_processor, layout.shared_on_request):
            Pointer(out + offset).write("N", MAX_SHARED_BYTES)
        for offset, values in {
            304: (gpu.attribute(12), gpu.attribute(10)),  # registers per block, warp size
            320: (MAX_THREADS, *MAX_BLOCK, *MAX_GRID),
            360: CAPABILITY,
            layout.processors: (PROCESSORS,),
            layout.pci_bus: (gpu.attribute(33),),
            layout.threads_per_processor: (gpu.attribute(39),),
            layout.registers_per_processor: (gpu.attribute(12),),
            layout.blocks_per_processor: (_BLOCKS_PER_PROCESSOR,),
        }.items():
            Pointer(out + offset).write(f"{len(values)}i", *values)

    def cudaPointerGetAttributes(self, out: Pointer, address: int) -> None:
        region = self._machine.memory.find(address)
        kind = _UNREGISTERED if region is None else _PINNED if region.device is None else _DEVICE
        out.write("iiPP", kind, (region.device or 0) if region else -2, address, address)

    def cudaDeviceEnablePeerAccess(self, peer: Int) -> None:
        self._machine.enable_peer_access(peer)

    def cudaMemcpyAsync(self, target: int, source: int, size: int, kind: Int, stream: int) -> None:
        self._machine.memory.copy(target, source, size, stream)

    def cudaMemsetAsync(self, target: int, value: Int, size: int, stream: int) -> None:
        self._machine.memory.fill(target, bytes([value & 0xFF]), size, stream)

    def cudaMemset(self, target: int, value: Int, size: int) -> None:
        self.cudaMemsetAsync(target, value, size, 0)

    def cudaFuncGetAttributes(self, out: Pointer) -> None:
        self._machine.timeline.check()
        version = 10 * CAPABILITY[0] + CAPABILITY[1]
        out.write("24x6i96x", MAX_THREADS, _REGISTERS, version, version, 0, MAX_SHARED_BYTES)

    def cudaFuncSetAttribute(self, function: int, key: Int, value: Int) -> None:
        """The setting is kept only for a kernel that runs."""
        self._machine.timeline.check()
        if kernel := self._code.kernel(function):
            device = self._machine.runtime_device(RUNTIME)
            self._code.driver.cuKernelSetAttribute(key, value, kernel, device)

    def cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(self, out: Pointer) -> None:
        self._machine.timeline.check()
        out.write("i", 1)

    def cudaLaunchKernelExC(self, config: Pointer, function: int, arguments: Pointer) -> None:
        if self._code.kernel(function):
            return self._launch(function, *self._code.driver.read_config(config), arguments)
        grid, grid_z, block, block_z, shared, stream = config.read("=QIQIQQ")
        self.cudaLaunchKernel(function, grid, grid_z, block, block_z, arguments, shared, stream)

    def cudaGetKernel(self, out: Pointer, function: int) -> None:
        out.write("P", self._code.kernel(function) or function)

    def cudaPushCallConfiguration(
        self, grid: int, grid_z: Unsigned, block: int, block_z: Unsigned, shared: int, stream: int
    ) -> None:
        self.thread.configuration = grid, grid_z, block, block_z, shared, stream

    def cudaPopCallConfiguration(
        self, grid: Pointer, block: Pointer, shared: Pointer, stream: Pointer
    ) -> None:
        words = self.thread.configuration
        grid.write("QI", *words[:2])
        block.write("QI", *words[2:4])
        shared.write("N", words[4])
        stream.write("P", words[5])

    def cudaLaunchKernel(
        self,
        function: int,
        grid: int,
        grid_z: Unsigned,
        block: int,
        block_z: Unsigned,
        arguments: Pointer,
        shared: int,
        stream: int,
    ) -> None:
        self._launch(
            function, Shape(_dim3(grid, grid_z), _dim3(block, block_z), shared), stream, arguments
        )

    def cudaLaunchCooperativeKernel(
        self,
        function: int,
        grid: int,
        grid_z: Unsigned,
        block: int,
        block_z: Unsigned,
        arguments: Pointer,
        shared: int,
        stream: int,
    ) -> None:
        shape = Shape(_dim3(grid, grid_z), _dim3(block, block_z), shared, cooperative=True)
        self._launch(function, shape, stream, arguments)

    def with_per_thread_stream(self, launch: Callable[..., None]) -> Callable[..., None]:
        """Returns the form of a launch call in which stream 0 is the thread's own."""

        @functools.wraps(launch)
        def call(*args: object) -> None:
            self.thread.default_stream = _PER_THREAD_STREAM
            try:
                launch(*args)
            finally:
                self.thread.default_stream = 0

        return call

    def _launch(self, function: int, shape: Shape, stream: int, arguments: Pointer) -> None:
        stream = stream or self.thread.default_stream
        try:
            if kernel := self._code.kernel(function):
                return self._code.driver.launch(kernel, shape, stream, arguments, 0)
            symbol, message = self._code.symbol_at(function), ""
            name = symbol.name if symbol else "unregistered"
            if asserts.TAKES_MESSAGE in name:
                message = ctypes.string_at(arguments.read("2P")[1]).decode()
            self._machine.launch(name, shape.grid, shape.block, shape.shared, stream, message)
        except Refusal as refusal:
            too_large = refusal.code == status.INVALID_VALUE
            raise Refusal(_INVALID_CONFIGURATION if too_large else refusal.code) from None


def _dim3(xy: int, z: int) -> tuple[int, int, int]:
    return xy & 0xFFFFFFFF, xy >> 32, z
