"""What the extension adds to a two-line cell, with a guard and without."""

from collections import defaultdict
from collections.abc import Iterator

from comparison import Comparison
from harness import cell, in_child, interleaved, quiet_shell

# Displaying a value costs both sides the same, which flatters the ratio.
BODIES = {"no value": "x = 1\ny = x + 1", "a value shown": "x = 1\nx + 1"}
ROUNDS, BATCH = 150, 6


def time_variants(body: str) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    with quiet_shell() as shell:

        def add(name: str, text: str) -> None:
            seconds[name] += interleaved({name: cell(shell, text)}, BATCH)[name]

        for _ in range(ROUNDS):
            # The baselines run without the extension, so that it cannot slow them too.
            add("time", f"%%time\n{body}")
            add("plain", body)
            shell.run_line_magic("load_ext", "gpumagic")
            add("guarded", f"%%device cpu\n{body}")
            add("unguarded", body)
            shell.run_line_magic("unload_ext", "gpumagic")
    return seconds


def measure() -> Iterator[Comparison]:
    for kind, body in BODIES.items():
        seconds = in_child(time_variants, body)
        guarded, unguarded = f"%%device cpu, {kind}", f"Plain cell, {kind}"
        yield Comparison(guarded, seconds["guarded"], "%%time", seconds["time"], "at most 1.25x")
        yield Comparison(
            unguarded, seconds["unguarded"], "no extension", seconds["plain"], "at most 50 µs more"
        )
