"""Seams: the places in a library where its launches can be watched."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..core.notices import say_once

# A call's name, its GPU (None for the current one), its stream's handle, and that stream's object.
Target = tuple[str, int | None, int, object]


class Launch(NamedTuple):
    """A kernel's launch, as its checks see it."""

    name: str
    values: Sequence[Any]
    names: Callable[[], Sequence[str]] = tuple  # of its parameters, as far as they are known
    sizes: tuple[Any, Any, Any] | None = None  # its grid, block and dynamic shared memory
    limits: Callable[[], dict[str, int]] = dict  # by CUfunction_attribute, if the library has them
    raw: Any = None  # a CuPy RawKernel, whose arguments no library checks


class Operands(NamedTuple):
    """A call of a PyTorch operation, as its checks see it."""

    operation: str  # in the dispatcher
    name: str  # that users know
    arguments: dict[str, Any]


class Seam(NamedTuple):
    """What the watcher must know about one function. Each gets the call's arguments."""

    locate: Callable[[tuple[Any, ...], dict[str, Any]], Target | None]  # None lets it pass
    packages: tuple[str, ...]  # those whose frames are left out of its stacks
    bounds: Callable[[tuple[Any, ...]], str] | None = None  # None for a kernel
    describe: Callable[[tuple[Any, ...], dict[str, Any]], Launch | Operands | None] | None = None


# Wraps a function, so that its calls are watched.
Watch = Callable[[Callable[..., Any], Seam], Callable[..., Any]]


def attempt(library: str, intercept: Callable[[], object]) -> None:
    """A version that lacks a seam must not fail the user's import, nor the start of CUDA."""
    try:
        intercept()
    except Exception as error:
        say_once(
            ("unwatched", library),
            f"this version of {library} cannot be watched ({type(error).__name__}: {error}). "
            "Reports will not name its calls, unless they go through gpumagic.launch().",
        )
