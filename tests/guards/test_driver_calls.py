"""A guard asks little of the driver. Calls that it makes through CuPy's runtime count too."""

import pytest

from shells import Shell

pytestmark = pytest.mark.gpus(2)

MOST_CALLS = 25  # for each GPU in use
MOST_RESET_CHECKS = 6  # likewise, besides those


@pytest.mark.parametrize(
    ("setup", "contexts"),
    [("import cupy; home = cupy.empty(1)", [0, 1]), ("import cupy", [1])],
    ids=["GPU 0 has a context", "GPU 0 has none"],
)
def test_a_warm_one_statement_cell_makes_few_driver_calls(cp, machine, setup, contexts):
    shell = Shell(setup)
    cell = "%%device 1 --stream s\nx = 1"
    shell.ok(cell)
    before = machine.calls.copy()

    shell.ok(cell)

    calls = machine.calls - before
    assert machine.contexts == contexts
    assert calls["cuCtxSynchronize"] == len(contexts)
    assert calls.pop("cuCtxGetId") <= MOST_RESET_CHECKS * len(contexts)
    assert calls.total() <= MOST_CALLS * len(contexts), dict(calls)
