"""The driver's calls about modules, libraries, their kernels, and launches.

A CUmodule and its CUfunctions belong to one context. A CUlibrary and its CUkernels belong to none.
Only a launch and the occupancy calls take a CUkernel in the place of a CUfunction.
"""

import ctypes
import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from . import images, status
from .devices import PROCESSORS
from .executor import Shape
from .model import Machine
from .modules import Code, Function, Module
from .native import Int, Pointer, Unsigned, static_text
from .status import Refusal

T = TypeVar("T")

_COOPERATIVE = 2  # of CUlaunchAttributeID
_CLUSTER_DIMENSION = 4
_ATTRIBUTE_SIZE = 72
_THREADS_PER_PROCESSOR = 2048
_COOPERATIVE_LAUNCH_TOO_LARGE = 720


@dataclass
class _Library:
    code: Code
    modules: dict[int, Module] = field(default_factory=dict)  # by device
    kernels: dict[str, int] = field(default_factory=dict)


def _known(handles: dict[int, T], handle: int) -> T:
    if handle not in handles:
        raise Refusal(status.INVALID_HANDLE)
    return handles[handle]


def _read(path: str) -> bytes:
    if not Path(path).is_file():
        raise Refusal(status.FILE_NOT_FOUND)
    return Path(path).read_bytes()


