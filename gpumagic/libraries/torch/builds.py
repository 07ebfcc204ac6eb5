"""Explains the errors of a PyTorch whose build does not suit the machine."""

import sys
from collections.abc import Callable


def is_loaded() -> bool:
    return "torch" in sys.modules


def for_the_cpu(
    gpu: str | None, commands: Callable[[], list[str]], in_a_shell: bool
) -> tuple[list[str], list[str]]:
    """Returns the facts and the fixes for a build without CUDA. `gpu` is the machine's first."""
    if gpu is None:
        return ["this PyTorch is built without CUDA, and this machine shows no GPU either"], []
    restart = ", and restart the Jupyter kernel" if in_a_shell else ""
    listed = "".join(f"\n    {each}" for each in commands())
    return (
        [f"this machine has a GPU ({gpu}), but this PyTorch is built without CUDA"],
        [f"install a build for CUDA{restart}:{listed}"],
    )


def without_an_image(built: list[str], capability: tuple[int, int], runs: bool) -> tuple[str, str]:
    """Returns the clause that follows a GPU's architecture, and the fix for a missing kernel."""
    if runs:
        variable = f"TORCH_CUDA_ARCH_LIST={capability[0]}.{capability[1]}"
        return ", and PyTorch has code for it", f"rebuild extensions with {variable}"
    return (
        f", but this PyTorch is built for {', '.join(built)}",
        "install a build of PyTorch that has this GPU's architecture",
    )


def is_from_shared_runtime(error: BaseException) -> bool:
    """Whether PyTorch has read the error from the CUDA runtime that it shares with extensions."""
    is_pytorchs = type(error) is RuntimeError or type(error).__module__.startswith("torch")
    return is_pytorchs and "Triton" not in str(error)
