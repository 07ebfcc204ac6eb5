"""Each library's CUDA version, and whether the libraries fit the driver and one another."""

import shlex
import sys

from ..backends.cuda import nvml, packages
from ..backends.cuda.packages import numbers, version
from . import toolkit
from .findings import Section
from .machine import driver_cuda, newer_driver

_ABSENT = "not installed"


def libraries() -> Section:
    section = Section(f"Libraries (Python {sys.version.split()[0]} in {sys.prefix})")
    for examine in (_cupy, _torch, _numba, _jax, _bindings, _compilers, _nvml_bindings):
        examine(section)
    _array_library(section)
    _minor_versions(section)
    return section


def _runs(major: int) -> bool:
    driver = driver_cuda()
    return driver is None or major <= driver[0]


def _check_major(section: Section, name: str, major: int, *commands: str) -> None:
    if (driver := driver_cuda()) is None or _runs(major):
        return
    text = f"{name} is for CUDA {major}, which a driver for CUDA {driver[0]} cannot run."
    advice = f"install {newer_driver(major)}"
    if driver[0] < 12:
        section.problem(text, f"{advice}.")
    else:
        section.problem(text, f"{advice}, or use CUDA {driver[0]}:", *commands)


def _cupy(section: Section) -> None:
    builds = packages.cupy_builds()
    if not builds:
        section.row("CuPy", _ABSENT)
    for name, major in builds.items():
        section.row("CuPy", f"{version(name)}, CUDA {major or 'n/a until imported'} ({name})")
    reinstall = f"pip uninstall -y {' '.join(builds)}", packages.cupy_command()
    if len(builds) > 1:
        section.problem(
            f"{' and '.join(builds)} are installed together, and overwrite each other's files.",
            "remove them all, then install one:",
            *reinstall,
        )
        return
    for name, major in builds.items():
        if major and not _runs(major):
            _check_major(section, name, major, *reinstall)
        elif major and name != "cupy" and driver_cuda() and sys.platform == "linux":
            _check_cupy_compiler(section, name, major)


def _check_cupy_compiler(section: Section, name: str, major: int) -> None:
    wheel = packages.nvrtc_wheels().get(major)
    searches = numbers(version(name)) >= (14,)
    system = toolkit.find()
    if searches and (wheel or (system and system.version[0] == major)):
        return
    if major < 12 or toolkit.loader_finds_nvrtc(major):
        return
    commands = [f'pip install "{name}[ctk]>=14"']
    text = f"CuPy {version(name)} finds no NVRTC {major}, so it cannot compile a kernel."
    advice = "install CuPy with NVIDIA's libraries:"
    if wheel and (folder := toolkit.library_folder(wheel)):
        text += f" Before version 14 it does not look in {wheel}."
        advice = "upgrade CuPy, or else set the path in the shell that starts Python or Jupyter:"
        rest = "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        commands.append(f"export LD_LIBRARY_PATH={shlex.quote(str(folder))}{rest}")
    section.problem(text, advice, *commands)


def _torch(section: Section) -> None:
    installed, cuda = version("torch"), packages.torch_cuda()
    build = f"CUDA {cuda}" if cuda else "built without CUDA"
    build = f"ROCm {rocm}" if (rocm := packages.torch_cuda("hip")) else build
    section.row("PyTorch", f"{installed}, {build}" if installed else _ABSENT)
    if installed and not (cuda or rocm) and nvml.cards():
        section.problem(
            f"PyTorch {installed} is built without CUDA, so it cannot use the GPU.",
            "install a build for CUDA:",
            *packages.torch_commands(),
        )
    if cuda:
        # From 2.11 on, the default build is for CUDA 13.
        _check_major(section, "PyTorch", numbers(cuda)[0], 'pip install "torch<2.11"')
        capabilities = {card.name: nvml.capability(card) for card in nvml.cards()}
        built = packages.torch_architectures() if any(capabilities.values()) else []
        for name, capability in capabilities.items():
            if built and capability and not packages.runs_on(built, capability):
                section.problem(
                    f"PyTorch is built for {', '.join(built)}, but {name} is "
                    f"sm_{capability[0]}{capability[1]}, so it has no kernel image for it.",
                    "install a newer build for a new GPU, or the one for CUDA 12.6 for an old GPU.",
                )


def _numba(section: Section) -> None:
    installed, bindings = version("numba-cuda"), numbers(version("cuda-bindings"))
    cuda = f"CUDA {bindings[0]} (follows cuda-bindings)" if bindings else "CUDA n/a"
    section.row("Numba-CUDA", f"{installed}, {cuda}" if installed else _ABSENT)


