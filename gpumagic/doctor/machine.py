"""The driver, the GPUs, and the environment variables that CUDA reads."""

import os
import sys

from ..backends.cuda import detect, inventory, nvml, packages
from ..core.sizes import size_text
from .findings import Section

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_BLOCKING = "CUDA_LAUNCH_BLOCKING"
_SHOWN_IF_SET = ("NVIDIA_VISIBLE_DEVICES", _BLOCKING, "GPUMAGIC_FALLBACK")
_IN_THE_SHELL = "in the shell that starts Python or Jupyter:"
_FIRST_DRIVERS = {12: 525, 13: 580}


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, as major and minor."""
    number = detect.driver_cuda_version()
    return (number // 1000, number % 1000 // 10) if number else None


def newer_driver(major: int) -> str:
    first = _FIRST_DRIVERS.get(major)
    return f"NVIDIA driver {first} or later" if first else f"an NVIDIA driver for CUDA {major}"


def _setting_command(name: str, value: str = "") -> str:
    if sys.platform == "win32":
        return f"set {name}={value}"
    return f"export {name}={value}" if value else f"unset {name}"


def hardware() -> Section:
    section = Section("Driver and GPUs")
    if (cuda := driver_cuda()) is None:
        section.row("driver", "not found")
        _no_driver(section)
        return section
    section.row("driver", f"{nvml.driver_version() or 'n/a'}, runs CUDA up to {cuda[0]}.{cuda[1]}")
    if cuda[0] < min(_FIRST_DRIVERS):
        section.problem(
            f"the driver runs only CUDA {cuda[0]}.{cuda[1]}, and gpumagic needs CUDA 12.",
            f"install {newer_driver(12)}, and reboot. On Ubuntu:",
            "sudo ubuntu-drivers install",
        )
    _list_gpus(section)
    if not nvml.available():
        section.note(
            "NVML does not answer, so memory, utilization and temperature show as n/a.",
            "after a driver update, reboot. To see NVML's own message:",
            "nvidia-smi",
        )
    if not inventory.count() and not _hides_gpus():
        section.problem(
            "the driver finds no GPU.",
            "ask your scheduler or container for one. To see what the driver says:",
            "nvidia-smi",
        )
    return section


def _no_driver(section: Section) -> None:
    text = f"no NVIDIA driver was found: {detect.LIBRARY} does not load."
    fallback = _setting_command("GPUMAGIC_FALLBACK", "cpu")
    if packages.torch_cuda("hip"):
        text = "PyTorch is built for ROCm, but gpumagic does not support AMD GPUs."
        section.problem(
            text, "PyTorch itself is unaffected. To run %%device cells on the CPU:", fallback
        )
    elif sys.platform == "darwin":
        section.problem(text, "macOS has none. To run GPU cells on the CPU:", fallback)
    elif sys.platform == "win32":
        section.problem(text, "install it and reboot, or run GPU cells on the CPU:", fallback)
    else:
        section.problem(
            text,
            "take the line that fits. Under WSL, install the driver in Windows.",
            "sudo ubuntu-drivers install     # on Ubuntu; then reboot",
            "docker run --gpus all IMAGE     # for a container",
            "gpumagic simulate jupyter lab    # with no GPU: simulate some",
            f"{fallback}    # or run GPU cells on the CPU",
        )


def _list_gpus(section: Section) -> None:
    inventory.refresh()
    gpus = inventory.gpus()
    for gpu in gpus:
        label = f"cuda:{gpu.ordinal}"
        if gpu.ordinal is None and gpu.card is not None:
            label = f"NVML index {gpu.card.index}"
        section.row(label, _describe(gpu.name, gpu.uuid, gpu.card))
    shown = {gpu.card.index for gpu in gpus if gpu.card}
    for card in nvml.cards():
        if card.index not in shown:
            section.row("hidden", _describe(card.name, card.uuid, card))
    unsettled = any(gpu.ordinal is None for gpu in gpus)
    order = " (it gives them their ordinals when it starts)" if unsettled else ""
    section.row("visible to CUDA", f"{inventory.count()}{order}")


def _describe(name: str | None, uuid: str | None, card: nvml.Card | None) -> str:
    reading = nvml.read(card) if card else nvml.Reading()
    memory = "memory n/a"
    if reading.memory_total and reading.memory_free is not None:
        memory = f"{size_text(reading.memory_free, of=reading.memory_total)} free"
    return f"{name or 'n/a'}, {memory}, {uuid[:12] if uuid else 'UUID n/a'}"


def _hides_gpus() -> bool:
    """Whether CUDA_VISIBLE_DEVICES may be the reason for a missing GPU."""
    return _VISIBLE in os.environ and (bool(nvml.cards()) or not nvml.available())


def settings() -> Section:
    section = Section("Settings")
    for name in (_VISIBLE, "CUDA_DEVICE_ORDER", *filter(os.environ.__contains__, _SHOWN_IF_SET)):
        section.row(name, repr(os.environ[name]) if name in os.environ else "not set")
    if driver_cuda() and _hides_gpus():
        _check_visible(section, os.environ[_VISIBLE])
    if os.environ.get(_BLOCKING, "").strip() not in ("", "0"):
        section.problem(
            f"{_BLOCKING} is on, so each launch waits and no streams overlap. "
            "--step does that for one cell.",
            _IN_THE_SHELL,
            _setting_command(_BLOCKING),
        )
    return section


def _check_visible(section: Section, setting: str) -> None:
    words = [word.strip() for word in setting.rstrip(", ").split(",")]
    count = inventory.count()
    late = " It has no effect if it was set after CUDA started." if detect.cuda_started() else ""
    if not count:
        repeats = " It names one twice." if len(set(words)) < len(words) else ""
        section.problem(
            f"{_VISIBLE}={setting!r} hides every GPU.{repeats}",
            f"if a scheduler set it, ask that for a GPU. Otherwise, {_IN_THE_SHELL}",
            _setting_command(_VISIBLE),
        )
    elif count < len(words):
        kept = words[:count]
        # CUDA ignores what follows an entry's number, but a shell would not.
        plain = all(word.replace("-", "").isalnum() for word in kept)
        section.problem(
            f"{_VISIBLE} ends early, at {words[count]!r}: CUDA sees {count} of its "
            f"{len(words)} entries.{late}",
            f"list only GPUs that exist, all by index or all by UUID, {_IN_THE_SHELL}",
            _setting_command(_VISIBLE, ",".join(kept) if plain else ""),
        )
