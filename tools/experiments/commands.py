"""The project's own commands, run on the GPU: the doctor, notebooks, tests and benchmarks."""

import re
import sys
from collections.abc import Iterator

from . import settings
from .markdown import block
from .processes import Outcome, SkipError, require, run, side_by_side
from .settings import ROOT, some

# Most important first. Each is looked for anywhere under tests/.
TEST_FILES = [
    "test_watching_torch.py",
    "test_bad_values_torch.py",
    "test_check_torch.py",
    "test_unwatched_torch.py",
    "test_blame.py",
    "test_stacks.py",
    "test_screens.py",
    "test_unchanged.py",
    "test_scripts.py",
    "test_verbose_asserts.py",
    "test_index_rules_torch.py",
    "test_everyday_torch.py",
    "test_direct_calls.py",
    "test_cuda_cells.py",
    "test_cuda.py",
    "test_torch.py",
    "test_launch_checks.py",
    "test_async.py",
    "test_isolate_gpu.py",
    "test_numba.py",
    "test_jax.py",
    "test_memory.py",
    "test_collectives.py",
]
# Those with rows that are measured on a GPU.
BENCHMARKS = ["gpu", "wait", "guards"]


def _python(*arguments: str, seconds: float) -> Outcome:
    return run([sys.executable, *arguments], seconds, folder=ROOT)


def _entry(title: str, outcome: Outcome, most: int = 60) -> str:
    return outcome.judge(
        f"`{title}` {outcome.problem or 'passed'}:\n{block(outcome.printed, most)}"
    )


def doctor() -> Iterator[str]:
    """What does the doctor find, and does its check pass?"""
    outcome = _python("-m", "gpumagic", "doctor", "--check", seconds=40)
    yield _entry("gpumagic doctor --check", outcome, most=100)


def notebooks() -> Iterator[str]:
    """Does each notebook run in a real kernel, and fail only where it is meant to?"""
    require("nbclient", "ipykernel", "anywidget", "cupy", "cuda.bindings")
    paths = sorted(ROOT.glob("notebooks/*.ipynb"), key=lambda p: (p.stem != "quickstart", p))
    for path, outcome in side_by_side(
        lambda path: _python("tools/run_notebook.py", str(path), seconds=50), some(paths)
    ):
        if not outcome.failed and "meant to fail, but it did not" in outcome.printed:
            outcome.problem, outcome.failed = "has a cell that should have failed", True
        yield _entry(path.name, outcome, most=150)


def _pytest(name: str) -> Outcome:
    if not (paths := sorted(map(str, (ROOT / "tests").rglob(name)))):
        return Outcome("failed: there is no such file", True, "")
    options = "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider"
    outcome = _python("-m", "pytest", *options, *paths, seconds=160)
    lacking = re.search(r"No module named '(?!gpumagic)(\w+)", outcome.printed)
    if lacking and "during collection" in outcome.printed:
        outcome.problem, outcome.failed = f"was skipped, as this Python lacks {lacking[1]}", False
    return outcome


def tests() -> Iterator[str]:
    """Do the most important tests pass with `--gpu`?

    Several files run at once, and share the GPU.
    """
    yield from run_tests(TEST_FILES)


def extensions() -> Iterator[str]:
    """Are the launches of a C++ extension redirected and checked?

    The tests also show whether the driver takes the runtime's kernel handles and its launch
    configuration, and whether it finds the variables in the runtime's module.
    """
    require("torch")
    yield from run_tests(["test_extensions_torch.py"])


def run_tests(files: list[str]) -> Iterator[str]:
    require("pytest", "pytest_timeout", "hypothesis")
    for name, outcome in side_by_side(_pytest, some(files)):
        yield _entry(name, outcome)


def benchmarks() -> Iterator[str]:
    """What do the benchmarks that need a GPU measure?"""
    require("IPython", "cupy", "cuda.bindings")
    if settings.current().machine.testbed:
        raise SkipError("they would take the simulator's times for a real GPU's")
    for name in some(BENCHMARKS):
        outcome = _python("benchmarks/run.py", name, seconds=40)
        yield _entry(f"benchmarks/run.py {name}", outcome)