def _jax_majors() -> list[int]:
    return [major for major in (12, 13) if version(f"jax-cuda{major}-plugin")]


def _jax(section: Section) -> None:
    installed, majors = version("jax"), _jax_majors()
    cuda = " and ".join(f"CUDA {major}" for major in majors) or "no CUDA plugin"
    section.row("JAX", f"{installed}, {cuda}" if installed else _ABSENT)
    for major in majors:
        _check_major(
            section,
            "JAX's plugin",
            major,
            f"pip uninstall -y jax-cuda{major}-plugin jax-cuda{major}-pjrt",
            f'pip install "jax[cuda{packages.wanted_major()}]"',
        )


def _array_library(section: Section) -> None:
    if packages.cupy_builds() or (driver := driver_cuda()) is None or driver[0] < 12:
        return
    if packages.torch_cuda() or version("numba-cuda") or _jax_majors():
        section.note(
            "CuPy is not installed. Only array_module() and the example notebooks need it.",
            "to use those on a GPU:",
            packages.cupy_command(),
        )
    else:
        section.problem(
            "no array library for the GPU is installed, so a GPU cell has nothing to run.",
            "install a CUDA build of PyTorch, Numba-CUDA or JAX, or else CuPy:",
            packages.cupy_command(),
        )


def _bindings(section: Section) -> None:
    present, installed = packages.has_bindings(), version("cuda-bindings")
    if not present:
        section.row("cuda-bindings", _ABSENT)
    else:
        major = numbers(installed)[:1]
        section.row("cuda-bindings", f"{installed}, CUDA {major[0]}" if major else "version n/a")
    if (driver := driver_cuda()) is None or driver[0] < 12:
        return  # the driver comes first, and decides which version fits
    if not present:
        text = "cuda-bindings is missing, and GPU cells need it."
        section.problem(text, "install it:", packages.bindings_command())
    elif installed and (mismatch := packages.bindings_mismatch(installed)):
        section.problem(f"{mismatch}.", "install the matching one:", packages.bindings_command())
    elif installed and (risk := packages.bindings_outdated(installed)):
        section.problem(f"{risk}.", "upgrade it:", packages.bindings_command())


def _compilers(section: Section) -> None:
    wheels, system = packages.nvrtc_wheels(), toolkit.find()
    for name in wheels.values():
        section.row("NVRTC", f"{version(name)} ({name})")
    if not wheels:
        section.row("NVRTC", "no wheel installed")
    section.row("CUDA toolkit", f"{system.name} in {system.folder}" if system else "not found")
    if any(map(_runs, wheels)):
        if system and not _runs(system.version[0]):
            section.note(
                f"the driver cannot run what the CUDA {system.name} toolkit's nvcc builds.",
                f"to use that toolkit, install {newer_driver(system.version[0])}.",
            )
        return
    older = f"pip install nvidia-cuda-nvrtc-cu{packages.wanted_major()}"
    if wheels:
        _check_major(section, wheels[min(wheels)], min(wheels), older)
    elif system:
        _check_major(section, f"the toolkit in {system.folder}", system.version[0], older)


def _minor_versions(section: Section) -> None:
    if (driver := driver_cuda()) is None:
        return
    built = [("NVRTC", numbers(version(name))) for name in packages.nvrtc_wheels().values()]
    built.append(("PyTorch's CUDA", numbers(packages.torch_cuda())))
    if system := toolkit.find():
        built.append(("the toolkit", system.version))
    newer = [
        f"{name} {cuda[0]}.{cuda[1]}"
        for name, cuda in built
        if cuda[:2] > driver and cuda[0] == driver[0]
    ]
    if newer:
        section.note(
            f"newer than the driver's CUDA {driver[0]}.{driver[1]}: {', '.join(newer)}. "
            "Minor-version compatibility covers compiled code, but not PTX.",
            "update the driver only if you meet error 222 (unsupported PTX version) or 36.",
        )


def _nvml_bindings(section: Section) -> None:
    section.row("nvidia-ml-py", version("nvidia-ml-py") or _ABSENT)
    commands = "pip uninstall -y pynvml", "pip install --force-reinstall nvidia-ml-py"
    if (old := version("pynvml")) is None:
        return
    if numbers(old) < (12,):
        text = f"the deprecated pynvml {old} shadows nvidia-ml-py's module of the same name."
        section.problem(text, "replace it:", *commands)
    else:
        text = f"pynvml {old} is deprecated, and only forwards to nvidia-ml-py."
        section.note(text, "unless another package requires it:", *commands)
