"""libnvidia-ml.so.1, for pynvml. It counts GPUs by PCI bus and ignores CUDA's settings."""

import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path

from . import native
from .devices import CAPABILITY, CUDA_VERSION, Gpu
from .model import Machine
from .native import Pointer, Unsigned
from .status import Refusal

_UNINITIALIZED = 1
_INVALID_ARGUMENT = 2
_NOT_SUPPORTED = 3
_NOT_FOUND = 6
_INSUFFICIENT_SIZE = 7
_NO_INSTANCE = 0xFFFFFFFF
_FIRST_HANDLE = 0x4E00
_SYMBOLS_OF_PYTORCH = (
    "nvmlInit_v2",
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
)


class MonitorCalls:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._users = 0
        self._all = machine.gpus + [part for gpu in machine.gpus for part in gpu.instances]

    def around(self, symbol: str, body: Callable[[], int | None]) -> int | None:
        name = re.sub(r"_v\d$", "", symbol)
        with self.machine.timeline.lock:
            self.machine.calls[name] += 1
            if any(word in symbol for word in self.machine.nvml_unsupported):
                raise Refusal(_NOT_SUPPORTED)
            if not self._users and not name.startswith(("nvmlInit", "nvmlErrorString")):
                raise Refusal(_UNINITIALIZED)
            return body()

    def _gpu(self, handle: int) -> Gpu:
        if handle - _FIRST_HANDLE not in range(len(self._all)):
            raise Refusal(_INVALID_ARGUMENT)
        return self._all[handle - _FIRST_HANDLE]

    def _card(self, handle: int) -> Gpu:
        """Sensors belong to a whole card."""
        if self._gpu(handle).parent:
            raise Refusal(_INVALID_ARGUMENT)
        return self._gpu(handle)

    def _hand_out(self, matches: list[Gpu], out: Pointer, missing: int = _NOT_FOUND) -> None:
        if not matches:
            raise Refusal(missing)
        out.write("P", _FIRST_HANDLE + self._all.index(matches[0]))

    def _memory(self, handle: int) -> tuple[int, int, int, int]:
        gpu = self._gpu(handle)
        used = gpu.used + sum(gpu.others.values()) + sum(part.used for part in gpu.instances)
        return gpu.total, gpu.reserved, max(0, gpu.total - gpu.reserved - used), used

    def nvmlErrorString(self, code: Unsigned) -> int:
        return native.static_text(f"Error {code}")

    def nvmlInit(self) -> None:
        self._users += 1

    def nvmlInitWithFlags(self) -> None:
        self.nvmlInit()

    def nvmlShutdown(self) -> None:
        self._users -= 1

    def nvmlSystemGetDriverVersion(self, out: Pointer, room: Unsigned) -> None:
        out.write_text("580.65.06", room)

    def nvmlSystemGetCudaDriverVersion(self, out: Pointer) -> None:
        out.write("i", CUDA_VERSION)

    def nvmlDeviceGetCount(self, out: Pointer) -> None:
        out.write("I", len(self.machine.gpus))

    def nvmlDeviceGetHandleByIndex(self, index: Unsigned, out: Pointer) -> None:
        self._hand_out(self.machine.gpus[index:], out, missing=_INVALID_ARGUMENT)

    def nvmlDeviceGetHandleByUUID(self, uuid: str, out: Pointer) -> None:
        self._hand_out([gpu for gpu in self._all if gpu.uuid == uuid], out)

    def nvmlDeviceGetHandleByPciBusId(self, bus_id: str, out: Pointer) -> None:
        self._hand_out([gpu for gpu in self._all if bus_id[-7:] == gpu.bus_id[-7:]], out)

    def nvmlDeviceGetIndex(self, handle: int, out: Pointer) -> None:
        out.write("I", self._gpu(handle).index)

    def nvmlDeviceGetName(self, handle: int, out: Pointer, room: Unsigned) -> None:
        if self._gpu(handle).garbled_name:
            out.write("3s", b"\xf8\x95")
        else:
            out.write_text(self._gpu(handle).name, room)

    def nvmlDeviceGetCudaComputeCapability(
        self, handle: int, major: Pointer, minor: Pointer
    ) -> None:
        self._card(handle)
        for out, number in zip((major, minor), CAPABILITY, strict=True):
            out.write("i", number)

    def nvmlDeviceGetUUID(self, handle: int, out: Pointer, room: Unsigned) -> None:
        out.write_text(self._gpu(handle).uuid, room)

    def nvmlDeviceGetMemoryInfo(self, handle: int, out: Pointer) -> None:
        """Version 1 counts the driver's reserve as used."""
        total, reserved, free, used = self._memory(handle)
        out.write("3Q", total, free, reserved + used)

    def nvmlDeviceGetMemoryInfo_v2(self, handle: int, out: Pointer) -> None:
        out.write("I4Q", *out.read("I"), *self._memory(handle))

    def nvmlDeviceGetUtilizationRates(self, handle: int, out: Pointer) -> None:
        gpu = self._gpu(handle)
        if gpu.parent or gpu.instances:
            raise Refusal(_NOT_SUPPORTED)
        out.write("2I", gpu.utilization, 0)

    def nvmlDeviceGetTemperature(self, handle: int, sensor: Unsigned, out: Pointer) -> None:
        out.write("I", self._card(handle).temperature)

    def nvmlDeviceGetTemperatureV(self, handle: int, out: Pointer) -> None:
        out.write("2Ii", *out.read("2I"), self._card(handle).temperature)

    def nvmlDeviceGetPowerUsage(self, handle: int, out: Pointer) -> None:
        out.write("I", self._card(handle).power)

    def nvmlDeviceGetEnforcedPowerLimit(self, handle: int, out: Pointer) -> None:
        out.write("I", self._card(handle).power_limit)

    def nvmlDeviceGetPowerManagementLimit(self, handle: int, out: Pointer) -> None:
        self.nvmlDeviceGetEnforcedPowerLimit(handle, out)

    def nvmlDeviceGetComputeRunningProcesses(
        self, handle: int, count: Pointer, out: Pointer
    ) -> None:
        gpu = self._gpu(handle)
        (room,) = count.read("I")
        listed = {gpu.own_id or os.getpid(): gpu.used} if gpu.has_context else {}
        listed |= gpu.others
        count.write("I", len(listed))
        if room < len(listed):
            raise Refusal(_INSUFFICIENT_SIZE)
        rows = [word for pair in listed.items() for word in (*pair, _NO_INSTANCE, _NO_INSTANCE)]
        out.write("IQ2I" * len(listed), *rows)

    def nvmlDeviceGetGraphicsRunningProcesses(self, handle: int, count: Pointer) -> None:
        count.write("I", 0)

    def nvmlDeviceGetMigMode(self, handle: int, current: Pointer, pending: Pointer) -> None:
        for out in (current, pending):
            out.write("I", bool(self._card(handle).instances))

    def nvmlDeviceGetMaxMigDeviceCount(self, handle: int, out: Pointer) -> None:
        """Gives the number of MIG slots. As on hardware, there are more slots than instances."""
        out.write("I", 7 if self._card(handle).instances else 0)

    def nvmlDeviceGetMigDeviceHandleByIndex(
        self, handle: int, index: Unsigned, out: Pointer
    ) -> None:
        self._hand_out(self._card(handle).instances[index:], out)

    def nvmlDeviceIsMigDeviceHandle(self, handle: int, out: Pointer) -> None:
        out.write("I", self._gpu(handle).parent is not None)

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, handle: int, out: Pointer) -> None:
        parent = self._gpu(handle).parent
        self._hand_out([parent] if parent else [], out, missing=_INVALID_ARGUMENT)


def _symbols_of_pynvml() -> list[str]:
    spec = importlib.util.find_spec("pynvml")
    source = Path(spec.origin).read_text() if spec and spec.origin else ""
    return re.findall(r'_nvmlGetFunctionPointer\("(\w+)"', source)


def load(machine: Machine) -> None:
    calls = MonitorCalls(machine)
    modelled = native.methods(calls, "nvml")

    def lacking(symbol: str) -> native.Function:
        def refuse() -> int:
            machine.lack(symbol)
            return _NOT_SUPPORTED

        return refuse

    exports = {
        symbol: modelled.get(re.sub(r"_v\d$", "", symbol)) or lacking(symbol)
        for symbol in (*_symbols_of_pynvml(), *_SYMBOLS_OF_PYTORCH)
    }
    native.export("libnvidia-ml.so.1", exports | modelled, calls.around)
