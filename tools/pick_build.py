"""Print which build this machine can run: cuda13, cuda12, simulator or cpu.

The reason goes to stderr. It runs before anything is installed, so it uses the standard library
alone.
"""

import ctypes
import os
import platform
import shutil
import sys
import sysconfig

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76
OLDEST_FOR_CUDA_13 = (7, 5)


def compute_capability(driver: ctypes.CDLL, ordinal: int) -> tuple[int, int]:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, device)
    return major.value, minor.value


def pick() -> tuple[str, str]:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "cpu", "No NVIDIA driver was found"
    count, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return "cpu", "The NVIDIA driver offers no GPU"
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    found = f"The NVIDIA driver supports CUDA {major}.{version.value % 1000 // 10}"
    if major < 12:
        return "cpu", f"{found}, but gpumagic needs 12 or newer"
    # A CUDA 13 driver still runs Pascal and Volta cards, but its compiler has dropped them.
    oldest = min(compute_capability(driver, ordinal) for ordinal in range(count.value))
    return "cuda13" if major >= 13 and oldest >= OLDEST_FOR_CUDA_13 else "cuda12", found


def lacking_for_simulator() -> str | None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "64-bit Linux"
    if not shutil.which("cc"):
        return "a C compiler"
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Python's headers"
    return None


if __name__ == "__main__":
    build, reason = pick()
    choice = f"the GPU, with cupy-{build}x"
    if build == "cpu" and (lacking := lacking_for_simulator()):
        choice = f"the CPU, since simulated GPUs need {lacking}"
    elif build == "cpu":
        build, choice = "simulator", "simulated GPUs. BUILD=cpu gives the CPU instead"
    print(f"{reason}: using {choice}.", file=sys.stderr)
    print(build)
