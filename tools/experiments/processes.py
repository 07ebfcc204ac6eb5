"""Runs trials and commands in child processes, each with a time limit.

They stay in their part's process group, so ending that ends them all.
"""

import contextlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from . import markdown, settings

T = TypeVar("T")
U = TypeVar("U")
Experiment = Callable[..., Iterator[Any]]

SKIPPED = 77
_MOST_AT_ONCE = 8
_MOST_LOGGED = 100_000

# Set when the part's time is up. Its running children are interrupted, and no more are started.
out_of_time = threading.Event()


class SkipError(Exception):
    """This machine lacks something that a part or a trial needs."""


@dataclass
class Outcome:
    """How a child ended. `problem` is empty if it got to its end, and a skip is not `failed`."""

    problem: str
    failed: bool
    printed: str
    status: int | None = None
    values: list[Any] = field(default_factory=list)

    def judge(self, text: str) -> str:
        """The text, which fails the part if this child failed."""
        return markdown.Failure(text) if self.failed else text

    def row(self, *labels: object) -> str:
        """A table's row: the labels, what the trial yielded, and why it stopped if it did."""
        return self.judge(markdown.row(*labels, *self.values, *filter(None, [self.problem])))


def require(*modules: str) -> None:
    def found(module: str) -> bool:
        try:
            return importlib.util.find_spec(module) is not None
        except ModuleNotFoundError:
            return False

    if missing := [module for module in modules if not found(module)]:
        raise SkipError(f"this Python lacks {', '.join(missing)}")


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def ending(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal: {signal.strsignal(-status)}"


def command_line(kind: str, function: Experiment, *args: object) -> list[str]:
    place = function.__module__, function.__name__
    return [sys.executable, "-m", "experiments", kind, *place, json.dumps(args)]


def _wait(child: subprocess.Popen[bytes], seconds: float) -> int | None:
    """The exit status, or None if the child had to be ended."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.wait(seconds)
    # An interrupt first, at which pytest reports what it has, and Python shows where it was.
    for number in (signal.SIGINT, signal.SIGKILL):
        child.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(3)
    return None


def run(
    command: Sequence[str],
    seconds: float,
    env: Mapping[str, str] | None = None,
    folder: Path | None = None,
    stdout: IO[bytes] | None = None,
) -> Outcome:
    """Runs a command, with `env` added to the environment."""
    if out_of_time.is_set():
        return Outcome("was not reached in time", True, "")
    # A pipe would stay open for as long as any grandchild lives.
    with tempfile.TemporaryFile() as log:
        try:
            child = subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
            )
        except OSError as error:
            return Outcome(f"failed: {describe(error)}", True, "")
        status = _wait(child, seconds)
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if printed and settings.inside_a_part():
        half = _MOST_LOGGED // 2
        kept = f"{printed[:half]}\n[...]\n{printed[-half:]}" if printed[2 * half :] else printed
        sys.stderr.write(f"\n$ {shlex.join(command)}\n{kept}")
    if status and out_of_time.is_set():
        return Outcome("was cut short by the time limit", True, printed)
    if status is None:
        return Outcome(f"timed out after {seconds:g} s", True, printed)
    return Outcome(f"failed with {ending(status)}" if status else "", bool(status), printed, status)


def fresh(
    trial: Experiment,
    *args: object,
    seconds: float = 30,
    env: Mapping[str, str] | None = None,
    folder: Path | None = None,
    under: Sequence[str] = (),
) -> Outcome:
    """Runs a trial in a new process, `under` a tool if given. What it yielded survives a crash."""
    with tempfile.TemporaryFile() as results:
        outcome = run([*under, *command_line("trial", trial, *args)], seconds, env, folder, results)
        results.seek(0)
        lines = results.read().decode(errors="replace").splitlines()
    for line in lines:
        if line.startswith('{"value": '):
            outcome.values.append(json.loads(line)["value"])
        elif line.startswith('{"problem": '):
            end = json.loads(line)
            outcome.problem, outcome.failed = end["problem"], end["failed"]
        else:
            outcome.printed += f"{line}\n"  # the tool's own output
    return outcome


def at_once() -> int:
    """Returns how many trials may share the GPU and the processor."""
    if settings.current().machine.exclusive:
        return 1
    return min(_MOST_AT_ONCE, max(2, len(os.sched_getaffinity(0)) // 2))


def side_by_side(function: Callable[[T], U], cases: Iterable[T]) -> Iterator[tuple[T, U]]:
    """Each case with its result, in order. Several share the GPU, so this is not for timings."""
    cases = list(cases)
    with ThreadPoolExecutor(at_once()) as pool:
        yield from zip(cases, pool.map(function, cases), strict=True)
