"""How late the wait at a cell's end returns, and how much of a core it uses."""

from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from time import perf_counter, process_time

from comparison import Comparison
from harness import NotMeasuredError, has_gpu, in_child, simulator_environment

import gpumagic

# By a kernel's length in milliseconds.
ROUNDS = {1: 200, 20: 40, 500: 5}
GOAL = "at most 2% or 0.2 ms later, without spinning a core on long work"


def time_waits() -> dict[str, list[float]]:
    """From the launch to the return of the wait. A cell and a block share that wait."""
    import cupy

    import sample_kernels as kernels
    from gpumagic.runtime.scope import open_scopes

    seconds = defaultdict(list)
    with gpumagic.device(0, stream="s"):
        waits = {"guard": open_scopes()[-1].wait, "bare": cupy.cuda.Device().synchronize}
        for length, rounds in ROUNDS.items():
            kernel = kernels.spin(length)
            kernels.run(kernel)  # compiles it
            waits["guard"]()
            for name, wait in list(waits.items()) * rounds:
                start, used = perf_counter(), process_time()
                kernels.run(kernel)
                wait()
                seconds[f"{name} {length}"].append(perf_counter() - start)
                seconds[f"{name} {length} busy"].append(process_time() - used)
    return seconds


def measure() -> Iterator[Comparison]:
    if not find_spec("cupy"):
        raise NotMeasuredError("CuPy is not installed")
    where = "on a real GPU" if has_gpu() else "simulator timing, not a GPU's"
    own_work = "" if has_gpu() else ", the simulator's own work included"
    seconds = in_child(time_waits, env=None if has_gpu() else simulator_environment(1))
    for length in ROUNDS:
        ours, bare = seconds[f"guard {length}"], seconds[f"bare {length}"]
        share = sum(seconds[f"guard {length} busy"]) / sum(ours)
        subject = f"{length} ms kernel ({where})"
        note = f"{share:.0%} of a core{own_work}"
        yield Comparison(subject, ours, "a bare synchronize", bare, GOAL, note)
