"""Simulated GPUs, on which unmodified CUDA libraries run on the CPU. See docs/simulator.md.

It takes the place of NVIDIA's driver, runtime, NVML and NCCL. It imports nothing from the rest of
gpumagic, so a child process can load it alone, as `gpumagic_simulator`.

Copies, fills and value writes move real bytes, in stream order. Kernels that have PTX run in
`executor/`. PyTorch's operations run in `pytorch.py`, and CuPy's calls of NVIDIA's closed libraries
in `cupy_libraries.py`. A call that the model lacks answers 801, or 15 in cuBLAS.
"""

import contextlib
import ctypes
import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from . import (
    compilers,
    cudart_kernels,
    cupy_libraries,
    cupy_runtime,
    libcuda,
    libnccl,
    libnvml,
    native,
    pytorch,
    sensors,
    torch_runtime,
)
from .importing import after_import
from .model import Machine
from .native import UnavailableError

__all__ = ["MOST_GPUS", "UnavailableError", "install", "notice", "pass_on", "require_tools"]

MOST_GPUS = 8
GPUS = "GPUMAGIC_SIMULATED_GPUS"  # the variable through which children inherit the GPUs

_LIBRARIES = ("cupy", "torch", "numba.cuda", "triton", "cuda.bindings")
_INSTALL = 'pip install ".[simulator]" in a clone, or "gpumagic[simulator] @ git+URL"'

machine: Machine


def notice(gpus: int) -> str:
    count = "1 GPU is" if gpus == 1 else f"{gpus} GPUs are"
    return (
        f"{count} simulated on the CPU. Timings and sensor readings say nothing about a real one."
    )


def require_tools() -> None:
    """Raises UnavailableError, with the fix, if this machine lacks what the simulator needs."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise UnavailableError("the simulator needs 64-bit Linux. On Windows, use WSL.")
    if not (shutil.which("cc") and shutil.which("nm")):
        raise UnavailableError("the simulator needs a C compiler, as from: apt install gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UnavailableError("the simulator needs Python.h, as from: apt install python3-dev")
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise UnavailableError(f"the simulator needs its packages: {_INSTALL}")


def loaded_library() -> str | None:
    """Returns the name of a CUDA library that this process has loaded, which it is too late for."""
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, os.RTLD_NOLOAD)
            return name
    return next((name for name in _LIBRARIES if name in sys.modules), None)


def install(gpus: int, test_settings: Mapping[str, str] | None = None) -> None:
    """Gives this process that many GPUs. Call it before any CUDA library is imported.

    `test_settings` turn on what only gpumagic's tests need, which tests/support/testbed.py lists.
    """
    global machine
    if "machine" in globals():
        raise RuntimeError("the simulator is already installed")
    model = Machine(gpus, test_settings)
    driver = libcuda.load(model)
    libnvml.load(model)
    libnccl.load_on_import(model)
    cupy_runtime.replace_on_import(model)
    cupy_libraries.replace_on_import()
    compilers.note_on_import()
    torch_runtime.load_on_import(model)
    after_import("torch.utils.cpp_extension", cudart_kernels.prepare_builds)
    if not model.skips_kernels_without_ptx:
        after_import("torch", lambda torch: pytorch.install(torch, model))
    if test_settings is None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # they are all alike
        after_import("pynvml", lambda _: sensors.start(model))
    with contextlib.suppress(FileExistsError):  # an older Triton links with -lcuda
        driver.with_name("libcuda.so").symlink_to(driver.name)
    os.environ.update(
        CUPY_ACCELERATORS="",  # CUB brings its own copy of NVIDIA's runtime, which cannot run here
        # A cached cubin has no PTX, unless it was compiled here.
        CUPY_CACHE_DIR=str(native.CACHE / "cupy"),
        TRITON_CACHE_DIR=str(native.CACHE / "triton"),
        TRITON_LIBCUDA_PATH=str(driver.parent),
    )
    if not model.skips_kernels_without_ptx:
        os.environ["DISABLE_MMA_V3"] = "1"  # Triton then uses mma, and not wgmma
    machine = model


def pass_on(gpus: int) -> None:
    """Makes each Python process that this one starts install that many GPUs."""
    folder = str(Path(__file__).resolve().parent / "startup")
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != folder]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, *others]))
    os.environ[GPUS] = str(gpus)
