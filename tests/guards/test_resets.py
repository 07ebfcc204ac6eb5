"""gpumagic outlives a reset that it is not told of."""

import itertools

import pytest

import gpumagic as gm
from shells import KERNELS, Shell

pytestmark = pytest.mark.gpus(2)

SETUP = f"""{KERNELS}
from cuda.bindings import driver
def fresh(kernel):
    "A reset unloads the modules that CuPy has cached."
    cp.clear_memo()
    return cp.RawKernel(kernel.code, kernel.name)
"""
RESET = "driver.cuDevicePrimaryCtxReset(0)"


@pytest.fixture
def shell(cp, machine):
    yield Shell(SETUP)
    assert not machine.undefined


@pytest.mark.parametrize(
    "header",
    ["", "%%device 0", "%%device 0 --stream s --time", "%%device 0 --stream s --async"],
)
@pytest.mark.parametrize("remade", ["", "; cp.cuda.runtime.memGetInfo()"])
def test_a_fault_after_it_has_its_line(shell, header, remade):
    shell.ok(f"{header}\nfor _ in range(500): ok(*G)")
    shell.ok("%gpu sync")
    shell.ok(RESET + remade)
    shell.ok("cp.cuda.runtime.memGetInfo()")
    shell.ok(f"{header}\nfresh(ok)(*G)")
    shell.ok("bad = fresh(bad)")
    failed = shell.fails(f"{header or 'pass'}\nbad(*G)\ncp.cuda.Device().synchronize()")
    record = gm.last_error()
    assert (record.cell, record.lines, record.kernel) == (failed.cell, (2, 2), "fault_700")


def test_a_stream_that_gets_a_destroyed_ones_handle_is_left_alone(shell, machine):
    shell.ok("%%device 0 --stream s --time\nok(*G)")
    shell.ok("%%device 0\nok(*G)")
    old = list(machine.streams)
    shell.ok(RESET)
    machine.scheduler.handles = itertools.chain(old, machine.scheduler.handles)
    shell.ok(f"theirs = [cp.cuda.Stream() for _ in range({len(old)})]")
    shell.ok("for each in theirs: each.begin_capture()")
    shell.ok("with gm.StreamGuard(gm.stream('s', 0)): fresh(ok)(*G)")
    assert not machine.captured and gm.stream("s", 0).handle not in old


def test_the_other_gpu_keeps_its_streams(shell):
    kept = shell.ok("%%device 0,1 --stream s\ngm.stream('s', 1)")
    shell.ok(RESET)
    assert shell.ok("%%device 0,1 --stream s\ngm.stream('s', 1)") is kept


def test_a_stream_in_a_variable_is_not_asked_about(shell):
    shell.ok("%%device 0\nseen = cp.cuda.Stream()")
    shell.ok(f"unseen = cp.cuda.Stream()\n{RESET}")
    shell.ok("%%device 0\npass")
    assert "reset" in str(shell.fails("%%device --stream seen\npass"))


def test_a_librarys_current_stream_is_not_asked_about(shell):
    shell.ok("%%device 0\npass")
    shell.ok(f"cp.cuda.Stream().use()\n{RESET}")
    assert shell.ok("%%device 0\ngm.current_stream().name") == "default"


def test_looking_makes_no_context(shell, machine):
    shell.ok("%%device 0 --stream s\nok(*G)")
    shell.ok(RESET)
    for cell in ("%gpu", "%gpu sync", "%gpu memory", "%%device cpu\npass"):
        shell.ok(cell)
    assert machine.contexts == []


def test_a_reset_while_the_extension_is_unloaded_is_found(shell):
    shell.ok("%%device 0 --stream s\nok(*G)")
    shell.ok(f"%unload_ext gpumagic\n{RESET}\n%load_ext gpumagic")
    shell.ok("%%device 0 --stream s\nfresh(ok)(*G)")


def test_communicators_are_made_again(cp, shell):
    from gpumagic.collectives import nccl

    shell.ok("%%device 0,1\npass")
    gpus = [gm.Device("cuda:0"), gm.Device("cuda:1")]
    before = nccl.communicators(gpus)
    shell.ok(RESET)
    shell.ok("%%device 0,1\npass")
    assert nccl.communicators(gpus) is not before


def test_marks_start_again_after_a_reset_in_the_middle_of_a_cell(cp, machine):
    shell = Shell(SETUP)
    shell.fails(
        f"%%device 0 --trace\nok(*G)\n{RESET}\ncp.cuda.runtime.memGetInfo()\n"
        "bad = fresh(bad)\nbad(*G)"
    )
    assert (gm.last_error().lines, gm.last_error().kernel) == ((6, 6), "fault_700")


def test_a_call_costs_its_marks_and_one_question_about_a_reset(shell, machine):
    def calls(launches):
        before = machine.calls.copy()
        shell.ok("%%device 0 --trace\n" + f"for _ in range({launches}): ok(*G)")
        return machine.calls - before

    calls(1)
    more = calls(11) - calls(1)
    assert {name for name in more if name.startswith("cu") and name[2].isupper()} == {
        "cuLaunchKernel",
        "cuStreamWriteValue32",
        "cuCtxGetId",
    }


@pytest.mark.parametrize("header", ["pass", "%%device 0", "%%device 0 --stream s --trace"])
@pytest.mark.parametrize("check", [False, True])
def test_a_reset_in_the_middle_of_a_cell_is_noticed_before_the_next_mark(shell, header, check):
    shell.ok(f"%config GPUMagic.check = {check}")
    work = f"ok(*G)\n{RESET}; cp.cuda.runtime.memGetInfo()\nfresh(ok)(*G)"
    shell.ok(f"{header}\n{work}")
    shell.ok(f"def work():\n    {work.replace(chr(10), '; ')}\nok = fresh(ok)")
    shell.ok(f"{header}\nwork()")
    assert gm.last_error() is None
