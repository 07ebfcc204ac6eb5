"""The simulator as the tests use it: with planted faults, quirks, and faults that surface late.

`install(gpus)` sets it up in this process, and `machine` is then the model behind every library.
`environment()` does the same for a child. Any other name is the simulator's own.

PyTorch computes nothing here unless SIMULATOR_COMPUTES is set, since computing waits at each
operation, which would hide late faults. Two kinds of name act on any kernel:

    spin_250    takes 250 ms, while other streams carry on. Its clock races, to end its loop
    fault_700   dies with that sticky error, unless it has died of another

`machine.plant(word, code, at=None)` plants such a fault in a kernel whose name is mangled. A
graph's kernels count at each replay. A product of cuBLAS is one kernel, named as the call is.

With a seed in `machine.thread_order`, threads run in a random order, four blocks at once.

Queued work advances only when the host asks about it, unless `machine.early` is set. Captured work
is listed in `machine.captured`, uses of destroyed handles in `machine.undefined`, and calls that
the model lacks in `machine.unsupported`.

Settings, read from the environment:

    SIMULATOR_GPUS=4                   how many GPUs a child process gets
    SIMULATOR_COMPUTES=1               PyTorch computes, as it does for users
    SIMULATOR_EARLY=1                  sets `machine.early`
    SIMULATOR_FAULTS=scale=700,add=710 kernels whose name holds the word die with the error
    SIMULATOR_FAULTS=scale=700@3       only the third launch of such a kernel dies
    SIMULATOR_NVML_UNSUPPORTED=Memory  NVML functions whose name holds a listed word are refused
    SIMULATOR_ORDER=2,0,1,3            CUDA's order of NVML's indices, unless it goes by PCI bus
    SIMULATOR_MIG=1                    that GPU is split into two MIG instances
    SIMULATOR_NO_NCCL=1                CuPy finds no NCCL
    SIMULATOR_QUIRKS=all               turns on those switches of `quirks.py`, in children too
    SIMULATOR_MPS=FILE                 a fault reaches every process that names the same file
"""

import importlib.util
import os
import sys
from pathlib import Path

_SUPPORT = Path(__file__).resolve().parent
_NAME = "gpumagic_simulator"

os.environ.setdefault("GPUMAGIC_SIMULATOR_CACHE", str(_SUPPORT.parent / "__pycache__/simulator"))

# By its path, as under `gpumagic simulate`, so that a test can see what gpumagic itself imports.
_spec = importlib.util.spec_from_file_location(
    _NAME, _SUPPORT.parents[1] / "gpumagic/simulator/__init__.py"
)
_simulator = sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_simulator)


def __getattr__(name):
    return getattr(_simulator, name)


def install(gpus):
    if gpus:
        _simulator.install(gpus, os.environ)


def environment(gpus=4, early=False, **more_env):
    """The whole environment for a Python child. With no GPUs it has no driver and no NVML."""
    dropped = ("PYTEST_CURRENT_TEST", "SIMULATOR_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    env |= {"SIMULATOR_GPUS": str(gpus), "SIMULATOR_EARLY": str(int(early))}
    env["SIMULATOR_QUIRKS"] = os.environ.get("SIMULATOR_QUIRKS", "")
    if not gpus and Path("/proc/driver/nvidia").exists():
        env["CUDA_VISIBLE_DEVICES"] = ""  # A real driver cannot be removed, only emptied.
    env |= more_env
    folders = [str(_SUPPORT / "startup"), str(_SUPPORT), env.get("PYTHONPATH", "")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
