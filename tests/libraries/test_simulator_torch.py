"""PyTorch computes on the simulator as users get it, and a bad value is a real, late fault."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from notebook import Notebook

pytestmark = [pytest.mark.unforked, pytest.mark.needs("torch", "2.9")]
ROOT = Path(__file__).parents[2]
CHECKS = Path(__file__).with_name("simulator_checks.py")


@pytest.fixture
def env(machine, child_env):
    return child_env(gpus=0, COLUMNS="")


@pytest.fixture
def simulate(env):
    def simulate(*words):
        command = [sys.executable, "-m", "gpumagic", "simulate", *map(str, words)]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return simulate


@pytest.mark.parametrize("check", ["training", "operations", "refusals", "streams", "kernels"])
def test_it_is_right_or_it_raises(simulate, check):
    done = simulate(CHECKS, check)
    assert (done.returncode, done.stdout) == (0, f"{check}: passed\n"), done.stderr


BAD_VALUES = {
    "F.cross_entropy(x, on_gpu([0, 9, 1]))": "label 9 is outside the 4 classes",
    "x[on_gpu([3]) + 4]": "index 7 is outside dimension 0",
    "torch.multinomial(x * torch.nan, 1)": "probability tensor contains",
}


@pytest.mark.parametrize("call", BAD_VALUES)
def test_a_bad_value_is_a_late_and_sticky_fault(simulate, tmp_path, call):
    (script := tmp_path / "a.py").write_text(
        "import torch, torch.nn.functional as F\n"
        "def on_gpu(values): return torch.tensor(values).cuda()\n"
        f"x = torch.ones(3, 4).cuda()\ny = {call}\nprint('returned')\n"
        "try: y.cpu()\nexcept RuntimeError: print('raised')\nx + 1"
    )
    done = simulate("-m", "gpumagic", "run", script)
    assert (done.returncode, done.stdout) == (1, "returned\nraised\n"), done.stderr
    assert BAD_VALUES[call] in done.stderr and "a.py, line 4" in done.stderr
    assert "simulator" not in done.stderr


def test_the_readmes_first_report_is_the_training_notebooks(env):
    last_cell, shown, *_ = re.findall(r"```\w*\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    cells = json.loads((ROOT / "notebooks" / "training.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    with Notebook(env) as notebook:
        *good, nan, last_good, bad = map(notebook.run, sources)
    assert all(each.ok for each in [*good, last_good]) and sources[-1] == last_cell.strip()
    first, last = re.search(r"from (\S+) to (\S+)", "".join(each.stdout for each in good)).groups()
    assert float(last) < float(first) / 2
    assert bad.text.startswith(shown)
    assert nan.text.startswith("NanError")
    assert nan.text.strip() in (ROOT / "docs" / "nan.md").read_text()


def test_a_tensor_outside_all_memory_is_an_illegal_access_that_step_names(simulate, tmp_path):
    (script := tmp_path / "a.py").write_text(
        "import torch, cupy as cp\n"
        "wild = cp.lib.stride_tricks.as_strided(cp.ones(16, 'f'), (16,), (1 << 40,))\n"
        "torch.from_dlpack(wild) * 2"
    )
    done = simulate("-m", "gpumagic", "run", "--step", script)
    assert done.returncode == 1 and "ILLEGAL_ADDRESS" in done.stderr, done.stderr
    assert "while running mul" in done.stderr


@pytest.mark.parametrize("imports", ["torch, cupy.cuda.nccl", "cupy.cuda.nccl, torch"])
def test_cupys_collectives_work_beside_pytorchs_own_nccl(simulate, tmp_path, imports):
    (script := tmp_path / "a.py").write_text(
        f"import {imports}, gpumagic\nparts = []\nfor n in 0, 1:\n"
        "    with cupy.cuda.Device(n): parts.append(cupy.array([n + 1.0]))\n"
        "print(gpumagic.collectives.all_reduce(parts)[1].get())"
    )
    done = simulate(script)
    assert done.stdout == "[3.]\n", done.stderr
