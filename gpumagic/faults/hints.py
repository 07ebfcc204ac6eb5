"""Notes for everyday errors whose own text does not lead to their fix."""

import re
import sys

from .. import ptx
from ..backends.cuda import detect, inventory, nvml, packages
from ..core import codes
from ..core.device import Device
from ..core.sizes import MOST_STATIC_SHARED
from ..libraries import recognise
from ..session import session
from . import mixed_devices


def of_mistake(error: BaseException, mistake: str) -> list[str]:
    if mistake == "shared":
        return _too_much_shared(error)
    if mistake == "build":
        return _built_for_the_cpu()
    return _forked() if mistake == "fork" else mixed_devices.notes(error)


def of_code(code: int | None, device: Device | None) -> list[str]:
    if code == codes.NOT_INITIALIZED and detect.cuda_started():
        return _forked()
    if code == codes.OUT_OF_MEMORY and session.isolated:
        return [
            "note: the worker has its own copy of the cell's arrays. %gpu memory lists the rest."
        ]
    if code == codes.NO_BINARY:
        return _architectures(device)
    return _versions() if code == codes.PTX_TOO_NEW else []


def _built_for_the_cpu() -> list[str]:
    if not (gpus := inventory.gpus()):
        return ["note: this PyTorch is built without CUDA, and this machine shows no GPU either."]
    restart = ", and restart the Jupyter kernel" if session.shell else ""
    commands = "".join(f"\n    {each}" for each in packages.torch_commands())
    return [
        f"note: this machine has a GPU ({gpus[0].name}), but this PyTorch is built without CUDA.",
        f"help: install a build for CUDA{restart}:{commands}",
    ]


def _forked() -> list[str]:
    when = session.cuda_started or (f"in In[{session.cell}]" if session.cell else "earlier")
    return [
        f"note: CUDA started {when}, and a child that is forked after that cannot use it.",
        'help: keep the child on the CPU, or start it with "spawn", as in '
        'DataLoader(..., multiprocessing_context="spawn"). Its code must then be in a .py file',
    ]


def _too_much_shared(error: BaseException) -> list[str]:
    found = re.search(r"'(\w+)' uses too much shared data \((\w+) bytes, (\w+) max", str(error))
    if found is None:
        return []
    size, most = int(found[2], 0), int(found[3], 0)
    return [
        f"note: kernel {ptx.demangled(found[1])} declares {size:,} bytes of shared memory, but a "
        f"block may declare {min(most, MOST_STATIC_SHARED):,}.",
        "help: make its shared arrays smaller, such as one tile for each block"
        + f". Only dynamic shared memory can be raised, to {most:,}" * (most > MOST_STATIC_SHARED),
    ]


def _architectures(device: Device | None) -> list[str]:
    ordinal = device.index if device else 0
    gpu = next((each for each in inventory.gpus() if each.ordinal == ordinal), None)
    if not (gpu and gpu.card and (capability := nvml.capability(gpu.card))):
        return []
    own = f"note: cuda:{ordinal} ({gpu.name}) is sm_{capability[0]}{capability[1]}"
    if "torch" not in sys.modules or not (built := packages.torch_architectures()):
        return [own, "help: build the kernel for that architecture"]
    if packages.runs_on(built, capability):
        variable = f"TORCH_CUDA_ARCH_LIST={capability[0]}.{capability[1]}"
        return [f"{own}, and PyTorch has code for it", f"help: rebuild extensions with {variable}"]
    return [
        f"{own}, but this PyTorch is built for {', '.join(built)}",
        "help: install a build of PyTorch that has this GPU's architecture",
    ]


def _versions() -> list[str]:
    if not (driver := detect.driver_cuda_version()):
        return []
    built = [f"NVRTC {packages.version(name)}" for name in packages.nvrtc_wheels().values()]
    built += [f"PyTorch's CUDA {each}" for each in [packages.torch_cuda()] if each]
    compilers = f"; installed are {' and '.join(built)}" if built else ""
    return [
        f"note: the driver reads PTX up to CUDA {driver // 1000}.{driver % 1000 // 10}{compilers}."
    ]


def may_be_older(error: BaseException, code: int | None) -> bool:
    """Whether the error is the runtime's last, which anybody's refused launch may have left."""
    by_torch = recognise.of(error).name == "PyTorch" or type(error) is RuntimeError
    return (
        code in (*codes.REFUSED_LAUNCH, codes.NO_BINARY) and by_torch and "Triton" not in str(error)
    )
