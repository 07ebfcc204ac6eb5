"""What the benchmarks share: a shell, interleaved timing, and children with or without a GPU."""

import contextlib
import functools
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

from IPython import InteractiveShell
from traitlets.config import Config

import gpumagic

# For the simulator, and the tests' kernels.
TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path += [str(TESTS), str(TESTS / "support")]


class NotMeasuredError(Exception):
    """This machine lacks something that a benchmark needs."""


@contextlib.contextmanager
def quiet_shell() -> Iterator[InteractiveShell]:
    """It is in this process, where no messaging hides a cost."""
    with tempfile.TemporaryDirectory() as profile, contextlib.redirect_stdout(io.StringIO()):
        config = Config(HistoryManager={"enabled": False})
        yield InteractiveShell.instance(config=config, ipython_dir=profile)


def cell(shell: InteractiveShell, text: str) -> Callable[[], None]:
    return lambda: shell.run_cell(text).raise_error()


def timed(call: Callable[[], object], clock: Callable[[], float] = perf_counter) -> float:
    start = clock()
    call()
    return clock() - start


def interleaved(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = perf_counter,
) -> dict[str, list[float]]:
    """Takes turns, so that other load slows all alike. A first round warms up, uncounted."""
    turns = [{name: timed(call, clock) for name, call in calls.items()} for _ in range(rounds + 1)]
    return {name: [turn[name] for turn in turns[1:]] for name in calls}


@functools.cache
def has_gpu() -> bool:
    return bool(gpumagic.device_count() and find_spec("cupy"))


def simulator_environment(gpus: int) -> dict[str, str]:
    import testbed

    try:
        testbed.native.build("libprobe.so", "#include <Python.h>")
    except testbed.UnavailableError as error:
        raise NotMeasuredError(error) from error
    return testbed.environment(gpus)


def in_child(function: Callable[..., Any], *args: Any, env: dict[str, str] | None = None) -> Any:
    """Calls a benchmark's function in a new process. Arguments and result are plain data."""
    program = (
        f"import json, {function.__module__} as benchmark\n"
        f"print(json.dumps(benchmark.{function.__name__}(*{args!r})))"
    )
    command = [sys.executable, "-c", program]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent, env=env, text=True)
    return json.loads(printed.splitlines()[-1])
