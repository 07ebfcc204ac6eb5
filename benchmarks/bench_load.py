"""What `%load_ext gpumagic` costs in a new process, against starting IPython there."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from comparison import Comparison

ROUNDS = 9
CHILD = """
from time import perf_counter
start = perf_counter()
from IPython import InteractiveShell
shell = InteractiveShell.instance()
ready = perf_counter()
shell.run_line_magic("load_ext", "gpumagic")
print([ready - start, perf_counter() - ready])
"""


def measure() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as profile:
        env = {**os.environ, "IPYTHONDIR": profile}
        # An installed package has its bytecode, so the first run writes it and is not counted.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-c", CHILD]
        runs = [json.loads(subprocess.check_output(command, env=env)) for _ in range(1 + ROUNDS)]
    starts, loads = zip(*runs[1:], strict=True)
    yield Comparison("%load_ext gpumagic", loads, "IPython's start", starts, "under 30 ms")
