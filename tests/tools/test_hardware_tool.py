"""tools/hardware.py, on the simulator."""

import fcntl
import os
import re
import subprocess
import sys
import tarfile
import zipfile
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
    lock = open("lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    yield "seen before the limit"
    time.sleep(1000)

def hangs():
    """Hangs."""
    yield "before the hang"
    settings.save("early.txt", "saved before the hang")
    slowly = lambda trial: processes.fresh(trial, seconds=1000)
    for _, outcome in processes.side_by_side(slowly, [holds, ends]):
        yield outcome.row()

def ends():
    yield "ended behind the hang"

def lacks():
    """Lacks a package."""
    processes.require("no_such_package.inside")
    yield

def listed():
    """Looks for the files that the tests part runs."""
    for name in commands.TEST_FILES:
        yield f"{name}: {len(list((settings.ROOT / 'tests').rglob(name)))} found"

def imports():
    """Imports in a trial what the wheels hold."""
    yield processes.fresh(origins).row()

def origins():
    for name in "carried", "in_data", "pytest", "pluggy", "for_another", "cut_short":
        try:
            yield f"{name} is {getattr(__import__(name), 'ORIGIN', 'installed')}"
        except ImportError:
            yield f"{name} is missing"

def main():
    parts = raises, crashes, hangs, lacks, listed
    limits = {hangs: float(os.environ["HANG_LIMIT"])}
    hardware.RUNS["first"] = [hardware.Part(f.__name__, f, limits.get(f, 60)) for f in parts]
    hardware.RUNS["second"] = [hardware.Part("imports", imports, 60)]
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


def samples_in(output):
    """The text of each sample, by its path. The folder must hold just the three files."""
    assert sorted(os.listdir(output)) == ["log.txt", "report.md", "samples.tar.gz"]
    with tarfile.open(output / "samples.tar.gz") as archive:
        return {each.name: archive.extractfile(each).read().decode() for each in archive}


@pytest.fixture
def hardware(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    import hardware

    return hardware


def run_unruly(output, *arguments, env, hang_limit):
    (output.parent / "unruly.py").write_text(UNRULY)
    settings = env(1, PYTHONPATH=f"{output.parent}{os.pathsep}{TOOLS}", HANG_LIMIT=str(hang_limit))
    return run(output, *arguments, env=settings, program=("-c", "import unruly; unruly.main()"))


def test_the_experiments_report_what_the_simulator_does(env, tmp_path):
    pytest.importorskip("cupy")
    chosen = ["marks", "doctor", "proxy-stream", "sticky", "mark-cost", "loading", "streams"]
    chosen += ["accounting", "two-gpus", "core-dumps", "driver-log", "inside"]
    done, report = run(tmp_path / "out", "--quick", *chosen, env=env(2))
    assert done.returncode == 0, report
    assert list(report) == ["opening", *chosen, "Summary"]
    first_line = report["opening"].splitlines()[0]
    assert "simulator" in first_line
    assert "no hardware result" in first_line
    assert "| GPUs | Simulated GPU, Simulated GPU |" in report["opening"]
    assert re.search(r"\| Driver \| \d+\.[\d.]+, for CUDA \d+", report["opening"])
    assert re.search(r"\| cuda-bindings \| \d", report["opening"])
    assert all(f"| {name} | done |" in report["Summary"] for name in chosen)

    assert "`gpumagic doctor --check` passed" in report["doctor"]
    assert "| 1 | ILLEGAL_ADDRESS (700) | 1 |" in report["marks"]
    assert "| 1 | ASSERT (710) | 1 |" in report["marks"]
    assert "made after the launch | ok |" in report["proxy-stream"]
    assert "of an idle stream | ILLEGAL_ADDRESS (700) |" in report["sticky"]
    assert re.search(r"marks on the proxy stream \| [\d.]+ µs", report["mark-cost"])
    assert re.search(r"is unused, in a loaded module \| [\d.]+ ms", report["loading"])
    assert report["accounting"].count("| yes |") == 3
    assert re.search(r"`--async` cells \| 32 \| [\d.]+ ms", report["streams"])
    assert "GPU 1's synchronize: ILLEGAL_ADDRESS (700)" in report["two-gpus"]
    assert re.search(r"\| product \| [\d.]+ ms", report["inside"])
    assert "was stopped in a loop; afterwards x + 1 is 1" in report["inside"]
    assert "none was written" in report["core-dumps"]

    samples = samples_in(tmp_path / "out")
    (log,) = re.findall(r"\((samples/Simulated-GPU-driver-.*)\)", report["driver-log"])
    assert "cuLaunchKernel" in samples[log]
    assert "Assertion" in samples[log.replace("driver-log", "fault_710_assert-output")]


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
    for result in ("before the hang", "seen before the limit", "ended behind the hang"):
        assert result in report["hangs"]
    assert "lacks no_such_package.inside" in report["lacks"]
    assert set(re.findall(r"(\d+) found", report["listed"])) == {"1"}, report["listed"]
    assert list(samples_in(tmp_path / "out").values()) == ["saved before the hang"]
    with open(tmp_path / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # never returns if the hanging part's child lives


def test_parts_beyond_the_budget_are_not_reached(env, tmp_path):
    arguments = "--budget", "3", "hangs", "listed"
    done, report = run_unruly(tmp_path / "out", *arguments, env=env, hang_limit=1000)
    assert done.returncode == 1
    assert re.search(r"hangs \| (cut short by the budget|not reached)", report["Summary"])
    assert "| listed | not reached |" in report["Summary"]


def test_wheels_fill_the_gaps_and_hide_nothing_that_is_installed(env, tmp_path):
    wheels = {
        "carried-1-py2.py3-none-any": ["carried/__init__.py", "carried-1.data/purelib/in_data.py"],
        "pytest-1-py3-none-any": ["pytest.py"],
        "renamed-1-py3-none-any": ["pluggy.py"],
        "for_another-1-cp39-cp39-any": ["for_another.py"],
    }
    for name, files in wheels.items():
        with zipfile.ZipFile(tmp_path / f"{name}.whl", "w") as wheel:
            for file in files:
                wheel.writestr(file, "ORIGIN = 'carried'")
    (tmp_path / "cut_short-1-py3-none-any.whl").write_text("PK")
    arguments = "second", "--wheels", tmp_path
    done, report = run_unruly(tmp_path / "out", *arguments, env=env, hang_limit=1)
    assert done.returncode == 0, done.stderr
    assert dict(re.findall(r"(\w+) is (\w+)", report["imports"])) == {
        **dict.fromkeys(["carried", "in_data"], "carried"),
        **dict.fromkeys(["pytest", "pluggy"], "installed"),
        **dict.fromkeys(["for_another", "cut_short"], "missing"),
    }
    assert "| Taken from wheels | carried |" in report["opening"]
    assert re.findall(r"used here \| (\w+)", report["opening"]) == ["cut_short", "for_another"]
    assert samples_in(tmp_path / "out") == {}


def test_a_folder_without_wheels_is_refused(child_env, tmp_path):
    done, _ = run(tmp_path / "out", "--wheels", tmp_path, env=child_env(gpus=0))
    assert done.returncode == 2 and "make hardware-wheels" in done.stderr


@pytest.mark.parametrize("name", ["first", "second"])
def test_every_part_gets_its_limit_even_if_all_before_it_hang(hardware, name):
    parts, left = hardware.RUNS[name], hardware.BUDGET_SECONDS - 20  # for starting
    for number, part in enumerate(parts):
        seconds = hardware.allowance(part, parts[number + 1 :], left)
        assert seconds >= part.seconds
        left -= seconds
    assert left >= 0 and hardware.BUDGET_SECONDS < 600


def test_a_part_may_use_time_that_no_other_needs(hardware):
    part, later = hardware.Part("a", None, 10), [hardware.Part("b", None, 30)]
    allowed = [hardware.allowance(part, later, left) for left in (5, 20, 44, 500)]
    assert allowed == [5, 10, 14, 20]


def test_the_archive_leaves_out_the_largest_samples_to_stay_small(hardware, tmp_path):
    (samples := tmp_path / "samples").mkdir()
    for name, data in {"a": os.urandom(700), "b": os.urandom(500), "c": bytes(9000)}.items():
        (samples / name).write_bytes(data)
    assert hardware.archive.pack(samples, tmp_path / "packed", most_bytes=1000) == ["a"]
    with tarfile.open(tmp_path / "packed") as archive:
        assert archive.getnames() == ["samples/b", "samples/c"]


def test_with_no_gpu_it_says_so(child_env, tmp_path):
    done, _ = run(tmp_path / "out", env=child_env(gpus=0))
    assert done.returncode == 1
    assert "There is no GPU here" in done.stderr
    assert not (tmp_path / "out").exists()


def test_an_unknown_part_is_refused_with_the_choices(child_env, tmp_path):
    done, _ = run(tmp_path / "out", "marks", "marx", env=child_env(gpus=0))
    assert done.returncode == 2
    assert "no part marx. Choose from first, second, doctor, marks," in done.stderr
