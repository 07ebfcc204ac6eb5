"""`%gpu simulate`: gives a running notebook simulated GPUs."""

import os

from .. import simulator
from ..backends.cuda import detect, nvml
from ..core.errors import UsageError

_DEFAULT_GPUS = 2


def simulate(count: str) -> str:
    """Installs the simulator, for this process and its children. Returns what to tell the user."""
    if count and not (count.isdecimal() and 1 <= int(count) <= simulator.MOST_GPUS):
        raise UsageError(f"Write %gpu simulate, or give it from 1 to {simulator.MOST_GPUS} GPUs.")
    if running := os.environ.get(simulator.GPUS):
        if count not in ("", running):
            raise UsageError(
                f"{running} GPUs are simulated already. To change that, restart first."
            )
        return simulator.notice(int(running))
    gpus = int(count or _DEFAULT_GPUS)
    try:
        simulator.require_tools()
        if library := simulator.loaded_library():
            raise UsageError(
                f"{library} is loaded already. Restart the kernel, and run %gpu simulate before "
                "you import any GPU library."
            )
        simulator.install(gpus)
    except simulator.UnavailableError as error:
        raise UsageError(f"Cannot simulate: {error}") from None
    simulator.pass_on(gpus)
    detect.forget()
    nvml.forget()
    return simulator.notice(gpus)
