"""`%gpu free`: releases the hidden holders and the caches, and no variable of the user's."""

from __future__ import annotations

import gc

from ..core.device import DeviceType
from ..faults import history, report
from ..memory import hidden, pools
from ..memory.holders import size_text
from . import pending


def _reserved() -> int:
    return sum(use.live + use.cached for use in pools.sample().values())


def free() -> str:
    """Returns what to tell the user."""
    if history.fatal() is not None and not report.probe().alive:
        return "CUDA is unusable after the fatal error. Only a restart gives its memory back."
    for each in pending.running():  # freeing would wait for them too, but take no Ctrl-C
        for stream, event in each.events:
            if stream.device.type is DeviceType.CUDA:
                event.wait()
    pending.retire()
    before, shell = _reserved(), hidden.current_shell()
    if shell is not None:
        hidden.drop_outputs(shell)
    had_traceback = hidden.drop_traceback(shell)
    gc.collect()
    pools.release()
    after = _reserved()
    text = f"{size_text(max(before - after, 0))} came back; this notebook holds {size_text(after)}."
    return f"{text} %debug has lost its frames." if had_traceback else text
