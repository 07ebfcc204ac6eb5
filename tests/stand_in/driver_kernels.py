"""The driver's calls about modules, their kernels and launches."""

from pathlib import Path

from . import images, status
from .devices import MAX_SHARED_BYTES, MAX_THREADS
from .model import Machine
from .native import Int, Pointer, Unsigned
from .status import Refusal

# By CUfunction_attribute: the most threads, the registers and the most dynamic shared memory.
_KERNEL_ATTRIBUTES = {0: MAX_THREADS, 4: 32, 8: MAX_SHARED_BYTES}
_ANY_DEVICE = -1


class KernelCalls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.scheduler = machine.scheduler
        self.timeline = machine.timeline
        self.memory = machine.memory
        self._module_devices: dict[int, int] = {}
        self._images: dict[int, bytes] = {}
        self._kernels: dict[int, tuple[int, str]] = {}

    def _add_module(self, device: int, image: bytes) -> int:
        module = next(self.scheduler.handles)
        self._module_devices[module], self._images[module] = device, image
        return module

    def cuModuleLoad(self, out: Pointer, path: str) -> None:
        self.timeline.check()
        if not Path(path).is_file():
            raise Refusal(status.FILE_NOT_FOUND)
        out.write("P", self._add_module(self.machine.devices.current(), Path(path).read_bytes()))

    def cuModuleLoadData(self, out: Pointer, image: int) -> None:
        self.timeline.check()
        out.write("P", self._add_module(self.machine.devices.current(), images.copy(image)))

    def cuLibraryLoadData(self, out: Pointer, image: int) -> None:
        """A library is a module that belongs to no context."""
        out.write("P", self._add_module(_ANY_DEVICE, images.copy(image)))

    def cuKernelGetFunction(self, out: Pointer, kernel: int) -> None:
        self.timeline.check()
        self.machine.devices.current()
        out.write("P", kernel)

    def cuFuncSetAttribute(self, kernel: int) -> None:
        """The setting is not kept."""
        self.timeline.check()
        if kernel not in self._kernels:
            raise Refusal(status.INVALID_HANDLE)

    def cuModuleUnload(self, module: int) -> None:
        self.timeline.check()
        self._module_devices.pop(module, None)
        self._images.pop(module, None)
        self._kernels = {key: each for key, each in self._kernels.items() if each[0] != module}

    def cuModuleGetFunction(self, out: Pointer, module: int, name: str) -> None:
        self.timeline.check()
        if self._module_devices.get(module) != _ANY_DEVICE:
            self.machine.load(name)
        kernel = next(self.scheduler.handles)
        self._kernels[kernel] = module, name
        out.write("P", kernel)

    def cuFuncGetAttribute(self, out: Pointer, key: Int) -> None:
        self.timeline.check()
        out.write("i", _KERNEL_ATTRIBUTES.get(key, 0))

    def _parameters(self, kernel: int) -> list[images.Parameter]:
        if kernel not in self._kernels:
            raise Refusal(status.INVALID_HANDLE)
        module, name = self._kernels[kernel]
        if (found := images.parameters(self._images[module], name)) is None:
            raise Refusal(self.machine.lack("parameters of an unreadable image"))
        return found

    def cuFuncGetParamInfo(self, kernel: int, index: int, offset: Pointer, size: Pointer) -> None:
        self.timeline.check()
        parameters = self._parameters(kernel)
        if index >= len(parameters):
            raise Refusal(status.INVALID_VALUE)
        offset.write("N", parameters[index][0])
        size.write("N", parameters[index][1])

    def cuLaunchKernel(
        self,
        kernel: int,
        grid_x: Unsigned,
        grid_y: Unsigned,
        grid_z: Unsigned,
        block_x: Unsigned,
        block_y: Unsigned,
        block_z: Unsigned,
        shared: Unsigned,
        stream: int,
        arguments: Pointer,
    ) -> None:
        self.timeline.check()
        module, name = self._kernels.get(kernel, (0, ""))
        if self._module_devices.get(module) not in (_ANY_DEVICE, self.machine.devices.current()):
            raise Refusal(status.INVALID_HANDLE)
        grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        self.machine.launch(name, grid, block, shared, stream)

    def cuLaunchKernelEx(self, config: Pointer, kernel: int, arguments: Pointer) -> None:
        x, y, z, block_x, block_y, block_z, shared, stream = config.read("7IP")
        self.cuLaunchKernel(kernel, x, y, z, block_x, block_y, block_z, shared, stream, arguments)
