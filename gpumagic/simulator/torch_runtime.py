"""Loads the simulator's libcudart and cuBLAS just before any library could load NVIDIA's."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from .model import Machine

_USERS = ("torch", "cupy", "cuda.bindings", "cuda.pathfinder")


# Where NVIDIA's wheels put the runtime and cuBLAS, by CUDA's major version.
_FOLDERS = {13: ("cu13/lib", "cu13/lib"), 12: ("cuda_runtime/lib", "cublas/lib")}


def _load(machine: Machine, wheels: Path) -> None:
    for major, (runtime, blas) in _FOLDERS.items():
        if (real := wheels / runtime / f"libcudart.so.{major}").exists():
            from . import libcublas, libcudart

            libcudart.load(machine, real)
            libcublas.load(machine, wheels / blas)
            return


def load_on_import(machine: Machine) -> None:
    class Finder:
        looked = False

        def find_spec(self, name: str, path: object, target: object = None) -> None:
            if name not in _USERS or self.looked:
                return
            self.looked = True
            if (torch := PathFinder.find_spec("torch")) and torch.origin:
                _load(machine, Path(torch.origin).parents[1] / "nvidia")

    sys.meta_path.insert(0, Finder())
