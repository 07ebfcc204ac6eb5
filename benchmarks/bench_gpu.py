"""One realistic GPU cell: plain, guarded, traced, stepped, and under CUDA_LAUNCH_BLOCKING=1.

It needs a real GPU and CuPy. Each variant runs in a child, since the driver reads
CUDA_LAUNCH_BLOCKING only once.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from time import perf_counter

from comparison import Comparison

import gpumagic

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
    from IPython import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_cell(SETUP).raise_error()
    seconds = defaultdict(list)
    for _ in range(ROUNDS + 1):
        for name in names:
            start = perf_counter()
            shell.run_cell(HEADERS[name] + BODY).raise_error()
            seconds[name].append(perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}  # the first round compiles


def in_child(names: list[str], blocking: str) -> dict[str, list[float]]:
    env = {**os.environ, "CUDA_LAUNCH_BLOCKING": blocking}
    printed = subprocess.check_output([sys.executable, __file__, *names], env=env, text=True)
    return json.loads(printed.splitlines()[-1])


def measure() -> Iterator[Comparison | str]:
    if not gpumagic.device_count() or not find_spec("cupy"):
        yield "GPU cell: not measured, as there is no GPU with CuPy here"
        return
    seconds = in_child(list(HEADERS), blocking="0")
    seconds["CUDA_LAUNCH_BLOCKING=1"] = in_child(["plain"], blocking="1")["plain"]
    plain = seconds.pop("plain")
    for name, times in seconds.items():
        target = "at most 1.02x" if name == "guarded" else ""
        yield Comparison(f"GPU cell, {name}", times, "plain", plain, target)


if __name__ == "__main__":
    print(json.dumps(time_cells(sys.argv[1:])))
