"""libcuda.so.1: how callers find the driver's functions, and what every call goes through."""

import ctypes
from collections.abc import Callable
from pathlib import Path

from . import native, status
from .driver_copies import CopyCalls
from .driver_devices import DeviceCalls
from .driver_kernels import KernelCalls
from .driver_work import WorkCalls
from .model import Machine
from .native import Int, Pointer

_ALIASES = {
    "cuMemHostAlloc": ["cuMemAllocHost"],
    "cuMemFree": ["cuMemFreeHost"],
    "cuGraphDestroy": ["cuGraphExecDestroy"],
    "cuModuleLoadData": ["cuModuleLoadDataEx"],
    "cuMemcpy2D": ["cuMemcpy2DUnaligned"],
    "cuMemcpy": ["cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoD"],
    "cuMemcpyAsync": ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"],
}
# The CUDA version from which a plain name means its second form, where the two differ here.
_SECOND_FORM_SINCE = {
    "cuDeviceGetUuid": 11040,
    "cuStreamGetCtx": 12050,
    "cuCtxGetDevice": 13000,
    "cuCtxSynchronize": 13000,
}
_NEED_NO_INIT = ("cuInit", "cuDriverGetVersion", "cuGetError", "cuLogs")
_LINKING = ("cuGetProcAddress", "cuGetExportTable")


class _Linker:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        copies = CopyCalls(machine)
        exports = copies.fills()
        for owner in (
            self,
            copies,
            DeviceCalls(machine),
            WorkCalls(machine),
            KernelCalls.of(machine),
        ):
            exports |= native.methods(owner, "cu")
        exports |= {alias: exports[name] for name in _ALIASES for alias in _ALIASES[name]}
        for name in [name for name in exports if not name.endswith("_v2")]:
            exports.setdefault(f"{name}_v2", exports[name])
        self.library = native.export("libcuda.so.1", exports, self._around)

    def _around(self, symbol: str, body: Callable[[], int | None]) -> int | None:
        name = symbol.removesuffix("_v2")

        def checked() -> int | None:
            self._machine.fail_if_planned(name)
            if not name.startswith(_NEED_NO_INIT):
                self._machine.devices.count()
            return body()

        return body() if name in _LINKING else self._machine.call(name, checked)

    def cuGetExportTable(self, out: Pointer) -> int:
        """The driver's private interface is not imitated. NVRTC asks for it and does without."""
        out.write("P", 0)
        return status.NOT_SUPPORTED

    def cuGetProcAddress(self, name: str, out: Pointer, version: Int) -> None:
        second = name in _SECOND_FORM_SINCE and version >= _SECOND_FORM_SINCE[name]
        function = getattr(self.library, f"{name}_v2" if second else name, None)
        if function is None:
            function = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: self._machine.lack(name))
            native.keep_forever(function)
        out.write("P", native.address_of(function))

    def cuGetProcAddress_v2(
        self, name: str, out: Pointer, version: Int, flags: int, outcome: Pointer
    ) -> None:
        self.cuGetProcAddress(name, out, version)
        outcome.write("i", 0)


def load(machine: Machine) -> Path:
    """Returns the library's file, for those who link against it."""
    native.keep_forever(linker := _Linker(machine))
    return Path(linker.library._name)
