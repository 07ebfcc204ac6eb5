"""Run every bench_*.py beside this file, or those named: `python benchmarks/run.py load`.

A benchmark is a module whose `measure()` yields rows: `Comparison`s or text.
"""

import importlib
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from harness import NotMeasuredError


def main(chosen: list[str]) -> None:
    paths = sorted(Path(__file__).parent.glob("bench_*.py"))
    names = [path.stem.removeprefix("bench_") for path in paths]
    if unknown := set(chosen) - set(names):
        sys.exit(f"No benchmark {', '.join(sorted(unknown))}. Choose from {', '.join(names)}.")
    print(
        f"Python {platform.python_version()}, IPython {version('ipython')}, "
        f"{platform.system()} {platform.machine()}. Medians of interleaved runs."
    )
    for name in chosen or names:
        benchmark = importlib.import_module(f"bench_{name}")
        print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}")
        try:
            for row in benchmark.measure():
                print(f"  {row}", flush=True)
        except NotMeasuredError as reason:
            print(f"  Not measured: {reason}.")


if __name__ == "__main__":
    main(sys.argv[1:])
