"""The CUDA runtime, under the names and signatures of CuPy's `runtime` module."""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import status
from .devices import CAPABILITY, CUDA_VERSION, MAX_THREADS, PROCESSORS, Gpu
from .model import Machine
from .native import Function
from .status import Refusal
from .streams import Work

_UNREGISTERED, _PINNED, _DEVICE = range(3)
_NO_DEVICE = -2


class _Thread(threading.local):
    def __init__(self) -> None:
        self.ensured: set[int] = set()


class RuntimeCalls:
    def __init__(self, machine: Machine, module: ModuleType) -> None:
        self._machine = machine
        self._module = module
        self._thread = _Thread()

    def needing_no_context(self) -> dict[str, Function]:
        return {
            "_ensure_context": self._ensure_context,
            "driverGetVersion": lambda: CUDA_VERSION,
            "getDevice": self._machine.runtime_device,
            "setDevice": self._machine.set_runtime_device,
            "getDeviceCount": self._count,
            "getDeviceProperties": self._properties,
            "deviceGetAttribute": lambda key, device: self._gpu(device).attribute(key),
            "deviceGetPCIBusId": lambda device: self._gpu(device).bus_id,
            "deviceCanAccessPeer": lambda one, other: int(self._gpu(one) is not self._gpu(other)),
            "pointerGetAttributes": self._pointer_attributes,
            "pointerGetMemoryType": lambda address: self._pointer_attributes(address).type,
        }

    def needing_a_context(self) -> dict[str, Function]:
        devices, timeline = self._machine.devices, self._machine.timeline
        scheduler = self._machine.scheduler
        return self._memory_calls() | {
            "deviceSynchronize": lambda: scheduler.synchronize_device(devices.current()),
            "deviceEnablePeerAccess": self._machine.enable_peer_access,
            "_deviceEnsurePeerAccess": self._machine.enable_peer_access,
            "streamCreate": scheduler.create_stream,
            "streamCreateWithFlags": scheduler.create_stream,
            "streamCreateWithPriority": scheduler.create_stream,
            "streamDestroy": scheduler.destroy_stream,
            "streamGetFlags": lambda handle: scheduler.stream(handle).flags,
            "streamGetPriority": lambda handle: scheduler.stream(handle).priority,
            "streamQuery": lambda handle: timeline.query(scheduler.stream_work(handle)),
            "streamSynchronize": lambda handle: timeline.wait(scheduler.stream_work(handle)),
            "streamWaitEvent": scheduler.wait_for_event,
            "launchHostFunc": self._call_in_order,
            "eventCreate": scheduler.create_event,
            "eventCreateWithFlags": scheduler.create_event,
            "eventDestroy": scheduler.destroy_event,
            "eventRecord": scheduler.record,
            "eventQuery": lambda handle: timeline.query(scheduler.event_work(handle)),
            "eventSynchronize": lambda handle: timeline.wait(scheduler.event_work(handle)),
            "eventElapsedTime": scheduler.milliseconds_between,
            "streamBeginCapture": scheduler.begin_capture,
            "streamEndCapture": scheduler.end_capture,
            "streamIsCapturing": self._is_capturing,
            "graphInstantiate": lambda graph: scheduler.add_graph(scheduler.graphs[graph]),
            "graphLaunch": scheduler.launch_graph,
            "graphDestroy": self._destroy_graph,
            "graphExecDestroy": self._destroy_graph,
        }

    def _memory_calls(self) -> dict[str, Function]:
        memory = self._machine.memory

        def fill(target: int, value: int, size: int, stream: int = 0) -> None:
            memory.fill(target, bytes([value & 0xFF]), size, stream)

        def copy(target: int, source: int, size: int, kind: int, stream: int | None = None) -> None:
            memory.copy(target, source, size, stream or 0, wait=stream is None)

        def peer_copy(
            target: int, to: int, source: int, of: int, size: int, stream: int = 0
        ) -> None:
            memory.copy(target, source, size, stream)

        return {
            "memGetInfo": memory.free_and_total,
            "malloc": memory.allocate,
            "hostAlloc": lambda size, flags: memory.allocate(size, pinned=True),
            "hostRegister": lambda start, size, flags: memory.register(start, size),
            "hostUnregister": lambda start: memory.release(start, status.NOT_REGISTERED),
            **dict.fromkeys(("free", "freeHost"), memory.release),
            **dict.fromkeys(("memset", "memsetAsync"), fill),
            **dict.fromkeys(("memcpy", "memcpyAsync"), copy),
            **dict.fromkeys(("memcpyPeer", "memcpyPeerAsync"), peer_copy),
        }

    def _ensure_context(self) -> None:
        """CuPy does this once for each thread and device, even if the context is unbound later."""
        if self._machine.runtime_device() not in self._thread.ensured:
            self._thread.ensured.add(self._machine.start_runtime())

    def _count(self) -> int:
        self._machine.devices.initialize()
        return self._machine.devices.count()

    def _gpu(self, device: int) -> Gpu:
        self._machine.devices.initialize()
        return self._machine.devices[device]

    def _properties(self, device: int) -> dict[str, object]:
        gpu = self._gpu(device)
        return {
            "name": gpu.name.encode(),
            "uuid": gpu.uuid_bytes,
            "totalGlobalMem": gpu.total,
            "major": CAPABILITY[0],
            "minor": CAPABILITY[1],
            "multiProcessorCount": PROCESSORS,
            "warpSize": 32,
            "maxThreadsPerBlock": MAX_THREADS,
        }

    def _pointer_attributes(self, address: int) -> Any:
        region = self._machine.memory.find(address)
        if region is None:
            return self._module.PointerAttributes(_NO_DEVICE, 0, address, _UNREGISTERED)
        if region.device is None:
            return self._module.PointerAttributes(0, address, address, _PINNED)
        return self._module.PointerAttributes(region.device, address, 0, _DEVICE)

    def _call_in_order(self, stream: int, callback: Callable[[int], object], data: int) -> None:
        self._machine.scheduler.submit(stream, Work("host", effect=lambda: callback(data)))

    def _is_capturing(self, stream: int) -> bool:
        state = self._machine.scheduler.capture_status(stream)
        if state > 1:
            raise Refusal(status.CAPTURE_INVALIDATED)
        return bool(state)

    def _destroy_graph(self, graph: int) -> None:
        self._machine.scheduler.graphs.pop(graph, None)
