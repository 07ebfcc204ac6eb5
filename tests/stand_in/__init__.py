"""A stand-in for NVIDIA's driver, on which unmodified CUDA libraries run.

Those are CuPy, cuda-bindings, pynvml, Numba-CUDA, Triton and PyTorch's builds for CUDA.

`install(gpus)` sets it up in this process, before any of those is imported, and `machine` is then
the model behind them all. `environment()` does the same for a child process. It needs 64-bit
Linux, a C compiler and Python's headers.

Kernels that have PTX really run, in `executor/`: those of CuPy, Numba and Triton, and any that
cuda-bindings' NVRTC compiles. They die with 700 outside every allocation, 716 if misaligned, 710 at
a failed assert and 719 at a trap. `printf` reaches C's buffered stdout at the next synchronize. A
kernel that needs an instruction which the executor lacks gets 801, and that is named on stderr. PTX
goes to NVIDIA's assembler too, which refuses what is invalid (218) and gives the kernel's limits.

PyTorch's own kernels have no PTX, and compute nothing. Two kinds of name act on any kernel:

    spin_250    takes 250 ms, while other streams carry on. Its clock races, to end its loop
    fault_700   dies with that sticky error, unless it has died of another

`machine.plant(word, code, at=None)` plants such a fault in a kernel whose name is mangled. A
graph's kernels count at each replay, not at capture. With 710, those of PyTorch that `asserts.py`
lists print their own text, for up to 64 threads of the first block.

A product of cuBLAS is one kernel, named as the call is: `cublasSgemm`, `cublasLtMatmul`. So a whole
training step of PyTorch runs, though its numbers mean nothing. cuBLAS is there only if PyTorch is.

Captured work is listed in `machine.captured`. A graph replays it in that order, on one stream.

Copies, fills and value writes move real bytes, in stream order. A copy to pageable memory has
ended on return. Queued work advances only when the host asks about that work, so faults surface as
late as they can. With `machine.early` it advances by itself, so they strike at once. Tests of
faults run in both modes. Using a destroyed stream or event is noted in `machine.undefined`.

Settings, read from the environment by `install`:

    STAND_IN_GPUS=4                   how many GPUs a child process gets
    STAND_IN_EARLY=1                  sets `machine.early`
    STAND_IN_FAULTS=scale=700,add=710 kernels whose name holds the word die with the error
    STAND_IN_FAULTS=scale=700@3       only the third launch of such a kernel dies
    STAND_IN_WARN=1                   the first kernel that computes nothing says so
    STAND_IN_NVML_UNSUPPORTED=Memory  NVML functions whose name holds a listed word are refused
    STAND_IN_ORDER=2,0,1,3            CUDA's order of NVML's indices, unless it goes by PCI bus
    STAND_IN_MIG=1                    that GPU is split into two MIG instances
    STAND_IN_NO_NCCL=1                CuPy finds no NCCL
    STAND_IN_QUIRKS=all               turns on those switches of `quirks.py`, in children too
    STAND_IN_MPS=FILE                 a fault reaches every process that names the same file

Assumed where no switch says otherwise, and never compared with hardware:

- A sticky error stops all work on every device, and no context can be made afterwards.
- Pinned host memory stays readable after a sticky error, and later writes never arrive.
- A thread whose context was unbound keeps the device that it last gave to each runtime copy.
- In a dead context cuBLAS answers EXECUTION_FAILED to a product, and NOT_INITIALIZED to a create.
- A kernel may touch any GPU's allocations, and up to 15 bytes past the end of one.
- A reset drops that GPU's queued work and cures no sticky error. The context keeps its handle,
  and answers 709 until it is retained again.
- Freeing device memory waits for that device; releasing pinned memory waits for all devices.

Missing: cuDNN, cuSOLVER, cuRAND, CUB, Thrust, cuBLAS beyond its products, contexts other than
primary ones, stream-ordered allocation, textures, 3D and batched copies, IPC, the inside of a
fatbin, the driver's linker, a kernel's `malloc`, wgmma, tensor descriptors and clusters. A block
has 48 KiB of shared memory. Priorities and limits are kept but do nothing, and a context takes no
memory. A call that the model lacks answers 801 (15 in cuBLAS) and is noted in
`machine.unsupported`.

Tests that pass on it say nothing certain about hardware, and nothing at all about its speed.
"""

import contextlib
import os
from pathlib import Path

from . import compilers, cupy_runtime, libcuda, libnccl, libnvml, native, torch_runtime
from .model import Machine
from .native import UnavailableError

__all__ = ["Machine", "UnavailableError", "environment", "install", "machine"]

machine: Machine

# CUB brings its own copy of NVIDIA's runtime, which cannot run here.
_CUPY_SETTINGS = {"CUPY_ACCELERATORS": "", "CUPY_CACHE_DIR": str(native.CACHE / "cupy")}


def install(gpus: int) -> None:
    """Give this process `gpus` GPUs, or raise UnavailableError. Zero installs nothing."""
    global machine
    if "machine" in globals():
        raise RuntimeError("the stand-in driver is already installed")
    model = Machine(gpus, os.environ)
    if gpus:
        driver = libcuda.load(model)
        libnvml.load(model)
        libnccl.load_on_import(model)
        cupy_runtime.replace_on_import(model)
        compilers.note_on_import()
        torch_runtime.load_on_import(model)
        os.environ.update(_CUPY_SETTINGS)
        with contextlib.suppress(FileExistsError):  # an older Triton links with -lcuda
            driver.with_name("libcuda.so").symlink_to(driver.name)
        os.environ["TRITON_LIBCUDA_PATH"] = str(driver.parent)
        os.environ["TRITON_CACHE_DIR"] = str(native.CACHE / "triton")
    machine = model


def environment(gpus: int = 4, early: bool = False, **more_env: str) -> dict[str, str]:
    """The whole environment for a Python child. With no GPUs it has no driver and no NVML."""
    package = Path(__file__).resolve().parent
    dropped = ("PYTEST_CURRENT_TEST", "STAND_IN_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    env |= _CUPY_SETTINGS | {"STAND_IN_GPUS": str(gpus), "STAND_IN_EARLY": str(int(early))}
    env["STAND_IN_QUIRKS"] = os.environ.get("STAND_IN_QUIRKS", "")
    if not gpus and Path("/proc/driver/nvidia").exists():
        env["CUDA_VISIBLE_DEVICES"] = ""  # A real driver cannot be removed, only emptied.
    env |= more_env
    folders = [str(package / "startup"), str(package.parent), str(package.parent / "support")]
    folders += [env.get("PYTHONPATH", "")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
