"""What the shell tells the layers beneath it. In a script, it all stays empty."""

from __future__ import annotations

import threading
from typing import Any


class _Running(threading.local):
    """Per thread, since subshells run cells side by side."""

    cell: int | None = None


running = _Running()
namespace: dict[str, Any] = {}


def worker() -> str | None:
    """The last line of a worker's message stacks, such as `on host node3, rank 2`."""
    import socket

    from ..core import errors, ranks

    try:
        rank = ranks.rank()
    except errors.UsageError:  # must not replace the failure that is being reported
        return f"on host {socket.gethostname()}"
    return None if rank is None else f"on host {socket.gethostname()}, rank {rank}"
