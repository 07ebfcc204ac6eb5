"""The part of tools/hardware.py that tries the index rules, on the simulator."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpumagic.libraries.torch import tensors
from gpumagic.libraries.torch.index_rules import RULES

TOOLS = Path(__file__).parents[2] / "tools"


def test_its_cases_are_at_the_edges_of_every_rule(machine, monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    import torch

    from experiments.index_rules import ACCEPTS, CASES, REFUSES, verdict

    met, ranges_of = set(), tensors.ranges_of
    monkeypatch.setattr(
        tensors, "ranges_of", lambda made: met.add(RULES[made.operation]) or ranges_of(made)
    )
    for call, good, bad in CASES:
        verdicts = verdict(call, good, check=True), verdict(call, bad, check=True)
        assert verdicts == (ACCEPTS, REFUSES), (call, good, bad)
        torch.use_deterministic_algorithms(False)
    assert met == set(RULES.values())


@pytest.mark.unforked
def test_a_kernel_that_takes_a_bad_value_is_reported_as_disagreeing(machine, child_env, tmp_path):
    command = [sys.executable, TOOLS / "hardware.py", "index-rules", "--quick"]
    subprocess.run([*command, "--output", tmp_path], env=child_env(gpus=1), check=True)
    # PyTorch's kernels compute nothing on the simulator, so they accept every value.
    row = "ones(4, 2))` | 3, 4 | accepts, refuses | accepts | accepts | no |"
    assert row in (tmp_path / "report.md").read_text()


@pytest.mark.unforked
@pytest.mark.needs("torch", "2.9")
def test_the_copy_of_a_bad_batch_is_looked_for(machine, child_env, tmp_path):
    command = [sys.executable, TOOLS / "hardware.py", "kept-indices", "--quick"]
    # Only the model's narrow table takes these kernels, and not the one that is timed.
    faults = "_scatter_gather_elementwise_kernel=710@20,indexSelect=710@20"
    env = child_env(gpus=1, SIMULATOR_FAULTS=faults)
    subprocess.run([*command, "--output", tmp_path], env=env, check=True)
    report = (tmp_path / "report.md").read_text()
    assert "bad batch of step 20: yes" in report and report.count(" ms |") == 4, report
