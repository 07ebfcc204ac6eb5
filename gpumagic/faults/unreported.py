"""Fatal faults that no call has raised. A query finds them, and a notice reports them."""

from ..core import bugs
from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import LaunchError
from ..core.health import health
from ..core.notices import say
from ..marks import stream_marks
from ..session import session
from . import explain, screen, survival


def query_gpus() -> None:
    """Records any new fatal fault, and leaves it in `health.unreported`. It waits for nothing."""
    with explain.lock:
        known, waiting = health.latest, health.take_unreported()
        health.is_in_doubt = False
        if known is not None:
            survival.probe()  # so that a GPU which that fault has reached since is no new fault
        cuda = backend_for(DeviceType.CUDA)
        for device in cuda.in_use():
            if device not in health.dead:
                explain.explain(cuda.dead(device))
        health.unreported = waiting if health.latest is known else health.latest


def look() -> None:
    """Queries the GPUs, if a mark has not arrived or a destructor has failed."""
    live = (each for each in stream_marks.all_marks() if each.device not in health.dead)
    is_due = any(each.device.type is DeviceType.CUDA and each.queued() for each in live)
    if is_due or health.is_in_doubt:
        with bugs.contained("a fault may have gone unreported"):
            query_gpus()


def report() -> None:
    """Prints the unreported fault at a cell's end. It is not raised: watching fails no cell."""
    if death := health.take_unreported():
        shown = screen.Screen(LaunchError.__name__, death.report, [])
        text = screen.render(shown, screen.style_of(session.shell))
        say(f"work on the GPU has failed, and no call has raised its error.\n{text}")
