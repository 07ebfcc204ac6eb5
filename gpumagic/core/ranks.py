"""Whether this process is one of its host's workers, and which one."""

import errno
import hashlib
import itertools
import os
import socket
import sys
import tempfile
import threading
from typing import Any

from .errors import UsageError

# Innermost launcher first: torchrun runs under mpirun, and both inherit Slurm's value.
VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)

_lock = threading.Lock()
_rank: int | None = None
in_a_script = False  # whose children, unlike a notebook's, share one screen with it


def engine() -> Any:
    """This process's kernel if it is an ipyparallel engine, or None. Imports nothing."""
    kernels = sys.modules.get("ipyparallel.engine.kernel")
    if kernels is None:
        return None
    kernel = getattr(sys.modules["IPython"].get_ipython(), "kernel", None)
    return kernel if isinstance(kernel, kernels.IPythonParallelKernel) else None


def rank() -> int | None:
    """Returns this worker's rank on its host, or None for no worker. Once found, it stays."""
    global _rank
    with _lock:
        if _rank is None:
            kernel = engine()
            # Engines may all have inherited one launcher's variables, so they ignore them.
            _rank = _from_launcher() if kernel is None else _claim_slot(kernel)
        return _rank


def _from_launcher() -> int | None:
    for name in VARIABLES:
        if value := os.environ.get(name, "").strip():
            if not value.isdecimal():
                raise UsageError(f"{name} is {value!r}. Set it to a whole number from 0 up.")
            return int(value)
    return None


def _claim_slot(kernel: Any) -> int:
    """Locks the first free byte of a file that this host's engines of one cluster share.

    The file stays open, so the system frees the slot when the process ends, however it ends.
    """
    cluster = (kernel.session.key, getattr(kernel.parent, "curve_serverkey", None))
    name = hashlib.sha256(repr((socket.gethostname(), cluster)).encode()).hexdigest()[:24]
    path = os.path.join(tempfile.gettempdir(), f"gpumagic-ranks-{name}")
    try:
        file = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)
        try:
            return next(slot for slot in itertools.count() if _try_lock(file, slot))
        except OSError:
            os.close(file)
            raise
    except OSError as error:
        raise UsageError(
            f"This engine cannot lock {path} to find its rank ({error.strerror}). "
            "Start the engines with TMPDIR set to a folder on a local disk."
        ) from None


def _try_lock(file: int, slot: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            os.lseek(file, slot, os.SEEK_SET)
            msvcrt.locking(file, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock's, this lock does not live on in a dead engine's forked children.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return False
    return True


def host_and_rank() -> str | None:
    """The last line of a worker's message stacks, such as `on host node3, rank 2`."""
    try:
        own = rank()
    except UsageError:
        return f"on host {socket.gethostname()}"
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized() and engine() is None:
        own = group.get_rank()
    if own is not None:
        return f"on host {socket.gethostname()}, rank {own}"
    processes = sys.modules.get("multiprocessing")
    is_child = in_a_script and processes is not None and processes.parent_process() is not None
    return f'in process "{processes.current_process().name}"' if processes and is_child else None