class KernelCalls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._handles = machine.scheduler.handles
        self._modules: dict[int, Module] = {}
        self._functions: dict[int, Function] = {}
        self._libraries: dict[int, _Library] = {}
        self._kernels: dict[int, tuple[_Library, str]] = {}
        machine.on_reset.append(self._reset)

    @staticmethod
    @functools.cache
    def of(machine: Machine) -> "KernelCalls":
        """Returns the one instance, whose handles the driver and the runtime share."""
        return KernelCalls(machine)

    def is_kernel(self, handle: int) -> bool:
        return handle in self._kernels

    def _reset(self, device: int) -> None:
        modules = [each.modules.pop(device, None) for each in self._libraries.values()]
        for module in filter(None, [*modules, *self._modules.values()]):
            if module.device == device:
                self._unload(module)

    def _unload(self, module: Module) -> None:
        module.unload()
        self._modules = {key: each for key, each in self._modules.items() if each is not module}
        for function in module.functions.values():
            self._functions.pop(function.handle, None)

    def _current(self) -> int:
        self.machine.timeline.check()
        return self.machine.devices.current()

    def _add(self, handles: dict[int, T], thing: T, out: Pointer) -> None:
        handles[handle := next(self._handles)] = thing
        out.write("P", handle)

    def _load(self, image: bytes, out: Pointer) -> None:
        device = self._current()
        self._add(self._modules, Module(self.machine, Code(image), device), out)

    def cuModuleLoad(self, out: Pointer, path: str) -> None:
        self._load(_read(path), out)

    def cuModuleLoadData(self, out: Pointer, image: int) -> None:
        self._load(images.copy(image), out)

    def cuModuleUnload(self, module: int) -> None:
        self.machine.timeline.check()
        self._unload(_known(self._modules, module))

    def _publish(self, function: Function, out: Pointer) -> None:
        self._functions[function.handle] = function
        out.write("P", function.handle)

    def cuModuleGetFunction(self, out: Pointer, module: int, name: str) -> None:
        self._current()
        function = _known(self._modules, module).function(name)
        self.machine.load(name)
        self._publish(function, out)

    def cuModuleGetGlobal(self, start: Pointer, size: Pointer, module: int, name: str) -> None:
        self._current()
        address, length = _known(self._modules, module).variable(name)
        start.write("P", address)
        size.write("N", length)

    def cuLibraryLoadData(self, out: Pointer, image: int) -> None:
        self._add(self._libraries, _Library(Code(images.copy(image))), out)

    def cuLibraryLoadFromFile(self, out: Pointer, path: str) -> None:
        self._add(self._libraries, _Library(Code(_read(path))), out)

    def cuLibraryUnload(self, handle: int) -> None:
        library = _known(self._libraries, handle)
        for module in library.modules.values():
            self._unload(module)
        for kernel in library.kernels.values():
            del self._kernels[kernel]
        del self._libraries[handle]

    def _module_on(self, device: int, library: _Library) -> Module:
        self.machine.devices[device]
        if device not in library.modules:
            library.modules[device] = Module(self.machine, library.code, device)
        return library.modules[device]

    def cuLibraryGetKernel(self, out: Pointer, handle: int, name: str) -> None:
        library = _known(self._libraries, handle)
        library.code.kernel(name)
        kernel = library.kernels.setdefault(name, next(self._handles))
        self._kernels[kernel] = library, name
        out.write("P", kernel)

    def cuLibraryGetGlobal(self, start: Pointer, size: Pointer, handle: int, name: str) -> None:
        module = self._module_on(self._current(), _known(self._libraries, handle))
        address, length = module.variable(name)
        start.write("P", address)
        size.write("N", length)

    def cuLibraryGetModule(self, out: Pointer, handle: int) -> None:
        self._publish_module(self._module_on(self._current(), _known(self._libraries, handle)), out)

    def cuFuncGetModule(self, out: Pointer, function: int) -> None:
        self._publish_module(self._function(function).module, out)

    def cuFuncGetName(self, out: Pointer, function: int) -> None:
        if not (out.address and function):
            raise Refusal(status.INVALID_VALUE)
        out.write("P", static_text(_known(self._functions, function).name))

    def _publish_module(self, module: Module, out: Pointer) -> None:
        known = next((key for key, each in self._modules.items() if each is module), None)
        self._modules[known := known or next(self._handles)] = module
        out.write("P", known)

    def _function_on(self, device: int, kernel: int) -> Function:
        library, name = _known(self._kernels, kernel)
        return self._module_on(device, library).function(name)

    def cuKernelGetFunction(self, out: Pointer, kernel: int) -> None:
        self._publish(self._function_on(self._current(), kernel), out)

    def _function(self, handle: int) -> Function:
        self._current()
        return _known(self._functions, handle)

    def _function_or_kernel(self, handle: int) -> Function:
        if handle in self._kernels:
            return self._function_on(self._current(), handle)
        return self._function(handle)

    def cuFuncGetAttribute(self, out: Pointer, key: Int, function: int) -> None:
        out.write("i", self._function(function).attributes.get(key, 0))

    def cuKernelGetAttribute(self, out: Pointer, key: Int, kernel: int, device: Int) -> None:
        out.write("i", self._function_on(device, kernel).attributes.get(key, 0))

    def cuFuncSetAttribute(self, function: int, key: Int, value: Int) -> None:
        self._function(function).set_attribute(key, value)

    def cuKernelSetAttribute(self, key: Int, value: Int, kernel: int, device: Int) -> None:
        self._function_on(device, kernel).set_attribute(key, value)

    def cuFuncSetCacheConfig(self, function: int) -> None:
        """Checks the handle. There is no cache to configure."""
        self._function(function)

    def _describe(self, code: Code, name: str, index: int, offset: Pointer, size: Pointer) -> None:
        if code.cubin is None:
            raise Refusal(self.machine.lack("parameters of an unreadable image"))
        parameters = code.kernel(name).parameters
        if index >= len(parameters):
            raise Refusal(status.INVALID_VALUE)
        offset.write("N", parameters[index][0])
        size.write("N", parameters[index][1])

    def cuFuncGetParamInfo(self, handle: int, index: int, offset: Pointer, size: Pointer) -> None:
        self.machine.timeline.check()
        function = _known(self._functions, handle)
        self._describe(function.module.code, function.name, index, offset, size)

    def cuKernelGetParamInfo(self, kernel: int, index: int, offset: Pointer, size: Pointer) -> None:
        library, name = _known(self._kernels, kernel)
        self._describe(library.code, name, index, offset, size)

    def _blocks_per_processor(self, function: Function, threads: int) -> int:
        registers = 65536 // max(function.info.registers, 32)
        return min(_THREADS_PER_PROCESSOR, registers) // max(threads, 64)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, out: Pointer, function: int, threads: Int
    ) -> None:
        out.write("i", self._blocks_per_processor(self._function_or_kernel(function), threads))

    def cuOccupancyMaxPotentialBlockSize(
        self, grid: Pointer, block: Pointer, handle: int, sizer: int, shared: int, most: Int
    ) -> None:
        function = self._function_or_kernel(handle)
        threads = min(function.attributes[0], most or _THREADS_PER_PROCESSOR)
        grid.write("i", PROCESSORS * self._blocks_per_processor(function, threads))
        block.write("i", threads)

    def launch(
        self, handle: int, shape: Shape, stream: int, arguments: Pointer, extra: int
    ) -> None:
        function = self._function_or_kernel(handle)
        if function.module.device != self._current():
            raise Refusal(status.INVALID_HANDLE)
        function.check(shape)
        room = PROCESSORS * self._blocks_per_processor(function, shape.threads)
        if shape.cooperative and math.prod(shape.grid) > room:
            raise Refusal(_COOPERATIVE_LAUNCH_TOO_LARGE)
        if extra and not arguments.address:  # one buffer, and then a pointer to its size
            _, buffer, _, size = Pointer(extra).read("4P")
            packed = ctypes.string_at(buffer, *Pointer(size).read("N"))
        else:
            packed = function.pack(arguments)
        execute = function.executions(shape, packed)
        self.machine.launch(
            function.name, shape.grid, shape.block, shape.shared, stream, "", execute
        )

    def cuLaunchKernel(
        self,
        function: int,
        grid_x: Unsigned,
        grid_y: Unsigned,
        grid_z: Unsigned,
        x: Unsigned,
        y: Unsigned,
        z: Unsigned,
        shared: Unsigned,
        stream: int,
        arguments: Pointer,
        extra: int,
    ) -> None:
        shape = Shape((grid_x, grid_y, grid_z), (x, y, z), shared)
        self.launch(function, shape, stream, arguments, extra)

    def cuLaunchCooperativeKernel(
        self,
        function: int,
        grid_x: Unsigned,
        grid_y: Unsigned,
        grid_z: Unsigned,
        x: Unsigned,
        y: Unsigned,
        z: Unsigned,
        shared: Unsigned,
        stream: int,
        arguments: Pointer,
    ) -> None:
        shape = Shape((grid_x, grid_y, grid_z), (x, y, z), shared, cooperative=True)
        self.launch(function, shape, stream, arguments, 0)

    def cuLaunchKernelEx(
        self, config: Pointer, kernel: int, arguments: Pointer, extra: int
    ) -> None:
        shape, stream = self.read_config(config)
        self.launch(kernel, shape, stream, arguments, extra)

    def read_config(self, config: Pointer) -> tuple[Shape, int]:
        """Returns the sizes and the stream in a CUlaunchConfig, or in a cudaLaunchConfig_t."""
        *sizes, shared, stream, listed, count = config.read("7IPPI")
        attributes = [Pointer(listed + n * _ATTRIBUTE_SIZE).read("i4x3i") for n in range(count)]
        if any(key == _CLUSTER_DIMENSION and max(size) > 1 for key, *size in attributes):
            raise Refusal(self.machine.lack("clusters of blocks"))
        cooperative = any(key == _COOPERATIVE and value for key, value, *_ in attributes)
        return Shape(tuple(sizes[:3]), tuple(sizes[3:]), shared, cooperative), stream
