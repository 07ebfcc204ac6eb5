"""The fixtures that the tests of a PyTorch training run share."""

import pytest

import stand_in
from shells import Shell
from training import DATA, MODEL, TRAIN


@pytest.fixture
def plant(machine):
    """Plants a fault that the input does not cause. --gpu leaves such tests out."""
    return machine.plant


@pytest.fixture
def asserts_in(pytestconfig):
    """Names the launch that a bad value fails. The stand-in does not run PyTorch's kernels."""

    def name(kernel, at):
        if not pytestconfig.getoption("--gpu"):
            stand_in.machine.plant(kernel, 710, at=at)

    return name


@pytest.fixture
def shell(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    made = Shell(DATA)
    made.ok(TRAIN)
    return made
