"""How the processor time of a guarded cell grows with its length."""

import gc
from collections.abc import Iterator
from time import process_time

from comparison import Comparison
from harness import cell, in_child, interleaved, quiet_shell

SHORT, LONG = 200, 2000
HEADERS = {"guarded": "%%device cpu\n", "plain": ""}
ROUNDS = 9


def time_lengths() -> dict[str, list[float]]:
    with quiet_shell() as shell:
        shell.run_line_magic("load_ext", "gpumagic")
        cells = {
            f"{kind} {length}": cell(shell, header + statements(length))
            for kind, header in HEADERS.items()
            for length in (SHORT, LONG)
        }
        gc.freeze()  # or a full collection charges the long cell for all that IPython has loaded
        return interleaved(cells, ROUNDS, process_time)


def statements(count: int) -> str:
    return "".join(f"x{number} = abs({number}) + 1\n" for number in range(count))


def measure() -> Iterator[Comparison]:
    seconds = in_child(time_lengths)
    for kind, name, goal in (
        ("guarded", "%%device cpu", f"linear, so about {LONG // SHORT}x"),
        ("plain", "Plain cell", ""),
    ):
        long, short = seconds[f"{kind} {LONG}"], seconds[f"{kind} {SHORT}"]
        yield Comparison(f"{name}, {LONG:,} statements", long, f"{SHORT} of them", short, goal)
