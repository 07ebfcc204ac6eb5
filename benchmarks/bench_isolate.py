"""What --isolate adds to a cell with small inputs, once its worker is warm."""

from collections.abc import Iterator

from comparison import Comparison
from harness import cell, in_child, interleaved, quiet_shell

SETUP = """\
%load_ext gpumagic
import numpy as np
values = np.arange(1000.0)
def doubled(array):
    return array * 2
"""
BODY = "values += 1\ntotal = doubled(values).sum()"
HEADERS = {"isolated": "%%device cpu --isolate", "guarded": "%%device cpu"}
ROUNDS = 50


def time_cells() -> dict[str, list[float]]:
    with quiet_shell() as shell:
        cell(shell, SETUP)()
        cells = {name: cell(shell, f"{header}\n{BODY}") for name, header in HEADERS.items()}
        return interleaved(cells, ROUNDS)


def measure() -> Iterator[Comparison]:
    seconds = in_child(time_cells)
    isolated, guarded = seconds["isolated"], seconds["guarded"]
    yield Comparison(
        HEADERS["isolated"], isolated, HEADERS["guarded"], guarded, "at most 50 ms more"
    )
