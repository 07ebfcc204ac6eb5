"""Run Python on simulated GPUs, which are the tests' stand-in driver, and say so."""

import argparse
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import stand_in
from stand_in import demo

WIDTH = 78
MOST_GPUS = 8


def announce() -> None:
    print("", "=" * WIDTH, textwrap.fill(demo.NOTICE, WIDTH), "=" * WIDTH, sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    counts = range(1, MOST_GPUS + 1)
    parser.add_argument("gpus", type=int, choices=counts, metavar="N", help="how many GPUs")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
    options = parser.parse_args()
    try:
        # A child that failed at this would carry on without the GPUs.
        stand_in.install(options.gpus)
    except stand_in.UnavailableError as error:
        sys.exit(f"Simulated GPUs need Linux, a C compiler and Python's headers: {error}")
    announce()
    child = subprocess.Popen(
        [sys.executable, *options.arguments], env=demo.environment(options.gpus)
    )
    # Ctrl-C reaches the child too, and JupyterLab asks before it ends.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    status = child.wait()
    announce()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
