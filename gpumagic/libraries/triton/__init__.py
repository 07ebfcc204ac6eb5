"""Triton. It launches on PyTorch's current device and stream, so it needs no adapter."""

import sys
from typing import Any

from ...session import session
from .. import error_text
from ..hook_points import Arguments, HookPoint, Keywords, Kind, Launch, Target, Watch
from ..library import Errors, Library, Watching
from ..substitution import offered

_BEFORE_THE_VALUES = 4  # two records of metadata, and two hooks


class _TritonLaunch(Launch):
    needed_version = "Triton 3.5 or newer"

    def can_be_substituted(self) -> bool:
        return isinstance(vars(sys.modules["triton"].compiler.CompiledKernel).get("run"), property)


def _describe(args: Arguments, kwargs: Keywords) -> Launch:
    return _TritonLaunch(args[0].fn.__name__, args[0], ())


def _substitutable(run: Any) -> property:
    """Wraps the property that gives a compiled kernel's launcher."""

    def launcher(kernel: Any) -> Any:
        launch, offer = run.fget(kernel), offered.substitution
        # A hook may launch another kernel on the way.
        if offer is None or getattr(kernel.src, "fn", None) is not offer.launch.kernel:
            return launch

        def substituted(x: int, y: int, z: int, stream: int, function: int, *rest: Any) -> Any:
            from . import compiled_kernels

            instrumented = offer.choose(
                lambda: compiled_kernels.of_launch(kernel, (x, y, z), rest[_BEFORE_THE_VALUES:])
            )
            return launch(x, y, z, stream, instrumented or function, *rest)

        return substituted

    return property(launcher)


class TritonWatching(Watching):
    """How Triton's calls are watched and checked."""

    def intercept(self, module: Any, watch: Watch) -> None:
        """Wraps a kernel's `run`. A launch hook would cost Inductor its faster launcher."""
        driver, function = module.runtime.driver, module.runtime.JITFunction

        def locate(args: Arguments, kwargs: Keywords) -> Target | None:
            if kwargs.get("warmup"):
                return None
            index = driver.active.get_current_device()
            return args[0].fn.__name__, index, driver.active.get_current_stream(index), None

        point = HookPoint(Kind.KERNEL, ("triton", "torch"), locate, _describe)
        session.replace(function, "run", watch(function.run, point))
        compiled = module.compiler.CompiledKernel
        if isinstance(vars(compiled).get("run"), property):  # from Triton 3.5
            session.replace(compiled, "run", _substitutable(compiled.run))


class TritonErrors(Errors):
    """How Triton's errors are recognised."""

    def error_code(self, error: Any) -> int | None:
        own = str(error).startswith("Triton Error")
        return error_text.code_by_words(error, r"Triton Error \[CUDA\]: ") if own else None


class Triton(Library):
    """What is known about Triton."""

    name, module, packages = "Triton", "triton", ("triton",)
    tools = ("triton.KernelInterface",)

    watching = TritonWatching()
    errors = TritonErrors()
