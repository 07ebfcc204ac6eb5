"""Loads the stand-in's libcudart and cuBLAS just before any library could load NVIDIA's."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from .model import Machine

_USERS = ("torch", "cupy", "cuda.bindings", "cuda.pathfinder")


def load_on_import(machine: Machine) -> None:
    class Finder:
        looked = False

        def find_spec(self, name: str, path: object, target: object = None) -> None:
            if name not in _USERS or self.looked:
                return
            self.looked = True
            if (torch := PathFinder.find_spec("torch")) and torch.origin:
                real = Path(torch.origin).parents[1] / "nvidia/cu13/lib/libcudart.so.13"
                if real.exists():
                    from . import libcublas, libcudart

                    libcudart.load(machine, real)
                    libcublas.load(machine, real.parent)

    sys.meta_path.insert(0, Finder())
