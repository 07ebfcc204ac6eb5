"""Notes for everyday errors whose own text does not lead to their fix."""

import linecache
import re
import sys
import traceback
from types import FrameType
from typing import Any, cast

from ..backends.cuda import detect, inventory, nvml, packages
from ..core import codes
from ..core.device import Device
from ..libraries import recognise
from ..libraries.library import lineage
from ..marks import stacks
from ..memory.walk import Search
from ..session import session
from . import narration

_MOST_OBJECTS = 20_000


def of_mistake(error: BaseException, mistake: str) -> list[str]:
    return _forked() if mistake == "fork" else _misplaced(error)


def of_code(code: int | None, device: Device | None) -> list[str]:
    if code == codes.NOT_INITIALIZED and detect.cuda_started():
        return _forked()
    if code == codes.NO_BINARY:
        return _architectures(device)
    return _versions() if code == codes.PTX_TOO_NEW else []


def _forked() -> list[str]:
    when = session.cuda_started or (f"in In[{session.cell}]" if session.cell else "earlier")
    return [
        f"note: CUDA started {when}, and a child that is forked after that cannot use it.",
        'help: keep the child on the CPU, or start it with "spawn", as in '
        'DataLoader(..., multiprocessing_context="spawn"). Its code must then be in a .py file',
    ]


def _misplaced(error: BaseException) -> list[str]:
    """The variables of the user's outermost and innermost lines that are on different devices."""
    notes = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if not stacks.is_installed(file):
            places = _places(frame, linecache.getline(file, line))
            if len({device for devices in places.values() for device in devices}) > 1:
                said = [f"{name} on {' and '.join(each)}" for name, each in places.items()]
                said[0] = said[0].replace(" on ", " is on ", 1)
                where = narration.line_of(narration.frame_of(frame.f_code, line)).partition(": ")[0]
                notes.append(f"note: {', '.join(said)} ({where})")
    fix = "help: move one to the other's device. A tensor's .to() returns a copy: x = x.to(device)"
    return [*dict.fromkeys(notes[:1] + notes[-1:]), fix]


def _places(frame: FrameType, text: str) -> dict[str, list[str]]:
    variables, places = {**frame.f_globals, **frame.f_locals}, {}
    read = re.sub(r"^[\w\s,]+=(?!=)", "", text.partition("#")[0])  # not what the line assigns
    for name in re.findall(r"(?<![\w.])[^\W\d]\w*", read):
        search = Search(frame.f_globals, _MOST_OBJECTS)
        tensors = search.find([(name, variables.get(name))], lambda v: "torch.Tensor" in lineage(v))
        if devices := sorted({str(cast(Any, tensor).device) for _, tensor in tensors}):
            places[name] = devices
    return places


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
    """PyTorch asks the runtime for its last error, which anybody's refused launch may have left."""
    by_torch = recognise.of(error).name == "PyTorch" or type(error) is RuntimeError
    return (
        code in (*codes.REFUSED_LAUNCH, codes.NO_BINARY) and by_torch and "Triton" not in str(error)
    )
