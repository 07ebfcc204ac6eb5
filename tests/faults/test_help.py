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
    "--step": (f"%%device 0\n{BESIDE}", "caused by In[3], line 3"),
}


def first_report(env, cell):
    with extension_loaded(env, KERNELS) as notebook:
        return notebook.run(cell).traceback


@pytest.mark.parametrize("flag", CASES)
def test_a_finer_flag_names_the_cause_after_the_restart(child_env, flag):
    cell, named = CASES[flag]
    report = first_report(child_env(), cell)
    assert named not in report
    header = re.search(f"help: after the restart, (%device {flag})", report)[1]
    with extension_loaded(child_env(), KERNELS) as notebook:
        assert notebook.run(header).ok
        assert named in notebook.run(cell.removeprefix("%%device 0\n")).traceback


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
    assert "--isolate survives a retry" in first_report(child_env(), cell + WAIT)


def test_check_is_advised_and_isolate_survives_the_retry_too(child_env):
    cell = f"x = cp.asarray([7])\nbad(*G){WAIT}"
    assert "check = True names the line inside the kernel" in first_report(child_env(), cell)
    with extension_loaded(child_env(), f"{KERNELS}x = cp.asarray([3])") as notebook:
        report = notebook.run(f"%%device 0 --isolate\n{cell}").traceback
        assert "illegal memory access" in report and "restart" not in report
        assert notebook.eval("x.get().tolist()") == [3]


def test_launch_tells_unwatched_calls_apart(child_env):
    body = "def work():\n    {}old_ok{}*G)\n    {}old_bad{}*G)\nwork()" + WAIT
    assert "wrap them in gpumagic.launch()" in first_report(
        child_env(), body.format(*["", "("] * 2)
    )
    wrapped = body.format(*["gpumagic.launch(", ", "] * 2)
    assert "in work, In[2], line 3" in first_report(child_env(), wrapped)
