"""Which GPUs CUDA sees, or will see. NVML's list is joined to CUDA's by UUID."""

import os
import re
from dataclasses import dataclass

from ...core.device import Device, DeviceType
from . import detect, nvml


@dataclass(frozen=True)
class Gpu:
    """A GPU as CUDA sees it, with its card in NVML."""

    ordinal: int | None  # None until CUDA has started, unless the environment settles it
    uuid: str | None
    name: str | None
    card: nvml.Card | None


_started: tuple[Gpu, ...] | None = None


def refresh() -> None:
    """Takes CUDA's own list, if CUDA has started. Not for the panel's thread."""
    global _started
    if _started is None and detect.cuda_started():
        cards = {(card.uuid or "")[4:]: card for card in nvml.with_instances()}
        found = []
        for ordinal, (uuid, name) in enumerate(detect.started_gpus()):
            card = cards.get(uuid)
            found.append(Gpu(ordinal, card.uuid if card else f"GPU-{uuid}", name, card))
        _started = tuple(found) or None


def gpus() -> tuple[Gpu, ...]:
    """The visible GPUs as last known, or all that may be visible. Makes no CUDA call."""
    if _started is not None:
        return _started
    chosen, settled = _predict()
    if settled:
        return tuple(Gpu(i, card.uuid, card.name, card) for i, card in enumerate(chosen))
    return tuple(Gpu(None, card.uuid, card.name, card) for card in nvml.cards())


def count() -> int:
    """Returns the number of GPUs that CUDA sees, or will see. It starts no CUDA."""
    refresh()
    if _started is not None:
        return len(_started)
    if not nvml.available():
        return detect.count_in_child(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return len(_predict()[0])


def devices() -> list[Device]:
    """Returns a Device for each GPU that CUDA sees, or will see. It starts no CUDA."""
    return [Device(DeviceType.CUDA, index) for index in range(count())]


def name_of(ordinal: int) -> str | None:
    return next((gpu.name for gpu in gpus() if gpu.ordinal == ordinal), None)


def listing() -> str:
    """Lists the GPUs for a message, as in `cuda:0 (name), cuda:1 (name)`."""
    names = [name_of(ordinal) for ordinal in range(count())]
    return ", ".join(f"cuda:{i} ({name})" if name else f"cuda:{i}" for i, name in enumerate(names))


def _predict() -> tuple[list[nvml.Card], bool]:
    """What CUDA will make of the environment, and whether the cards are certain, or only the count.

    CUDA numbers GPUs fastest first unless told otherwise, and NVML cannot say which is fastest.
    """
    cards = nvml.cards()
    ordered = len(cards) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(cards), ordered
    words = [word.strip() for word in setting.split(",")]
    by_uuid = words[0].startswith(("GPU-", "MIG-"))
    chosen: list[nvml.Card] = []
    for word in words:
        if by_uuid:
            matches = [c for c in nvml.with_instances() if word and (c.uuid or "").startswith(word)]
        else:
            number = re.match(r"\+?\d+", word)
            matches = [card for card in cards if number and card.index == int(number[0])]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return [], True
        chosen += matches
    return chosen, by_uuid or ordered or not chosen


SIMULATED = "Simulated GPU"  # the name that the simulator gives its GPUs


def is_simulated() -> bool:
    return any(gpu.name == SIMULATED for gpu in gpus())
