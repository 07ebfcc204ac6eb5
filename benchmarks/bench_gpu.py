"""One realistic GPU cell: plain, guarded, traced, stepped, and under CUDA_LAUNCH_BLOCKING=1.

It needs a real GPU and CuPy. Each variant runs in a child, since the driver reads
CUDA_LAUNCH_BLOCKING only once.
"""

import os
from collections.abc import Iterator

from comparison import Comparison
from harness import NotMeasuredError, cell, has_gpu, in_child, interleaved, quiet_shell

SETUP = """\
%load_ext gpumagic
import cupy as cp
grid = cp.zeros((2048, 2048), cp.float32)
spare = cp.zeros_like(grid)
"""
# A heat equation: many launches of middling size, in a loop.
BODY = """\
grid[0, :] = 1
for _ in range(100):
    spare[1:-1, 1:-1] = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    grid[1:-1, 1:-1] = spare[1:-1, 1:-1] * 0.25
corner = grid[1, 1].get()
"""
HEADERS = {
    "plain": "",
    "guarded": "%%device 0 --stream s\n",
    "--trace": "%%device 0 --stream s --trace\n",
    "--step": "%%device 0 --stream s --step\n",
}
ROUNDS = 15


def time_cells(names: list[str]) -> dict[str, list[float]]:
    with quiet_shell() as shell:
        cell(shell, SETUP)()
        return interleaved({name: cell(shell, HEADERS[name] + BODY) for name in names}, ROUNDS)


def measure() -> Iterator[Comparison]:
    if not has_gpu():
        raise NotMeasuredError("there is no real GPU with CuPy here")
    seconds = in_child(time_cells, list(HEADERS), env=os.environ | {"CUDA_LAUNCH_BLOCKING": "0"})
    blocking = in_child(time_cells, ["plain"], env=os.environ | {"CUDA_LAUNCH_BLOCKING": "1"})
    seconds["CUDA_LAUNCH_BLOCKING=1"] = blocking["plain"]
    plain = seconds.pop("plain")
    for name, times in seconds.items():
        goal = "at most 1.02x" if name == "guarded" else ""
        yield Comparison(f"GPU cell, {name}", times, "a plain one", plain, goal)
