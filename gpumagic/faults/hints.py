"""Notes for everyday errors whose own text does not lead to their fix."""

import linecache
import re
import sys
import traceback
from types import FrameType

from ..backends.cuda import detect, inventory, nvml, packages
from ..core import codes
from ..core.device import Device
from ..libraries import recognise
from ..libraries.torch import placement
from ..marks import sources, stacks
from ..memory.walk import Search
from ..session import session

_MOST_OBJECTS = 20_000


def of_mistake(error: BaseException, mistake: str) -> list[str]:
    return _forked() if mistake == "fork" else _misplaced(error)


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


def _forked() -> list[str]:
    when = session.cuda_started or (f"in In[{session.cell}]" if session.cell else "earlier")
    return [
        f"note: CUDA started {when}, and a child that is forked after that cannot use it.",
        'help: keep the child on the CPU, or start it with "spawn", as in '
        'DataLoader(..., multiprocessing_context="spawn"). Its code must then be in a .py file',
    ]


def _misplaced(error: BaseException) -> list[str]:
    """Returns hints on the variables that are on different devices.

    It names those of the user's outermost and innermost lines.
    """
    notes, strays = [], []
    frames = traceback.walk_tb(error.__traceback__)
    for (frame, line), summary in zip(
        frames, traceback.extract_tb(error.__traceback__), strict=False
    ):
        if stacks.is_installed(summary.filename):
            continue
        text = linecache.getlines(summary.filename)[line - 1 : summary.end_lineno or line]
        values = _variables(frame, "".join(each.partition("#")[0] + " " for each in text))
        places = {name: found for name, value in values.items() if (found := _devices(value))}
        if len({device for devices in places.values() for device in devices}) > 1:
            said = [f"{name} on {' and '.join(each)}" for name, each in places.items()]
            said[0] = said[0].replace(" on ", " is on ", 1)
            where = sources.describe(sources.locate(frame.f_code, line)).partition(": ")[0]
            notes.append(f"note: {', '.join(said)} ({where})")
            strays += [
                placement.path_to_cpu(n, values[n], _devices)
                for n, each in places.items()
                if len(each) > 1
            ]
    fix = placement.help_with(next(filter(None, strays), None))
    return [*dict.fromkeys(notes[:1] + notes[-1:]), fix]


def _variables(frame: FrameType, text: str) -> dict[str, object]:
    known = {**frame.f_globals, **frame.f_locals}
    read = re.sub(r"^[\w\s,]+=(?!=)", "", text)  # not what the line assigns
    return {name: known.get(name) for name in re.findall(r"(?<![\w.])[^\W\d]\w*", read)}


def _devices(value: object) -> list[str]:
    search = Search(session.namespace, _MOST_OBJECTS)
    return placement.devices(each for _, each in search.find([("", value)], placement.is_tensor))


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
