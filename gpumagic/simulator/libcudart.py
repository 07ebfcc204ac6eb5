"""libcudart, which PyTorch links dynamically. It is loaded only where PyTorch is."""

import ctypes
import functools
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import native, status
from .cudart_calls import RUNTIME, CudartCalls
from .cudart_kernels import RegisteredCode, Symbol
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
static struct symbol { void *address; const char *name; void *fatbin, *next; } *symbols;
void __cudaRegisterFunction(void **wrapper, void *address, void *unused, const char *name) {
    struct symbol *added = malloc(sizeof *added);
    *added = (struct symbol){address, name, wrapper[1], symbols};
    symbols = added;
}
void __cudaRegisterVar(void **wrapper, void *address, void *unused, const char *name) {
    __cudaRegisterFunction(wrapper, address, unused, name);
}
struct symbol *simulator_symbol(void *address) {
    struct symbol *each = symbols;
    while (each && each->address != address) each = each->next;
    return each;
}
void *__cudaRegisterFatBinary(void *wrapper) { return wrapper; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
"""


class _Runtime:
    def __init__(self, machine: Machine, real: Path) -> None:
        self._machine = machine
        code = RegisteredCode(machine, functools.cache(self._symbol_at))
        self._calls = CudartCalls(machine, code)
        driver = native.methods(DeviceCalls(machine), "cu")
        driver |= native.methods(WorkCalls(machine), "cu")
        driver |= native.methods(CopyCalls(machine), "cu")
        known = native.methods(self._calls, "cuda") | native.methods(code, "cuda")
        known |= {name: driver[original] for name, original in _RENAMED.items()}
        for name in ("cudaLaunchKernel", "cudaLaunchCooperativeKernel", "cudaLaunchKernelExC"):
            known[f"{name}_ptsz"] = self._calls.with_per_thread_stream(known[name])
        # PyTorch loads only if every symbol that it links is there.
        symbols = subprocess.check_output(["nm", "-D", str(real)], text=True)
        exports = {
            name: known.get(name.removeprefix("__")) or self._lacking(name)
            for name in re.findall(r" T (\w+)", symbols)
            if f"{name}(" not in _REGISTRY
        }
        flags = ["-Wl,--default-symver"]
        self._library = native.export(real.name, exports, self._around, _REGISTRY, flags)
        self._library.simulator_symbol.restype = ctypes.c_void_p
        ctypes.CDLL(real.name, ctypes.RTLD_GLOBAL)  # ahead of the real one, if that is loaded too

    def _symbol_at(self, address: int) -> Symbol | None:
        if not (found := self._library.simulator_symbol(ctypes.c_void_p(address))):
            return None
        _, name, fatbin = native.Pointer(found).read("3P")
        return Symbol(ctypes.string_at(name).decode(), fatbin)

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
