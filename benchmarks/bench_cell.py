"""What a guard adds to a two-line cell, in process, where no messaging hides the cost."""

import contextlib
import io
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter

from comparison import Comparison
from IPython import InteractiveShell
from traitlets.config import Config

# Displaying a value costs both sides the same, which flatters the ratio.
BODIES = {"no value": "x = 1\ny = x + 1", "a value shown": "x = 1\nx + 1"}
ROUNDS, BATCH = 40, 25


def time_batch(shell: InteractiveShell, cell: str) -> list[float]:
    seconds = []
    for _ in range(BATCH):
        start = perf_counter()
        result = shell.run_cell(cell)
        seconds.append(perf_counter() - start)
        result.raise_error()
    return seconds


def time_variants(body: str) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as profile, contextlib.redirect_stdout(io.StringIO()):
        config = Config(HistoryManager={"enabled": False})
        shell = InteractiveShell.instance(config=config, ipython_dir=profile)
        for _ in range(ROUNDS):
            # The baselines run without the extension, so that it cannot slow them too.
            seconds["plain"] += time_batch(shell, body)
            seconds["time"] += time_batch(shell, f"%%time\n{body}")
            shell.run_line_magic("load_ext", "gpumagic")
            seconds["guarded"] += time_batch(shell, f"%%device cpu\n{body}")
            seconds["unguarded"] += time_batch(shell, body)
            shell.run_line_magic("unload_ext", "gpumagic")
    return seconds


def measure() -> Iterator[Comparison]:
    for kind, body in BODIES.items():
        seconds = time_variants(body)
        yield Comparison(
            f"%%device cpu, {kind}", seconds["guarded"], "%%time", seconds["time"], "at most 1.5x"
        )
        yield Comparison(
            f"unguarded cell, {kind}", seconds["unguarded"], "without gpumagic", seconds["plain"]
        )
