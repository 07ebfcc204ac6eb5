"""The system's CUDA toolkit and NVRTC. Neither is loaded into this process."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Toolkit(NamedTuple):
    """A CUDA toolkit on the system."""

    folder: Path
    version: tuple[int, int]

    @property
    def name(self) -> str:
        return f"{self.version[0]}.{self.version[1]}"


def find() -> Toolkit | None:
    """Returns the first CUDA toolkit in the places where the libraries look, or None."""
    nvcc = shutil.which("nvcc")
    beside_nvcc = str(Path(nvcc).resolve().parent.parent) if nvcc else None
    places = os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), beside_nvcc
    for place in filter(None, (*places, "/usr/local/cuda")):
        try:
            header = Path(place, "include", "cuda.h").read_text(errors="replace")
        except OSError:
            continue
        if found := re.search(r"#define\s+CUDA_VERSION\s+(\d+)", header):
            number = int(found[1])
            return Toolkit(Path(place), (number // 1000, number % 1000 // 10))
    return None


def loader_finds_nvrtc(major: int) -> bool:
    program = f"import ctypes; ctypes.CDLL('libnvrtc.so.{major}')"
    child = subprocess.run([sys.executable, "-I", "-S", "-c", program], capture_output=True)
    return child.returncode == 0


def library_folder(wheel: str) -> Path | None:
    """Where that distribution keeps NVRTC."""
    for file in importlib.metadata.files(wheel) or ():
        if file.name.startswith("libnvrtc.so"):
            return Path(file.locate()).parent
    return None
