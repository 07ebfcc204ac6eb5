"""The driver's calls about streams, events, memory and kernels."""

import ctypes
import struct
from pathlib import Path

from . import images, status
from .devices import MAX_SHARED_BYTES, MAX_THREADS
from .driver_devices import FIRST_CONTEXT
from .model import WRITES, Machine
from .native import Int, Pointer, Unsigned
from .status import Refusal
from .streams import Work

# By CUfunction_attribute: the most threads, the registers and the most dynamic shared memory.
_KERNEL_ATTRIBUTES = {0: MAX_THREADS, 4: 32, 8: MAX_SHARED_BYTES}
_ANY_DEVICE = -1
_DEVICE_POINTER = 3  # of CUpointer_attribute


class WorkCalls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.scheduler = machine.scheduler
        self.timeline = machine.timeline
        self.memory = machine.memory
        self._module_devices: dict[int, int] = {}
        self._images: dict[int, bytes] = {}
        self._kernels: dict[int, tuple[int, str]] = {}

    def cuStreamCreate(self, out: Pointer, flags: Unsigned) -> None:
        out.write("P", self.scheduler.create_stream(flags))

    def cuStreamCreateWithPriority(self, out: Pointer, flags: Unsigned, priority: Int) -> None:
        out.write("P", self.scheduler.create_stream(flags, priority))

    def cuStreamDestroy(self, stream: int) -> None:
        self.scheduler.destroy_stream(stream)

    def cuStreamQuery(self, stream: int) -> None:
        self.timeline.query(self.scheduler.stream_work(stream))

    def cuStreamSynchronize(self, stream: int) -> None:
        self.timeline.wait(self.scheduler.stream_work(stream))

    def cuStreamWaitEvent(self, stream: int, event: int, flags: Unsigned) -> None:
        self.scheduler.wait_for_event(stream, event, flags)

    def cuStreamGetCtx(self, stream: int, out: Pointer) -> None:
        out.write("P", FIRST_CONTEXT + self.scheduler.stream(stream).device)

    def cuStreamGetCtx_v2(self, stream: int, out: Pointer, green: Pointer) -> None:
        self.cuStreamGetCtx(stream, out)
        green.write("P", 0)

    def cuStreamGetDevice(self, stream: int, out: Pointer) -> None:
        out.write("i", self.scheduler.stream(stream).device)

    def cuStreamGetFlags(self, stream: int, out: Pointer) -> None:
        out.write("I", self.scheduler.stream(stream).flags)

    def cuStreamGetPriority(self, stream: int, out: Pointer) -> None:
        out.write("i", self.scheduler.stream(stream).priority)

    def cuStreamIsCapturing(self, stream: int, out: Pointer) -> None:
        out.write("i", self.scheduler.capture_status(stream))

    def cuStreamBeginCapture(self, stream: int, mode: Int) -> None:
        self.scheduler.begin_capture(stream, mode)

    def cuStreamEndCapture(self, stream: int, out: Pointer) -> None:
        out.write("P", self.scheduler.end_capture(stream))

    def cuStreamGetCaptureInfo(
        self, stream: int, state: Pointer, number: Pointer, graph: Pointer
    ) -> None:
        """A graph is a plain list here, so nothing is said of dependencies."""
        self.cuStreamIsCapturing(stream, state)
        if capture := self.scheduler.capture_of(stream):
            number.write("Q", capture.graph)
            graph.write("P", capture.graph)

    def cuGraphGetNodes(self, graph: int, nodes: int, count: Pointer) -> None:
        if nodes:
            raise Refusal(self.machine.lack("cuGraphGetNodes(nodes)"))
        count.write("N", len(self.scheduler.nodes(graph)))

    def cuGraphInstantiateWithFlags(self, out: Pointer, graph: int) -> None:
        self.timeline.check()
        out.write("P", self.scheduler.add_graph(self.scheduler.nodes(graph)))

    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        self.scheduler.launch_graph(graph, stream)

    def cuGraphDestroy(self, graph: int) -> None:
        if self.scheduler.graphs.pop(graph, None) is None:
            raise Refusal(status.INVALID_VALUE)

    def cuStreamWriteValue32(self, stream: int, target: int, value: Unsigned) -> None:
        if not self.machine.can_write_values:
            raise Refusal(status.NOT_SUPPORTED)
        device = self.scheduler.stream(stream).device
        if self.machine.quirks.marks_need_context and self.machine.devices.stack[-1:] != [device]:
            raise Refusal(status.INVALID_CONTEXT)
        self.memory.fill(target, struct.pack("I", value), 1, stream, kind="write")

    def cuLaunchHostFunc(self, stream: int, function: int, data: int) -> None:
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
        self.scheduler.submit(stream, Work("host", effect=lambda: callback(data)))

    def cuEventCreate(self, out: Pointer, flags: Unsigned) -> None:
        out.write("P", self.scheduler.create_event(flags))

    def cuEventDestroy(self, event: int) -> None:
        self.scheduler.destroy_event(event)

    def cuEventRecord(self, event: int, stream: int) -> None:
        self.scheduler.record(event, stream)

    def cuEventQuery(self, event: int) -> None:
        self.timeline.query(self.scheduler.event_work(event))

    def cuEventSynchronize(self, event: int) -> None:
        self.timeline.wait(self.scheduler.event_work(event))

    def cuEventElapsedTime(self, out: Pointer, start: int, end: int) -> None:
        out.write("f", self.scheduler.milliseconds_between(start, end))

    def cuMemGetInfo(self, free: Pointer, total: Pointer) -> None:
        for out, size in zip((free, total), self.memory.free_and_total(), strict=True):
            out.write("N", size)

    def cuMemGetAddressRange(self, base: Pointer, size: Pointer, address: int) -> None:
        if (region := self.memory.find(address)) is None:
            raise Refusal(status.NOT_FOUND)
        base.write("P", region.start)
        size.write("N", region.size)

    def cuMemAlloc(self, out: Pointer, size: int) -> None:
        out.write("P", self.memory.allocate(size))

    def cuMemHostAlloc(self, out: Pointer, size: int) -> None:
        out.write("P", self.memory.allocate(size, pinned=True))

    def cuMemFree(self, start: int) -> None:
        self.memory.release(start)

    def cuMemHostRegister(self, start: int, size: int) -> None:
        self.memory.register(start, size)

    def cuMemHostUnregister(self, start: int) -> None:
        self.memory.release(start, unknown=status.NOT_REGISTERED)

    def cuMemHostGetDevicePointer(self, out: Pointer, address: int) -> None:
        self.timeline.check()
        self.machine.devices.current()
        region = self.memory.find(address)
        if region is None or region.device is not None:
            raise Refusal(status.INVALID_VALUE)
        out.write("P", address)

    def cuPointerGetAttribute(self, out: Pointer, key: Int, address: int) -> None:
        if key != _DEVICE_POINTER:
            raise Refusal(self.machine.lack(f"cuPointerGetAttribute({key})"))
        if self.memory.find(address) is None:
            raise Refusal(status.INVALID_VALUE)
        out.write("P", address)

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

    def _first_pointer(self, kernel: int, arguments: Pointer) -> int:
        """A cubin has no types, so a pointer is any 8 bytes that point into an allocation."""
        parameters = self._parameters(kernel) if arguments.address else []
        places = arguments.read(f"{len(parameters)}P")
        sized = zip(places, parameters, strict=True)
        words = (Pointer(place).read("P")[0] for place, (_, size) in sized if size == 8)
        return next(filter(self.memory.find, words), 0)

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
        pointer = self._first_pointer(kernel, arguments) if WRITES.search(name) else 0
        self.machine.launch(name, grid, block, shared, stream, "", pointer)

    def cuLaunchKernelEx(self, config: Pointer, kernel: int, arguments: Pointer) -> None:
        x, y, z, block_x, block_y, block_z, shared, stream = config.read("7IP")
        self.cuLaunchKernel(kernel, x, y, z, block_x, block_y, block_z, shared, stream, arguments)
