"""An engine's side of the cluster view: it answers on ipyparallel's control channel.

That channel has a thread of its own, so it answers during a cell, and the hub records none of it.
"""

import socket
import time
from typing import Any

from ..core import ranks
from ..core.errors import UsageError
from ..runtime import activity
from . import snapshot

REQUEST = "gpumagic_status_request"


def serve() -> None:
    """Starts answering. Runs on the engine's main thread, and starts no CUDA."""
    kernel = ranks.engine()
    activity.publish()
    if REQUEST in kernel.control_handlers:
        return
    try:
        rank = ranks.rank()
    except UsageError:
        rank = None

    def answer(stream: Any, identities: Any, request: Any) -> None:
        content: dict[str, Any] = {"status": "ok", "host": socket.gethostname(), "rank": rank}
        try:
            content |= {"reading": snapshot.take().to_dict(), "time": time.time()}
        except Exception as error:
            content = {"status": "error", "ename": type(error).__name__, "evalue": str(error)}
        kernel.session.send(stream, "gpumagic_status_reply", content, request, identities)

    kernel.shell.events.register("post_execute", activity.publish)
    kernel.control_handlers[REQUEST] = answer
