"""tools/hardware.py, on the stand-in driver."""

import fcntl
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.unforked

TESTS = next(folder for folder in Path(__file__).parents if folder.name == "tests")
TOOLS = TESTS.parent / "tools"

# The tool with other parts. The hanging part's child holds a lock for as long as it lives.
UNRULY = '''
import fcntl, os, signal, sys, time
import hardware
from experiments import commands, processes, settings

def raises():
    """Raises."""
    yield "before the error"
    raise KeyError("on purpose")

def dies():
    yield "seen"
    os.kill(os.getpid(), signal.SIGKILL)

def crashes():
    """Its trial dies."""
    yield processes.fresh(dies).row("dying")
    yield "after the trial"

def holds():
    lock = open(settings.current().output / "lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    time.sleep(1000)
    yield

def hangs():
    """Hangs."""
    yield "before the hang"
    processes.fresh(holds, seconds=1000)

def lacks():
    """Lacks a package."""
    processes.require("no_such_package.inside")
    yield

def listed():
    """Looks for the files that the tests part runs."""
    for name in commands.TEST_FILES:
        yield f"{name}: {len(list((settings.ROOT / 'tests').rglob(name)))} found"

def main():
    parts = raises, crashes, hangs, lacks, listed
    limits = {hangs: float(os.environ["HANG_LIMIT"])}
    hardware.PARTS[:] = [hardware.Part(f.__name__, f, limits.get(f, 60)) for f in parts]
    hardware.main()
'''


@pytest.fixture
def env(machine, child_env):
    pytest.importorskip("cuda.bindings")
    return lambda gpus, **more: child_env(gpus=gpus, early=True, **more)


def run(output, *arguments, env, program=(TOOLS / "hardware.py",)):
    """The finished process, and its report's sections by name."""
    command = [sys.executable, *program, "--output", output, *arguments]
    done = subprocess.run(command, env=env, cwd=output.parent, capture_output=True, text=True)
    report = output / "report.md"
    opening, *rest = re.split(r"(?m)^## (.*)\n", report.read_text() if report.exists() else "")
    return done, {"opening": opening, **dict(zip(rest[::2], rest[1::2], strict=True))}


def run_unruly(output, *arguments, env, hang_limit):
    (output.parent / "unruly.py").write_text(UNRULY)
    settings = env(1, PYTHONPATH=f"{output.parent}{os.pathsep}{TOOLS}", HANG_LIMIT=str(hang_limit))
    return run(output, *arguments, env=settings, program=("-c", "import unruly; unruly.main()"))


def test_the_experiments_report_what_the_stand_in_does(env, tmp_path):
    pytest.importorskip("cupy")
    chosen = ["marks", "doctor", "follower", "sticky", "mark-cost", "loading", "streams"]
    chosen += ["accounting", "two-gpus", "core-dumps", "driver-log"]
    done, report = run(tmp_path / "out", "--quick", *chosen, env=env(2))
    assert done.returncode == 0, report
    assert list(report) == ["opening", *chosen, "Summary"]
    first_line = report["opening"].splitlines()[0]
    assert "stand-in driver" in first_line
    assert "no hardware result" in first_line
    assert "| GPUs | Stand-in GPU, Stand-in GPU |" in report["opening"]
    assert re.search(r"\| Driver \| \d+\.[\d.]+, for CUDA \d+", report["opening"])
    assert re.search(r"\| cuda-bindings \| \d", report["opening"])
    assert all(f"| {name} | done |" in report["Summary"] for name in chosen)

    assert "`gpumagic doctor --check` passed" in report["doctor"]
    assert "| 1 | ILLEGAL_ADDRESS (700) | 1 |" in report["marks"]
    assert "| 1 | ASSERT (710) | 1 |" in report["marks"]
    assert "made after the launch | ok |" in report["follower"]
    assert "of an idle stream | ILLEGAL_ADDRESS (700) |" in report["sticky"]
    assert re.search(r"marks on the follower \| [\d.]+ µs", report["mark-cost"])
    assert re.search(r"is unused, in a loaded module \| [\d.]+ ms", report["loading"])
    assert report["accounting"].count("| yes |") == 3
    assert re.search(r"`--async` cells \| 32 \| [\d.]+ ms", report["streams"])
    assert "GPU 1's synchronize: ILLEGAL_ADDRESS (700)" in report["two-gpus"]
    assert "none was written" in report["core-dumps"]

    (samples,) = (tmp_path / "out" / "samples").iterdir()
    assert samples.name.startswith("Stand-in-GPU-driver-")
    assert "Assertion" in (samples / "fault_710_assert-output.txt").read_text()
    assert "cuLaunchKernel" in (samples / "driver-log.txt").read_text()


def test_parts_that_do_not_suit_the_machine_are_skipped_with_the_reason(env, tmp_path):
    done, report = run(tmp_path / "out", "two-gpus", "benchmarks", env=env(1))
    assert done.returncode == 0
    assert "Skipped: there is no second GPU" in report["two-gpus"]
    assert "| benchmarks | skipped |" in report["Summary"]


def test_a_part_that_fails_hangs_or_lacks_a_package_stops_no_other(env, tmp_path):
    done, report = run_unruly(tmp_path / "out", env=env, hang_limit=4)
    assert done.returncode == 1
    assert re.findall(r"\| ([a-z]+) \| ([a-z ]+) \|", report["Summary"]) == [
        ("raises", "failed"),
        ("crashes", "failed"),
        ("hangs", "timed out"),
        ("lacks", "skipped"),
        ("listed", "done"),
    ]
    assert "before the error" in report["raises"]
    assert "KeyError: 'on purpose'" in report["raises"]
    assert "| dying | seen | failed with signal: Killed |\nafter the trial" in report["crashes"]
    assert "before the hang" in report["hangs"]
    assert "lacks no_such_package.inside" in report["lacks"]
    assert set(re.findall(r"(\d+) found", report["listed"])) == {"1"}, report["listed"]
    with open(tmp_path / "out" / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # never returns if the hanging part's child lives


def test_parts_beyond_the_budget_are_not_reached(env, tmp_path):
    arguments = "--budget", "3", "hangs", "listed"
    done, report = run_unruly(tmp_path / "out", *arguments, env=env, hang_limit=1000)
    assert done.returncode == 1
    assert re.search(r"hangs \| (cut short by the budget|not reached)", report["Summary"])
    assert "| listed | not reached |" in report["Summary"]


def test_with_no_gpu_it_says_so(child_env, tmp_path):
    done, _ = run(tmp_path / "out", env=child_env(gpus=0))
    assert done.returncode == 1
    assert "There is no GPU here" in done.stderr
    assert not (tmp_path / "out").exists()


def test_an_unknown_part_is_refused_with_the_choices(child_env, tmp_path):
    done, _ = run(tmp_path / "out", "marks", "marx", env=child_env(gpus=0))
    assert done.returncode == 2
    assert "no part marx. Choose from doctor, marks," in done.stderr
