"""The fixtures that the tests of a PyTorch training run share."""

import sys

import pytest

import testbed
from gpumagic.backends.cuda import packages
from shells import Shell
from training import DATA, MODEL, TRAIN


@pytest.fixture(autouse=True)
def watching_is_requested(request, monkeypatch):
    """Before PyTorch 2.9, loading the extension does not watch it. Most tests need that it does."""
    is_old = (2,) < packages.numbers(packages.version("torch")) < (2, 9)
    is_about_that = any(word in request.node.name for word in ("before_2_9", "named_tensors"))
    if is_old and not is_about_that:
        monkeypatch.setattr("gpumagic.shell.magics.GPUMagic._sets_watch", lambda *_: True)


@pytest.fixture
def plant(machine):
    """Plants a fault that the input does not cause. --gpu leaves such tests out."""
    return machine.plant


@pytest.fixture
def computing(pytestconfig):
    """Makes PyTorch compute, so that a bad value faults by itself. It must come before `shell`."""
    if packages.numbers(packages.version("torch")) < (2, 9):
        pytest.skip("needs torch 2.9 or newer")
    if not pytestconfig.getoption("--gpu"):
        testbed.machine.refuse_kernels_without_ptx()
        testbed.pytorch.install(sys.modules["torch"], testbed.machine)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    made = Shell(DATA)
    made.ok(TRAIN)
    return made
