"""The fixtures that the tests of a PyTorch training run share."""

import pytest

from shells import Shell
from training import DATA, MODEL, TRAIN


@pytest.fixture
def plant(pytestconfig):
    """The stand-in does not run PyTorch's kernels, so it is told which one meets the bad value."""
    if pytestconfig.getoption("--gpu"):
        return lambda *_, **__: None
    import stand_in

    return stand_in.machine.plant


@pytest.fixture
def shell(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    made = Shell(DATA)
    made.ok(TRAIN)
    return made
