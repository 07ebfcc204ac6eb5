"""Triton. It launches on PyTorch's current device and stream, so it needs no adapter."""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.device import Device
from ...session import session
from .. import error_text
from ..hook_points import Arguments, HookPoint, Keywords, Kind, Launch, Problem, Target, Watch
from ..library import Errors, Library, Mistake, Watching
from ..substitution import offered

_BEFORE_THE_VALUES = 4  # two records of metadata, and two hooks


def _running_trial() -> tuple[Any, Any] | None:
    """Returns the autotuner that is timing a configuration on this thread, with that one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "_bench" and module == "triton.runtime.autotuner":
            return frame.f_locals["self"], frame.f_locals["config"]
    return None


@dataclass
class _TritonLaunch(Launch):
    keywords: Keywords = field(default_factory=dict)
    needed_version = "Triton 3.5 or newer"

    def can_be_substituted(self) -> bool:
        return isinstance(vars(sys.modules["triton"].compiler.CompiledKernel).get("run"), property)

    def oddities(self, device: Device) -> list[Problem]:
        from . import arguments

        given = {each.name: each.default for each in self.kernel.params if each.has_default}
        given |= dict(zip(self.kernel.arg_names, self.values, strict=False))
        given |= {name: v for name, v in self.keywords.items() if name in self.kernel.arg_names}
        tensors = arguments.Arguments(given)
        return [*filter(None, [tensors.on_another_gpu(device.ordinal)]), *tensors.without_strides()]

    def is_a_trial(self) -> bool:
        return _running_trial() is not None

    def harm_of_trials(self, updated: Sequence[str]) -> Problem | None:
        if (trial := _running_trial()) is None:
            return None
        tuner, config = trial
        if config.pre_hook or tuner.user_defined_pre_hook:  # which may well put them back
            return None
        restored = {*tuner.reset_to_zero, *tuner.restore_value}
        if not (names := [name for name in updated if name not in restored]):
            return None
        return Problem(
            f"it updates {' and '.join(names)} in place, and each of the autotuner's trial runs "
            "repeats that. So the first result for each key can be wrong",
            f"Give triton.autotune restore_value={names}, or for a sum that starts at 0, "
            f"reset_to_zero={names}.",
        )


def _describe(args: Arguments, kwargs: Keywords) -> Launch:
    return _TritonLaunch(args[0].fn.__name__, args[0], args[1:], keywords=kwargs)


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

    def mistake(self, error: Any) -> Mistake | None:
        is_refusal = type(error) is ValueError and "cannot be accessed from Triton" in str(error)
        return Mistake.UNREACHABLE_ARRAY if is_refusal else None

    def unreachable_array(self, error: Any) -> Problem | None:
        from . import arguments

        for frame, _ in traceback.walk_tb(error.__traceback__):
            is_tritons = frame.f_globals.get("__name__") == "triton.runtime.jit"
            if is_tritons and "bound_args" in frame.f_locals:
                tensors = arguments.Arguments(frame.f_locals["bound_args"])
                return tensors.on_the_cpu() or tensors.on_another_gpu(frame.f_locals["device"])
        return None


class Triton(Library):
    """What is known about Triton."""

    name, module, packages = "Triton", "triton", ("triton",)
    tools = ("triton.KernelInterface",)

    watching = TritonWatching()
    errors = TritonErrors()
