"""Which GPU is this worker process's own."""

from __future__ import annotations

from ..core import ranks
from ..core.errors import UsageError


def local_rank() -> int:
    """This process's position among its host's workers, from 0. It never changes."""
    rank = ranks.rank()
    if rank is None:
        raise UsageError(
            '"local" is a worker\'s own GPU, but this process is no ipyparallel engine, and no '
            "launcher (torchrun, srun, mpirun) gave it a rank. Put %%px above %%device local, "
            "set LOCAL_RANK, or name a GPU, as in %%device 0."
        )
    return rank
