"""What an error has left: the GPUs that are dead or alive, and the variables that are lost."""

from collections.abc import Iterable
from typing import NamedTuple

from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.health import health
from ..libraries.registry import LIBRARIES
from ..marks import stream_marks
from ..memory import walk
from ..session import session

_MOST_LOST_NAMES = 12


class Gpus(NamedTuple):
    """The GPUs that have a context."""

    dead: dict[Device, int | None]  # with their error's code
    alive: list[Device]

    def newly_dead(self) -> list[Device]:
        """Returns the dead GPUs that no report accounts for."""
        return [device for device in self.dead if device not in health.dead]


def probe() -> Gpus:
    """Queries each GPU in use. One that has only inherited the last fault is added to that."""
    cuda = backend_for(DeviceType.CUDA)
    errors = {device: cuda.dead(device) for device in cuda.in_use()}
    dead = {device: error.code for device, error in errors.items() if error}
    for device, code in dead.items():
        if _inherited(device, code):
            health.add_born_dead(device)
    return Gpus(dead, [device for device in errors if device not in dead])


def _inherited(device: Device, code: int | None) -> bool:
    """Whether a newly dead GPU only has the earlier fault's error, and has never worked."""
    if health.latest is None or health.latest.report.code != code or device in health.dead:
        return False
    marked = any(each.device == device and each.any_arrived() for each in stream_marks.all_marks())
    return not (marked or backend_for(DeviceType.CUDA).has_answered(device))


def _listed(devices: Iterable[Device]) -> str:
    return ", ".join(map(str, devices))


def unusable(gpus: Gpus) -> str:
    until = "the Jupyter kernel restarts" if session.namespace else "it restarts"
    if not gpus.alive:
        return f"CUDA is unusable in this process until {until}."
    return (
        f"CUDA is unusable on {_listed(gpus.dead)} until {until}, "
        f"but still answers on {_listed(gpus.alive)}."
    )


def losses(gpus: Gpus) -> str:
    """Says what a fatal fault has cost."""
    sentences = [unusable(gpus)]
    alive = {device.ordinal for device in gpus.alive}
    if lost := walk.names_holding_gpu_data(session.namespace, but_on=alive):
        names = ", ".join(lost[:_MOST_LOST_NAMES])
        if lost[_MOST_LOST_NAMES:]:
            names += f" and {len(lost) - _MOST_LOST_NAMES} more"
        sentences.append(f"Lost with it: {names}.")
    sentences += filter(None, (each.errors.danger_after_a_fault() for each in LIBRARIES))
    return " ".join(sentences)


def still_usable(gpus: Gpus) -> str:
    if gpus.dead:
        return f"CUDA is still usable on {_listed(gpus.alive)}."
    return "no restart is needed."
