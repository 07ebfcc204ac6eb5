"""`%gpu free`: the release of what IPython and the caches hold, and of no variable."""

import gc

from ..core.device import DeviceType
from ..core.health import health
from ..core.sizes import size_text
from ..faults import survival
from ..memory import kept_by_ipython, pools, whole_gpu
from . import pending

_WORTH_SAYING = 1 << 20  # bytes


def _live_and_reserved() -> tuple[int, int]:
    uses = pools.sample().values()
    return sum(use.live for use in uses), sum(use.live + use.cached for use in uses)


def free() -> str:
    """Releases the GPU memory that IPython and the caches hold. Returns what to tell the user."""
    if health.latest is not None and not survival.probe().alive:
        return "CUDA is unusable after the fatal error. Only a restart gives its memory back."
    for each in pending.running():  # freeing would wait for them too, but take no Ctrl-C
        for stream, event in each.events:
            if stream.device.type is DeviceType.CUDA:
                event.wait()
    pending.retire()
    live_before, before = _live_and_reserved()
    shell = kept_by_ipython.current_shell()
    if shell is not None:
        kept_by_ipython.drop_outputs(shell)
    had_traceback = kept_by_ipython.drop_traceback(shell)
    gc.collect()
    pools.release()
    live_after, after = _live_and_reserved()
    text = f"{size_text(max(before - after, 0))} came back; this notebook holds {size_text(after)}."
    if (pinned := (live_before - live_after) - (before - after)) >= _WORTH_SAYING:
        text += f" {size_text(pinned)} more can be reused, but shares a block with arrays in use."
    whole = sum(account.own or 0 for account in whole_gpu.accounts().values())
    if whole > after:
        text += f" With its contexts and other libraries, this process holds {size_text(whole)}."
    if whole_gpu.jax_preallocates():
        text += f" {whole_gpu.JAX_SWITCH}."
    return f"{text} %debug has lost its frames." if had_traceback else text
