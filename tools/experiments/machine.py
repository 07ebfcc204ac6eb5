"""Finds the GPUs, and writes the report's opening. It needs no package, only the driver."""

import ctypes
import importlib.metadata
import platform
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import markdown, processes
from .settings import ROOT, Machine, Settings, python_path
from .wheels import Unpacked

# By CUdevice_attribute.
_COMPUTE_MODE, _MAJOR, _MINOR, _MPS_ENABLED = 20, 75, 76, 133
_PACKAGES = re.compile(
    r"cupy.*|cuda-bindings|nvidia-(cuda-nvrtc|nccl).*|nvidia-ml-py|torch|triton|numba(-cuda)?|jax"
    r"|numpy|ipython|ipykernel|nbclient|pytest"
)


class UnfitError(Exception):
    """This machine has no GPU that the experiments can use."""


def _driver_version() -> str:
    text = ctypes.create_string_buffer(96)
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    failed = nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(text, len(text))
    return "unknown" if failed else text.value.decode()


def probe() -> Iterator[Any]:
    """A trial, so that CUDA starts in no process that stays."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def number(function: str, *args: int) -> int:
        """0 if the driver has no answer."""
        out = ctypes.c_int()
        return 0 if getattr(cuda, function)(ctypes.byref(out), *args) else out.value

    def card(index: int) -> str:
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), index)
        return name.value.decode(errors="replace")

    def attribute(key: int) -> int:
        return number("cuDeviceGetAttribute", key, 0)

    if status := cuda.cuInit(0):
        raise UnfitError(f"cuInit returned {status}")
    if not (cards := [card(index) for index in range(number("cuDeviceGetCount"))]):
        raise UnfitError("the driver lists none")
    version = number("cuDriverGetVersion")
    yield Machine(
        cards,
        capability=f"{attribute(_MAJOR)}.{attribute(_MINOR)}",
        driver=_driver_version(),
        cuda=f"{version // 1000}.{version % 1000 // 10}",
        exclusive=bool(attribute(_COMPUTE_MODE)),
        testbed=cards[0].startswith("Simulated"),
    )
    yield bool(attribute(_MPS_ENABLED))


def look() -> Machine:
    found = processes.fresh(probe, env={"PYTHONPATH": python_path()})
    if found.problem:
        raise UnfitError(f"There is no GPU here: the search {found.problem}.")
    facts, under_mps = found.values
    if under_mps:
        raise UnfitError("The GPU is shared by MPS, where deliberate faults reach other processes.")
    return Machine(*facts)


def headline(machine: Machine) -> str:
    if machine.testbed:
        return "This ran on the simulator, and is no hardware result"
    return f"gpumagic on {machine.cards[0]}, driver {machine.driver}"


def _versions(settings: Settings) -> list[tuple[str, str]]:
    installed = (
        ((each.name or "").lower().replace("_", "-"), each)
        for each in importlib.metadata.distributions(path=[*sys.path, str(settings.packages)])
    )
    return sorted({(name, each.version) for name, each in installed if _PACKAGES.fullmatch(name)})


def introduction(settings: Settings, wheels: Unpacked) -> str:
    machine = settings.machine
    commit = processes.run(["git", "describe", "--always", "--dirty"], 10, folder=ROOT)
    facts = [
        ("GPUs", ", ".join(machine.cards)),
        ("Compute capability of GPU 0", machine.capability),
        ("Driver", f"{machine.driver}, for CUDA {machine.cuda}"),
        ("System", platform.platform()),
        ("Date", time.strftime("%Y-%m-%d")),
        ("Cases", "only a few (--quick)" if settings.quick else "all"),
        ("Commit", "unknown" if commit.problem else commit.printed.strip()),
        ("Python", platform.python_version()),
        *_versions(settings),
        ("Taken from wheels", ", ".join(wheels.taken) or "nothing"),
        *(("A wheel that cannot be used here", name) for name in wheels.unusable),
    ]
    rows = "\n".join(markdown.row(*fact) for fact in facts)
    return f"# {headline(machine)}\n\n{markdown.heading('What', 'Found')}\n{rows}\n"
