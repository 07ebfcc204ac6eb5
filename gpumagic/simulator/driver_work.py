"""The driver's calls about streams, events, graphs and memory."""

import ctypes
import struct

from . import status
from .driver_devices import FIRST_CONTEXT
from .model import Machine
from .native import Int, Pointer, Unsigned
from .status import Refusal
from .streams import Work

_MEMORY_TYPE, _DEVICE_POINTER = 2, 3  # of CUpointer_attribute
_HOST_MEMORY, _DEVICE_MEMORY = 1, 2  # of CUmemorytype
_REGISTER_FLAGS = 0xF


class WorkCalls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.scheduler = machine.scheduler
        self.timeline = machine.timeline
        self.memory = machine.memory

    def _need_context(self) -> None:
        if self.machine.quirks.streams_need_context:
            self.machine.devices.current()

    def cuStreamCreate(self, out: Pointer, flags: Unsigned) -> None:
        out.write("P", self.scheduler.create_stream(flags))

    def cuStreamCreateWithPriority(self, out: Pointer, flags: Unsigned, priority: Int) -> None:
        out.write("P", self.scheduler.create_stream(flags, priority))

    def cuStreamDestroy(self, stream: int) -> None:
        self.scheduler.destroy_stream(stream)

    def cuStreamQuery(self, stream: int) -> None:
        self._need_context()
        self.timeline.query(self.scheduler.stream_work(stream))

    def cuStreamSynchronize(self, stream: int) -> None:
        self._need_context()
        self.timeline.wait(self.scheduler.stream_work(stream))

    def cuStreamWaitEvent(self, stream: int, event: int, flags: Unsigned) -> None:
        self._need_context()
        self.scheduler.wait_for_event(stream, event, flags)

    def cuStreamGetCtx(self, stream: int, out: Pointer) -> None:
        out.write("P", FIRST_CONTEXT + self.scheduler.stream(stream).device)

    def cuStreamGetCtx_v2(self, stream: int, out: Pointer, green: Pointer) -> None:
        self.cuStreamGetCtx(stream, out)
        green.write("P", 0)

    def cuStreamGetDevice(self, stream: int, out: Pointer) -> None:
        out.write("i", self.scheduler.stream(stream).device)

    def cuStreamGetFlags(self, stream: int, out: Pointer) -> None:
        self._need_context()
        out.write("I", self.scheduler.stream(stream).flags)

    def cuStreamGetPriority(self, stream: int, out: Pointer) -> None:
        self._need_context()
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
        self._need_context()
        self.scheduler.record(event, stream)

    def cuEventQuery(self, event: int) -> None:
        self.timeline.query(self.scheduler.event_work(event))

    def cuEventSynchronize(self, event: int) -> None:
        self.timeline.wait(self.scheduler.event_work(event))

    def cuEventElapsedTime(self, out: Pointer, start: int, end: int) -> None:
        self._need_context()
        out.write("f", self.scheduler.milliseconds_between(start, end))

    def cuMemGetInfo(self, free: Pointer, total: Pointer) -> None:
        for out, size in zip((free, total), self.memory.free_and_total(), strict=True):
            out.write("N", size)

    def cuMemGetAddressRange(self, base: Pointer, size: Pointer, address: int) -> None:
        self.machine.devices.current()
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

    def cuMemHostRegister(self, start: int, size: int, flags: Unsigned) -> None:
        if flags & ~_REGISTER_FLAGS:
            raise Refusal(status.INVALID_VALUE)
        self.memory.register(start, size)

    def cuMemHostUnregister(self, start: int) -> None:
        self.memory.release(start, unknown=status.NOT_REGISTERED)

    def cuMemHostGetDevicePointer(self, out: Pointer, address: int, flags: Unsigned) -> None:
        self.timeline.check()
        self.machine.devices.current()
        region = self.memory.find(address)
        if flags or region is None or region.device is not None:
            raise Refusal(status.INVALID_VALUE)
        out.write("P", address)

    def cuPointerGetAttribute(self, out: Pointer, key: Int, address: int) -> None:
        if key not in (_MEMORY_TYPE, _DEVICE_POINTER):
            raise Refusal(self.machine.lack(f"cuPointerGetAttribute({key})"))
        region, here = self.memory.find(address), self.machine.devices.current()
        if region is None:
            raise Refusal(status.INVALID_VALUE)
        if key == _MEMORY_TYPE:
            out.write("I", _HOST_MEMORY if region.device is None else _DEVICE_MEMORY)
        elif region.device in (None, here, *self.machine.devices[here].peers):
            out.write("P", address)
        else:
            raise Refusal(status.INVALID_VALUE)
