"""The libraries that gpumagic knows."""

import functools

from .cupy import CuPy
from .extensions import Extensions
from .jax import Jax
from .library import Library, class_lineage
from .numba import Numba
from .numpy import NumPy
from .torch import PyTorch
from .triton import Triton

LIBRARIES: tuple[Library, ...] = (
    CuPy(),
    PyTorch(),
    Numba(),
    Triton(),
    Jax(),
    NumPy(),
    Extensions(),
)
CUDA_MODULES = [library.module for library in LIBRARIES if library.module != "numpy"]
_UNKNOWN = Library()


@functools.lru_cache(maxsize=1024)
def library_of(kind: type) -> Library:
    packages = {name.partition(".")[0] for name in class_lineage(kind)}
    return next((each for each in LIBRARIES if packages.intersection(each.packages)), _UNKNOWN)


def named(module: str) -> Library:
    return next(library for library in LIBRARIES if library.module == module)
