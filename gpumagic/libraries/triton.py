"""Triton. It launches on PyTorch's current device and stream, so it needs no adapter."""

from typing import Any

from ..session import session
from . import error_text
from .library import Library
from .seams import Kind, Seam, Target, Watch


class Triton(Library):
    """What is known about Triton."""

    name, module, packages = "Triton", "triton", ("triton",)
    tools = ("triton.KernelInterface",)

    def intercept(self, module: Any, watch: Watch) -> None:
        """Wraps a kernel's `run`. A launch hook would cost Inductor its faster launcher."""
        driver, function = module.runtime.driver, module.runtime.JITFunction

        def locate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target | None:
            if kwargs.get("warmup"):
                return None
            index = driver.active.get_current_device()
            return args[0].fn.__name__, index, driver.active.get_current_stream(index), None

        seam = Seam(Kind.KERNEL, ("triton", "torch"), locate)
        session.replace(function, "run", watch(function.run, seam))

    def error_code(self, error: Any) -> int | None:
        own = str(error).startswith("Triton Error")
        return error_text.code_by_words(error, r"Triton Error \[CUDA\]: ") if own else None
