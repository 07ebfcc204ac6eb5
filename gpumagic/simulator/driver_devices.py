"""The driver's calls about itself, its devices and their contexts."""

from . import status
from .devices import CUDA_VERSION
from .model import Machine
from .native import Int, Pointer, static_text
from .status import Refusal
from .streams import GLOBAL, GREATEST_PRIORITY, LEAST_PRIORITY, RELAXED, THREAD_LOCAL

FIRST_CONTEXT = 0x7C00
# By CUlimit: a thread's stack, the buffer of printf and the heap.
_LIMITS = {0: 1 << 10, 1: 1 << 20, 2: 8 << 20}


class DeviceCalls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.devices = machine.devices

    def _device_of(self, context: int) -> int:
        """Returns the GPU of a context's handle, which stays the same through a reset."""
        device = context - FIRST_CONTEXT
        if device not in range(self.devices.count()) or not self.devices[device].context_id:
            raise Refusal(status.INVALID_CONTEXT)
        self.machine.timeline.check_context(device)
        return device

    def _describe(self, code: int, column: int, out: Pointer) -> None:
        texts = status.known_statuses().get(code)
        out.write("P", static_text(texts[column]) if texts else 0)
        if not texts:
            raise Refusal(status.INVALID_VALUE)

    def cuInit(self) -> None:
        self.devices.initialize()

    def cuDriverGetVersion(self, out: Pointer) -> None:
        out.write("i", CUDA_VERSION)

    def cuGetErrorName(self, code: Int, out: Pointer) -> None:
        self._describe(code, 0, out)

    def cuGetErrorString(self, code: Int, out: Pointer) -> None:
        self._describe(code, 1, out)

    def cuLogsCurrent(self, cursor: Pointer) -> None:
        cursor.write("I", self.machine.lines_logged)

    def cuLogsDumpToMemory(self, cursor: Pointer, out: Pointer, size: Pointer) -> None:
        unread = self.machine.lines_logged - (cursor.read("I")[0] if cursor.address else 0)
        (room,) = size.read("N")
        if not room:
            raise Refusal(status.INVALID_VALUE)
        text = "".join(list(self.machine.log)[-unread:] if unread > 0 else [])[: room - 1]
        out.write_text(text, room)
        size.write("N", len(text))
        self.cuLogsCurrent(cursor)

    def cuDeviceGetCount(self, out: Pointer) -> None:
        out.write("i", self.devices.count())

    def cuDeviceGet(self, out: Pointer, ordinal: Int) -> None:
        self.devices[ordinal]
        out.write("i", ordinal)

    def cuDeviceGetName(self, out: Pointer, room: Int, device: Int) -> None:
        out.write_text(self.devices[device].name, room)

    def cuDeviceGetUuid(self, out: Pointer, device: Int) -> None:
        gpu = self.devices[device]
        out.write("16s", (gpu.parent or gpu).uuid_bytes)

    def cuDeviceGetUuid_v2(self, out: Pointer, device: Int) -> None:
        out.write("16s", self.devices[device].uuid_bytes)

    def cuDeviceGetPCIBusId(self, out: Pointer, room: Int, device: Int) -> None:
        out.write_text(self.devices[device].bus_id, room)

    def cuDeviceGetAttribute(self, out: Pointer, key: Int, device: Int) -> None:
        out.write("i", self.devices[device].attribute(key))

    def cuDeviceTotalMem(self, out: Pointer, device: Int) -> None:
        out.write("N", self.devices[device].total)

    def cuDeviceCanAccessPeer(self, out: Pointer, device: Int, peer: Int) -> None:
        out.write("i", self.devices[device] is not self.devices[peer])

    def cuDevicePrimaryCtxRetain(self, out: Pointer, device: Int) -> None:
        self.machine.retain_context(device)
        out.write("P", FIRST_CONTEXT + device)

    def cuDevicePrimaryCtxRelease(self, device: Int) -> None:
        self.machine.release_context(device)

    def cuDevicePrimaryCtxReset(self, device: Int) -> None:
        self.machine.reset_context(device)

    def cuDevicePrimaryCtxGetState(self, device: Int, flags: Pointer, active: Pointer) -> None:
        active.write("i", self.devices[device].has_context)
        flags.write("I", 0)

    def cuCtxGetCurrent(self, out: Pointer) -> None:
        out.write("P", FIRST_CONTEXT + self.devices.bound() if self.devices.stack else 0)

    def cuCtxSetCurrent(self, context: int) -> None:
        self.devices.bind(self._device_of(context) if context else None)

    def cuCtxPushCurrent(self, context: int) -> None:
        self.devices.stack.append(self._device_of(context))

    def cuCtxPopCurrent(self, out: Pointer) -> None:
        out.write("P", FIRST_CONTEXT + self.devices.bound())
        self.devices.bind(None)

    def cuCtxGetDevice(self, out: Pointer) -> None:
        self.cuCtxGetDevice_v2(out, 0)

    def cuCtxGetDevice_v2(self, out: Pointer, context: int) -> None:
        out.write("i", self._device_of(context or FIRST_CONTEXT + self.devices.bound()))

    def cuCtxGetId(self, context: int, out: Pointer) -> None:
        gpu = self.devices[self._device_of(context or FIRST_CONTEXT + self.devices.bound())]
        if not gpu.has_context:
            raise Refusal(status.CONTEXT_IS_DESTROYED)
        out.write("Q", gpu.context_id)

    def cuCtxSynchronize(self) -> None:
        self.cuCtxSynchronize_v2(0)

    def cuCtxSynchronize_v2(self, context: int) -> None:
        device = context - FIRST_CONTEXT if context else self.devices.current()
        self.machine.scheduler.synchronize_device(device)

    def cuCtxGetLimit(self, out: Pointer, key: Int) -> None:
        self.machine.timeline.check()
        out.write("N", (_LIMITS | self.devices[self.devices.current()].limits).get(key, 0))

    def cuCtxSetLimit(self, key: Int, value: int) -> None:
        self.machine.timeline.check()
        self.devices[self.devices.current()].limits[key] = value

    def cuCtxGetStreamPriorityRange(self, least: Pointer, greatest: Pointer) -> None:
        self.devices.current()
        self.machine.timeline.check()
        least.write("i", LEAST_PRIORITY)
        greatest.write("i", GREATEST_PRIORITY)

    def cuThreadExchangeStreamCaptureMode(self, mode: Pointer) -> None:
        if mode.read("i")[0] not in (GLOBAL, THREAD_LOCAL, RELAXED):
            raise Refusal(status.INVALID_VALUE)
        mode.write("i", self.machine.scheduler.exchange_capture_mode(*mode.read("i")))
