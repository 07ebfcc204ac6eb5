"""gpumagic outlives `numba.cuda.close()`, and touches nothing that it destroyed."""

import pytest

import gpumagic as gm
from gpumagic.core.errors import UsageError
from shells import Shell

pytestmark = pytest.mark.gpus(2)

SETUP = """\
import gpumagic as gm, numpy as np
from numba import cuda
from cuda.bindings import driver
def work(name="touch", index=0):
    "Numba keeps no kernel through a reset."
    def touch(x):
        x[index] = 1
    touch.__name__ = touch.__qualname__ = name
    cuda.jit(touch)[256, 1](cuda.device_array(4))
def reopen():
    "cuda.core keeps the context's handle, and would not retain it again."
    driver.cuDevicePrimaryCtxRetain(0)
"""
FAULT = "work('fault_700', 1 << 40)\ncuda.synchronize()"
HEADERS = [
    "%%device 0",
    "%%device 0 --stream s",
    "%%device 0 --step",
    "%%device 0 --time",
    "%%device 0 --async",
    "%%device 0,1 --stream s --async --time",
]


@pytest.fixture
def shell(machine):
    yield Shell(SETUP)
    assert not machine.undefined


@pytest.mark.parametrize("close", ["cuda.close()", "cuda.get_current_device().reset()"])
def test_a_watched_launch_after_it_has_its_stack(shell, close):
    failed = shell.fails(f"work()\n{close}\nreopen()\n{FAULT}")
    record = gm.last_error()
    assert (record.cell, record.lines, record.kernel) == (failed.cell, (4, 4), "fault_700")


@pytest.mark.parametrize("header", HEADERS)
def test_a_guarded_cell_may_close_and_go_on(shell, header):
    shell.ok(f"{header}\nwork()\ncuda.close()\nreopen()\nwork()")
    shell.ok(f"{header}\ncuda.close()")
    shell.ok("%gpu sync")
    shell.fails(f"{header}\n{FAULT}")
    assert (gm.last_error().lines, gm.last_error().kernel) == ((2, 2), "fault_700")


@pytest.mark.parametrize("header", [each for each in HEADERS if "--stream" not in each])
def test_the_context_stays_closed(shell, machine, header):
    shell.ok("%%device 0 --stream s --async\nwork()")
    shell.ok(f"{header}\nwork()\ncuda.close()\nx = 1")
    for cell in ("%gpu", "%gpu sync", "%gpu memory", "%%device cpu\npass"):
        shell.ok(cell)
    assert machine.contexts == []


@pytest.mark.parametrize("header", ["%%device 0 --stream s", "%device 0 --stream s"])
def test_the_libraries_get_the_guards_new_stream(cp, shell, machine, header):
    shell.ok("import cupy as cp, sample_kernels as kernels")
    shell.ok(
        f"{header}\nwork()\nwith gm.device(0, stream='inner'): cuda.close()\n"
        + ("now = cp.cuda.get_current_stream(0).ptr")
    )
    assert shell.variables["now"] == gm.stream("s", 0).handle
    assert shell.variables["now"] in machine.streams
    shell.ok("%device off")
    assert cp.cuda.get_current_stream(0).ptr == 0


def test_the_rest_of_the_cell_keeps_its_marks_on_a_named_stream(cp, shell):
    shell.ok("import sample_kernels as kernels\nbad = kernels.unwatched(kernels.illegal_address())")
    shell.fails("%%device 0 --stream s\nwork()\ncuda.close()\nbad((1,), (1,), ())\nx = 1")
    assert (gm.last_error().lines, gm.last_error().stream) == ((4, 4), "s")


def test_a_named_stream_in_a_variable_stands_for_the_new_one(shell, machine):
    old = shell.ok("s = gm.stream('s', 0, priority='high'); work(); cuda.close(); s")
    assert old.query() and machine.contexts == []
    shell.ok("s.wait(gm.stream('t', 0)); s.synchronize()")
    new = shell.ok("%%device --stream s\ngm.current_stream()")
    assert new.handle in machine.streams and new.priority == old.priority < 0
    assert old.__cuda_stream__() == (0, new.handle)


def test_a_librarys_stream_is_refused_by_name_and_others_are_not(shell, machine):
    shell.ok("gone = cuda.stream()\nwith cuda.gpus[1]: kept = cuda.stream()")
    shell.ok("cuda.gpus[0].reset()")
    shell.ok("%%device 0\npass")
    shell.ok("%%device --stream kept\npass")
    refusal = shell.fails("%%device --stream gone\npass")
    assert isinstance(refusal, UsageError)
    assert '"gone"' in str(refusal) and "cuda:0 was reset" in str(refusal)


def test_unloading_takes_the_hook_away(shell):
    from numba.cuda.cudadrv.driver import Device

    original = Device.reset.__wrapped__
    shell.ok("%unload_ext gpumagic")
    assert Device.reset is original
