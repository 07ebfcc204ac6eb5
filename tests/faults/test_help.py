"""A fatal report's help is followed as written, in the place where it was printed."""

import re
import subprocess
import sys

import pytest

from notebook import extension_loaded
from shells import KERNELS

pytestmark = [pytest.mark.unforked, pytest.mark.gpus(1)]

WAIT = "\ncp.cuda.Device().synchronize()"
# The budget refills with time, which would mark the bad call by chance.
MANY = """from gpumagic.watching import budget
budget._TIME_PER_MARK_TIME = 1e9
for i in range(2_000):
    (bad if i == 1_500 else ok)(*G)"""
BESIDE = "side = cp.cuda.Stream(non_blocking=True)\nok(*G)\nwith side: old_bad(*G)\nok(*G)"
CASES = {
    "--trace": (MANY + WAIT, "while running kernel fault_700\n"),
    "--step": (BESIDE, r"caused by In\[\d\], line \d\n(.*\n)?  ---> +\d  with side"),
}


def first_report(env, cell):
    with extension_loaded(env, KERNELS) as notebook:
        return notebook.run(cell).traceback


def run_under(env, header, cell):
    with extension_loaded(env, KERNELS) as notebook:
        if header.startswith("%%"):
            return notebook.run(f"{header}\n{cell}").traceback + notebook.run("%gpu sync").traceback
        assert notebook.run(header).ok
        return notebook.run(f"\n{cell}").traceback


@pytest.mark.parametrize(
    ("flag", "header", "advised"),
    [
        ("--trace", "pass", "%device --trace"),
        ("--step", "%device 0 --stream s", "%device 0 --stream s --step"),
        ("--step", "%%device 0 --trace  # mine", "%%device 0 --step"),
        ("--trace", "%%device --stream s --async --after none", "%%device --stream s --trace"),
    ],
)
def test_a_finer_flag_names_the_cause_after_the_restart(child_env, flag, header, advised):
    cell, named = CASES[flag]
    report = run_under(child_env(), header, cell)
    assert not re.search(named, report)
    assert f"help: after the restart, {advised} " in report
    assert re.search(named, run_under(child_env(), advised, cell))


@pytest.mark.parametrize("header", ["", "%%device 0 --stream a --async\n"])
def test_the_advised_header_is_that_of_the_cell_to_blame(child_env, header):
    with extension_loaded(child_env(), KERNELS) as notebook:
        first = notebook.run(header + MANY)
        report = first.text + notebook.run(f"%%device cpu{WAIT}").text
    assert first.ok
    assert f"restart, {header.replace('--async', '').strip() or '%device'} --trace" in report


def test_the_advice_to_check_holds_for_a_cell_with_its_own_header(child_env):
    cell = """%%device 0 --stream s
side = cp.cuda.Stream(non_blocking=True)
code = 'extern "C" __global__ void far(float* x) { x[1LL << 34] = 1; }'
cp.RawKernel(code, "far")((1,), (1,), (cp.zeros(1, "f"),))"""
    report = first_report(child_env(), cell)
    assert report.count("after the restart") == 1
    with extension_loaded(child_env(), KERNELS) as notebook:
        notebook.run(re.search("after the restart, (.*) looks", report)[1])
        assert notebook.run(cell).ename == "BoundsError"


def test_a_fault_between_two_calls_may_be_another_streams(child_env):
    assert "could also have caused this: the stream in side" in first_report(
        child_env(), BESIDE + WAIT
    )


def test_a_script_is_told_a_command(child_env, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(KERNELS + MANY)

    def run(command):
        words = [sys.executable, "-m", *command.split(), script]
        return subprocess.run(words, env=child_env(), capture_output=True, text=True).stderr

    report = run("gpumagic run")
    assert "%" not in report
    traced = run(re.search("help: (gpumagic run --trace)", report)[1])
    assert CASES["--trace"][1] in traced and "--trace" not in traced


def test_isolate_is_advised_for_a_placed_call_that_check_cannot_look_into(child_env):
    cell = "import gpumagic\ngpumagic.launch(lambda: kernels.unwatched(bad)(*G))"
    assert "a retry under %%device --isolate" in first_report(child_env(), cell + WAIT)


def test_check_is_advised_and_isolate_survives_the_retry_too(child_env):
    cell = f"x = cp.asarray([7])\nbad(*G){WAIT}"
    assert "%gpu check on looks for the bad line inside the kernel" in first_report(
        child_env(), cell
    )
    with extension_loaded(child_env(), f"{KERNELS}x = cp.asarray([3])") as notebook:
        report = notebook.run(f"%%device 0 --isolate\n{cell}").traceback
        assert "illegal memory access" in report and "restart" not in report
        assert notebook.eval("x.get().tolist()") == [3]


def test_launch_tells_unwatched_calls_apart(child_env):
    body = "def work():\n    {}old_ok{}*G)\n    {}old_bad{}*G)\nwork()" + WAIT
    assert "apart, wrap them in gpumagic.launch()" in first_report(
        child_env(), body.format(*["", "("] * 2)
    )
    wrapped = body.format(*["gpumagic.launch(", ", "] * 2)
    assert "In[2], line 3, in work" in first_report(child_env(), wrapped)
