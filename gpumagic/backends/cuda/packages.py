"""Which CUDA each installed package was built for. Imports none of them."""

import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from . import detect, nvml

_OLDEST_BINDINGS = "12.9.1"
_OLDEST_GPU_FOR_CUDA_13 = (7, 5)
_CUPY_BUILDS = {"cupy-cuda11x": 11, "cupy-cuda12x": 12, "cupy-cuda13x": 13, "cupy": None}
_NVRTC_WHEELS = ("nvidia-cuda-nvrtc-cu11", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc")


def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def numbers(text: str | None) -> tuple[int, ...]:
    """A version's leading numbers: (2, 4, 1) for "2.4.1+cu124"."""
    match = re.match(r"\d+(\.\d+)*", text or "")
    return tuple(map(int, match[0].split("."))) if match else ()


def has_bindings() -> bool:
    try:
        return importlib.util.find_spec("cuda.bindings") is not None
    except (ImportError, ValueError):
        return False


def nvrtc_wheels() -> dict[int, str]:
    """The installed NVRTC distributions, by CUDA major."""
    found = {name: numbers(version(name)) for name in _NVRTC_WHEELS}
    return {release[0]: name for name, release in found.items() if release and release[0]}


def cupy_builds() -> dict[str, int | None]:
    """The installed CuPy distributions, with the CUDA major where the name or CuPy tells it."""
    builds = {name: major for name, major in _CUPY_BUILDS.items() if version(name)}
    loaded = sys.modules.get("cupy_backends.cuda.api.driver")
    if "cupy" in builds and loaded is not None:
        builds["cupy"] = loaded.get_build_version() // 1000
    return builds


def torch_cuda(platform: str = "cuda") -> str | None:
    """Returns the CUDA version that PyTorch was built for, such as "12.4", or ROCm's for "hip".

    It is None without PyTorch, and for a build for another platform.
    """
    try:
        spec = importlib.util.find_spec("torch")
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except (OSError, ValueError):
        return None
    match = re.search(rf"""^{platform}\b[^=\n]*=\s*['"]([\d.]+)""", text, re.MULTILINE)
    return match[1] if match else None


def torch_architectures() -> list[str]:
    """Returns the architectures that PyTorch was built for, such as sm_90 and compute_90."""
    # Only the library knows, so a child may have to import it.
    if "torch" in sys.modules:
        return str(sys.modules["torch"]._C._cuda_getArchFlags() or "").split()
    program = "import torch; print(torch._C._cuda_getArchFlags() or '')"
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stdout.split()


def runs_on(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Whether code built for those architectures runs on a GPU of that compute capability."""
    # Compiled code runs on later GPUs of its own major version, and PTX on all later ones.
    for kind, major, minor, only in re.findall(
        r"(sm|compute)_(\d+)(\d)(a?)", " ".join(architectures)
    ):
        built = int(major), int(minor)
        fits = built <= capability and (kind == "compute" or built[0] == capability[0])
        if built == capability or (fits and not only):
            return True
    return False


def library_majors() -> dict[str, int]:
    majors = {name: major for name, major in cupy_builds().items() if major}
    if built_for := torch_cuda():
        majors["torch"] = int(built_for.partition(".")[0])
    return majors


def _has_old_gpu() -> bool:
    """Whether the machine has a GPU that is too old for CUDA 13's compiler."""
    # A CUDA 13 driver still runs Pascal and Volta cards, but its compiler has dropped them.
    known = filter(None, map(nvml.capability, nvml.cards()))
    return any(capability < _OLDEST_GPU_FOR_CUDA_13 for capability in known)


def wanted_major() -> int:
    """The libraries' CUDA major, as far as the driver can run it."""
    driver = (detect.driver_cuda_version() or 13000) // 1000
    majors = list(library_majors().values()) or [12 if _has_old_gpu() else driver]
    # Where the libraries disagree, the installed cuda-bindings breaks the tie.
    bindings = numbers(version("cuda-bindings"))[:1]
    wanted = next((major for major in majors if (major,) == bindings), majors[0])
    return min(max(min(wanted, driver), 12), 13)


def bindings_command() -> str:
    major = wanted_major()
    floor = f",>={_OLDEST_BINDINGS}" if major == numbers(_OLDEST_BINDINGS)[0] else ""
    return f'pip install "cuda-bindings=={major}.*{floor}"'


def cupy_command() -> str:
    return f'pip install "cupy-cuda{wanted_major()}x[ctk]"'


def bindings_outdated(installed: str) -> str | None:
    """Returns a warning if that version of cuda-bindings is too old, or else None."""
    # An old one holds the GIL as it waits.
    if numbers(installed) >= numbers(_OLDEST_BINDINGS):
        return None
    return (
        f"cuda-bindings {installed} is older than {_OLDEST_BINDINGS}, "
        "and can hang Python when a kernel prints a lot"
    )


def bindings_mismatch(installed: str) -> str | None:
    """What is wrong with that version of cuda-bindings here, if anything."""
    major, driver = int(installed.partition(".")[0]), detect.driver_cuda_version()
    if driver and major > driver // 1000:
        return f"cuda-bindings {installed} is too new for this driver (CUDA {driver // 1000})"
    libraries = library_majors()
    if libraries and major not in libraries.values() and major != wanted_major():
        name, built_for = next(iter(libraries.items()))
        return f"cuda-bindings {installed} does not match {name}, built for CUDA {built_for}"
    return None


def torch_commands() -> list[str]:
    """Returns the commands that replace a PyTorch for the CPU with a build for this driver."""
    companions = [name for name in ("torchvision", "torchaudio") if version(name)]
    # From 2.11 on, the default build is for CUDA 13.
    torch = "torch" if wanted_major() >= 13 else '"torch<2.11"'
    install = " ".join(["pip install", torch, *companions])
    if sys.platform == "win32":  # where the default build is for the CPU
        install += "  # with the --index-url for CUDA that pytorch.org gives"
    return [" ".join(["pip uninstall -y torch", *companions]), install]
