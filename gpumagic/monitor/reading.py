"""`status()`: a fresh snapshot, with a cluster's engines if they are asked for."""

import dataclasses
from typing import Any

from ..faults import unreported
from ..runtime import activity
from .cluster import watcher_of
from .snapshot import Status, take


def status(cluster: Any = None) -> Status:
    """This thread's device, the GPUs, the streams and the last error. Starts no CUDA.

    With an ipyparallel client as `cluster`, the same for each of its engines.
    """
    unreported.query_gpus()
    activity.publish()
    if cluster is None:
        return take()
    return dataclasses.replace(take(), engines=watcher_of(cluster).read())
