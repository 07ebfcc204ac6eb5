"""What the shell tells the layers beneath it. In a script, it all stays empty."""

from __future__ import annotations

import threading
from typing import Any


class _Running(threading.local):
    """Per thread, since subshells run cells side by side."""

    cell: int | None = None


running = _Running()
namespace: dict[str, Any] = {}
