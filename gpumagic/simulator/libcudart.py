"""libcudart, which PyTorch links dynamically. It is loaded only where PyTorch is."""

import ctypes
import functools
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import native, status
from .cudart_calls import RUNTIME, CudartCalls
from .driver_copies import CopyCalls
from .driver_devices import DeviceCalls
from .driver_work import WorkCalls
from .model import Machine
from .status import Refusal

# These take the same arguments as a call of the driver, or more of them.
_RENAMED = {
    "cudaDriverGetVersion": "cuDriverGetVersion",
    "cudaGetDeviceCount": "cuDeviceGetCount",
    "cudaDeviceGetAttribute": "cuDeviceGetAttribute",
    "cudaDeviceGetPCIBusId": "cuDeviceGetPCIBusId",
    "cudaDeviceCanAccessPeer": "cuDeviceCanAccessPeer",
    "cudaDeviceGetStreamPriorityRange": "cuCtxGetStreamPriorityRange",
    "cudaDeviceSynchronize": "cuCtxSynchronize",
    "cudaThreadExchangeStreamCaptureMode": "cuThreadExchangeStreamCaptureMode",
    "cudaMalloc": "cuMemAlloc",
    "cudaHostAlloc": "cuMemHostAlloc",
    "cudaFree": "cuMemFree",
    "cudaFreeHost": "cuMemFree",
    "cudaMemGetInfo": "cuMemGetInfo",
    "cudaMemcpy": "cuMemcpy",
    "cudaMemcpyPeerAsync": "cuMemcpyPeerAsync",
    "cudaStreamCreateWithFlags": "cuStreamCreate",
    "cudaHostRegister": "cuMemHostRegister",
    "cudaHostUnregister": "cuMemHostUnregister",
    "cudaLaunchHostFunc": "cuLaunchHostFunc",
    "cudaStreamGetCaptureInfo_v2": "cuStreamGetCaptureInfo",
    "cudaGraphExecDestroy": "cuGraphDestroy",
    "cudaEventCreateWithFlags": "cuEventCreate",
    "cudaEventRecordWithFlags": "cuEventRecord",
    **{
        f"cudaStream{call}": f"cuStream{call}"
        for call in ("CreateWithPriority", "Destroy", "GetFlags", "GetPriority", "IsCapturing")
    },
    **{f"cudaStream{call}": f"cuStream{call}" for call in ("Query", "Synchronize", "WaitEvent")},
    **{
        f"cudaStream{call}": f"cuStream{call}"
        for call in ("BeginCapture", "EndCapture", "GetCaptureInfo")
    },
    **{
        f"cudaGraph{call}": f"cuGraph{call}"
        for call in ("Destroy", "GetNodes", "InstantiateWithFlags", "Launch")
    },
    **{
        f"cudaEvent{call}": f"cuEvent{call}"
        for call in ("Destroy", "ElapsedTime", "Query", "Record", "Synchronize")
    },
}
_NEED_NO_DRIVER = re.compile(r"Error|Version|CallConfiguration|GetKernel")
_NEED_NO_CONTEXT = re.compile(r"[GS]etDevice|Attribute|PCIBusId|CanAccessPeer|CaptureMode")

# Importing PyTorch registers tens of thousands of kernels, which is too many for Python.
_REGISTRY = """
#include <stdlib.h>
static struct kernel { void *function; const char *name; struct kernel *next; } *kernels;
void __cudaRegisterFunction(void *module, void *function, const char *name) {
    struct kernel *added = malloc(sizeof *added);
    *added = (struct kernel){function, name, kernels};
    kernels = added;
}
const char *simulator_kernel_name(void *function) {
    for (struct kernel *each = kernels; each; each = each->next)
        if (each->function == function) return each->name;
    return "unregistered";
}
void *__cudaRegisterFatBinary(void) { return &kernels; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaRegisterVar(void) {}
void __cudaUnregisterFatBinary(void) {}
"""


class _Runtime:
    def __init__(self, machine: Machine, real: Path) -> None:
        self._machine = machine
        self._calls = CudartCalls(machine, functools.cache(self._kernel_name))
        driver = native.methods(DeviceCalls(machine), "cu")
        driver |= native.methods(WorkCalls(machine), "cu")
        driver |= native.methods(CopyCalls(machine), "cu")
        known = native.methods(self._calls, "cuda")
        known |= {name: driver[original] for name, original in _RENAMED.items()}
        # PyTorch loads only if every symbol that it links is there.
        symbols = subprocess.check_output(["nm", "-D", str(real)], text=True)
        exports = {
            name: known.get(name.removeprefix("__")) or self._lacking(name)
            for name in re.findall(r" T (\w+)", symbols)
            if f"{name}(" not in _REGISTRY
        }
        flags = ["-Wl,--default-symver"]
        self._library = native.export(real.name, exports, self._around, _REGISTRY, flags)
        self._library.simulator_kernel_name.restype = ctypes.c_char_p
        ctypes.CDLL(real.name, ctypes.RTLD_GLOBAL)  # ahead of the real one, if that is loaded too

    def _kernel_name(self, function: int) -> str:
        name: bytes = self._library.simulator_kernel_name(ctypes.c_void_p(function))
        return name.decode()

    def _lacking(self, name: str) -> native.Function:
        def refuse() -> None:
            raise Refusal(self._machine.lack(name))

        return refuse

    def _around(self, name: str, body: Callable[[], int | None]) -> int | None:
        def started() -> int | None:
            if not _NEED_NO_DRIVER.search(name):
                self._machine.devices.initialize()
                if not _NEED_NO_CONTEXT.search(name):
                    self._machine.start_runtime(RUNTIME)
            return body()

        try:
            return self._machine.call(name, started)
        except Refusal as refusal:
            if refusal.code != status.NOT_READY:
                self._calls.thread.last_error = refusal.code
            raise


def load(machine: Machine, real: Path) -> None:
    """`real` is NVIDIA's library, whose list of symbols is copied."""
    native.keep_forever(_Runtime(machine, real))
