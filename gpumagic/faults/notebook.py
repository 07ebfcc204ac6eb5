"""What the shell tells the layers beneath it. In a script, it all stays empty."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any


class _Running(threading.local):
    """Per thread, since subshells run cells side by side."""

    cell: int | None = None
    info: object = None  # IPython's description of it
    tree_is_due = False  # the next tree that IPython transforms is that cell's own


running = _Running()
namespace: dict[str, Any] = {}
isolated = False  # whether this process is the worker of --isolate


def host_and_rank() -> str | None:
    """The last line of a worker's message stacks, such as `on host node3, rank 2`."""
    import socket

    from ..core import errors, ranks

    try:
        rank = ranks.rank()
    except errors.UsageError:  # must not replace the failure that is being reported
        return f"on host {socket.gethostname()}"
    return None if rank is None else f"on host {socket.gethostname()}, rank {rank}"


def inside_a_cell() -> bool:
    """Whether a cell's code is on this thread's stack, as under %%time or a nested run_cell."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "run_code" and code.co_filename.endswith("interactiveshell.py"):
            return True
        frame = frame.f_back
    return False
