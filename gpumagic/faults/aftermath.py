"""What an error has left of CUDA: the GPUs that are dead or alive, and the variables lost."""

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..marks import stream_marks
from ..memory import walk
from ..session import session
from . import history

_MOST_LOST_NAMES = 12
_EXCLUDED = re.compile(r"\s+(--trace|--async|--after[\s=]+\S+|#.*)")  # beside --step or --trace
_SAVING = "note: torch.save of a GPU tensor would fail now, and corrupt the file that it saves to"

# The GPUs that got a context after a fatal fault, and are taken to have died of that fault.
born_dead: set[Device] = set()


class Gpus(NamedTuple):
    """The GPUs that have a context."""

    dead: dict[Device, int | None]  # with their error's code
    alive: list[Device]


def probe() -> Gpus:
    """Asks each GPU in use whether it works. A recorded fault gets those that it has reached."""
    cuda = backend_for(DeviceType.CUDA)
    errors = {device: cuda.dead(device) for device in cuda.in_use()}
    dead = {device: error.code for device, error in errors.items() if error}
    for device, code in dead.items():
        if _inherited(device, code):
            born_dead.add(device)
            stream_marks.dead.add(device)
            history.extend_fatal(device)
    return Gpus(dead, [device for device in errors if device not in dead])


def _inherited(device: Device, code: int | None) -> bool:
    """Whether a newly dead GPU only has the earlier fault's error, and has never worked."""
    earlier = history.fatal()
    if earlier is None or earlier.code != code or device in stream_marks.dead:
        return False
    marked = any(each.device == device and each.any_arrived() for each in stream_marks.all_marks())
    return not (marked or backend_for(DeviceType.CUDA).has_answered(device))


def _listed(devices: Iterable[Device]) -> str:
    return ", ".join(map(str, devices))


def unusable(gpus: Gpus) -> str:
    until = "the Jupyter kernel restarts" if session.namespace else "it restarts"
    if not gpus.alive:
        return f"note: CUDA is unusable in this process until {until}."
    return (
        f"note: CUDA is unusable on {_listed(gpus.dead)} until {until}, "
        f"but still answers on {_listed(gpus.alive)}."
    )


def next_run(flag: str) -> str:
    """Returns the words for how to run with a flag from here, after a fatal fault."""
    if not session.namespace:
        return f"gpumagic run {flag}"
    if session.isolated:
        return flag
    if flag == "--check":  # the setting leaves the device alone, and holds under any header
        return "After the restart, %config GPUMagic.check = True"
    return f"After the restart, %device {flag}"


def for_cell(note: str, cell: int | None) -> str:
    """Moves an advised flag into the cell's header, which would win over a new `%device`."""
    if cell is None or session.isolated or (header := session.headers.get(cell)) is None:
        return note
    return note.replace("restart, %device --", f"restart, {_EXCLUDED.sub('', header).strip()} --")


def after_import() -> str:
    """Returns the words that a notebook needs before a call of gpumagic, if it lacks the name."""
    return "import gpumagic; " if session.namespace and "gpumagic" not in session.namespace else ""


def losses(gpus: Gpus) -> list[str]:
    """Returns the note on what a fatal fault has cost."""
    alive = {device.ordinal for device in gpus.alive}
    lost = walk.names_holding_gpu_data(session.namespace, but_on=alive)
    more = len(lost) - _MOST_LOST_NAMES
    names = ", ".join(lost[:_MOST_LOST_NAMES]) + (f" and {more} more" if more > 0 else "")
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    saving = [_SAVING] if cuda is not None and cuda.is_initialized() else []
    return [f"{unusable(gpus)} Lost with it: {names}" if lost else unusable(gpus), *saving]


def still_usable(gpus: Gpus) -> str:
    if gpus.dead:
        return f"note: CUDA is still usable on {_listed(gpus.alive)}."
    return "note: CUDA is still usable; no restart is needed."
