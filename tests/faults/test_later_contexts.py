"""A context that is made after a fatal fault does not take that fault's place."""

import pytest

import gpumagic as gm
from gpumagic.core.report import Kind, Report
from gpumagic.faults import attached, history
from gpumagic.isolate import reports
from shells import KERNELS, Shell

pytestmark = pytest.mark.gpus(2)


@pytest.fixture
def shell(cp, machine, surfacing):
    machine.quirks.contexts_born_dead = True
    return Shell(KERNELS + "cp.cuda.Device(1).use()")


def fault_on_gpu_1(shell, machine, survive=False):
    machine.quirks.others_survive = survive
    shell.fails("%%device 1\nok(*G)\nbad(*G)")
    assert machine.contexts == [1]
    return gm.last_error()


@pytest.mark.parametrize("answers_nothing", [False, True])
@pytest.mark.parametrize(
    "cell",
    [
        "%%device 0\nok(*G)",
        "%%device 0 --stream s --step\npass",
        "cp.cuda.Device(0).use(); cp.zeros(1)",
        "cp.cuda.Device(0).use(); ok(*G)",
    ],
)
def test_an_error_there_repeats_the_first(shell, machine, cell, answers_nothing):
    machine.quirks.sticky_context_calls = answers_nothing
    first = fault_on_gpu_1(shell, machine)
    for count in (1, 2):
        error = shell.fails(cell)
        assert machine.contexts == [0, 1]
        assert f"repeats the fault of In[{first.cell}], line 3" in str(attached.record_of(error))
        (pinned,) = history.errors()
        assert (pinned.messages, pinned.repeats >= count) == (first.messages, True)


@pytest.mark.parametrize("cell", ["%gpu", "%gpu error", "%%device cpu\npass"])
def test_looking_at_it_records_nothing(shell, machine, cell):
    machine.quirks.sticky_context_calls = False
    first = fault_on_gpu_1(shell, machine)
    shell.ok("cp.cuda.Device(0).use()")
    shell.ok(cell)
    assert history.errors() == [first]


def test_a_workers_error_is_not_blamed_for_it(shell, machine):
    machine.quirks.sticky_context_calls = False
    first = fault_on_gpu_1(shell, machine)
    shell.ok("cp.cuda.Device(0).use()")
    theirs = Report(Kind.FATAL, "a fault in the worker", code=700, sticky=True)
    assert "MPS" not in reports.adopt(gm.LaunchError("a fault in the worker"), theirs, None).outcome
    assert gm.last_error() == first


@pytest.mark.parametrize(
    ("marks", "cells"),
    [
        (True, ["cp.cuda.Device(0).use(); bad(*G); cp.cuda.Device().synchronize()"]),
        (False, ["%%device 0\nok(*G)", "%%device 0\nbad(*G)"]),
    ],
    ids=["a mark arrived", "a wait ended well"],
)
def test_a_later_context_that_has_worked_has_faults_of_its_own(shell, machine, marks, cells):
    fault_on_gpu_1(shell, machine, survive=True)
    machine.can_write_values = marks
    for cell in cells[:-1]:
        shell.ok(cell)
    second = shell.fails(cells[-1])
    assert (gm.last_error().cell, gm.last_error().device) == (second.cell, gm.Device("cuda:0"))


def test_where_it_may_be_a_new_fault_the_report_says_so(shell, machine):
    first = fault_on_gpu_1(shell, machine, survive=True)
    error = shell.fails("cp.cuda.Device(0).use(); old_bad(*G); cp.cuda.Device().synchronize()")
    assert "cuda:0 was never seen to work" in str(attached.record_of(error))
    assert gm.last_error().messages == first.messages


def test_another_error_code_is_a_new_fault(shell, machine):
    fault_on_gpu_1(shell, machine, survive=True)
    shell.fails(
        "cp.cuda.Device(0).use(); kernels.unwatched(kernels.failed_assert())(*G)\n"
        "cp.cuda.Device().synchronize()"
    )
    assert gm.last_error().code == 710
