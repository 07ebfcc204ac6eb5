"""`%device`, which gives every later cell a header."""

import pytest

import gpumagic as gm
from shells import KERNELS, Shell


@pytest.mark.gpus(3)
def test_it_guards_later_cells_and_never_touches_gpu_0(cp, machine):
    shell = Shell(f"%device 1 --stream s\n{KERNELS}")
    shell.ok("ok(*G)\ncp.cuda.Device(1).use()")
    assert (cp.cuda.Device().id, cp.cuda.get_current_stream().ptr) == (1, gm.stream("s").handle)
    assert shell.ok("%%device 2\ncp.zeros(1).device.id") == 2
    shell.ok("%device cpu")
    assert shell.ok("%device 2\ncp.zeros(1).get()\ngm.current_stream().name") == "default"
    assert machine.contexts == [1, 2]
    shell.ok("%device off")
    assert (cp.cuda.Device().id, cp.cuda.get_current_stream(1).ptr) == (0, 0)


def test_it_blames_the_line_and_then_suspends_itself(cp, surfacing, capsys):
    shell = Shell(f"{KERNELS}%device 0 --trace")
    error = shell.fails("for i in range(3):\n    ok(*G)\n    bad(*G)")
    assert (gm.last_error().cell, gm.last_error().lines) == (error.cell, (3, 3))
    assert shell.ok("saved = 1\nsaved") == 1
    assert capsys.readouterr().err.count("%device is suspended") == 1
    shell.ok("%device")
    assert "suspended" in capsys.readouterr().out


def test_a_cell_under_it_is_an_ordinary_cell():
    shell = Shell("import asyncio, gpumagic as gm\n%device cpu:2")
    assert shell.ok("await asyncio.sleep(0)\nstr(gm.current_device())") == "cpu:2"
    assert shell.ok("from __future__ import annotations\nx: nothing = 4\nx") == 4
    assert shell.ok("y = 1\nif y:\n    global y\n    y = 2\ny") == 2
    assert shell.ok("x;") is shell.ok("# only a comment") is None
    assert isinstance(shell.fails("%%capture\ngm.launch(int, 'x')"), gm.LaunchError)
    assert gm.last_error().cell is not None


def test_the_code_around_it_in_one_cell_gets_each_header():
    shell = Shell("import gpumagic as gm\n%device cpu:1")
    cell = "a = gm.current_device()\n%device cpu:2\nb = gm.current_device()\na.index, b.index"
    assert shell.ok(cell) == (1, 2)
    assert gm.current_device() == gm.Device("cpu:2")


def test_a_cell_of_only_its_own_magics_is_not_guarded():
    shell = Shell("import gpumagic as gm\n%device cpu")
    gm.launch(int, "x")
    shell.ok("%gpu\n%device")
    assert isinstance(shell.fails("pass"), gm.LaunchError)


def test_a_bad_header_leaves_the_old_one_in_force(capsys):
    shell = Shell("import gpumagic as gm\n%device cpu:3")
    assert "not a device" in str(shell.fails("%device tpu"))
    assert shell.ok("%device\ngm.current_device().index") == 3
    assert "%device cpu:3" in capsys.readouterr().out


def test_under_a_cells_own_header_it_takes_effect_afterwards(capsys):
    shell = Shell("import gpumagic as gm")
    assert shell.ok("%%device cpu:1\n%device cpu:5\ngm.current_device().index") == 1
    assert "takes effect after" in capsys.readouterr().err
    assert gm.current_device() == gm.Device("cpu:5")


@pytest.mark.parametrize("magic", ["%unload_ext", "%reload_ext"])
def test_unloading_ends_it_even_in_the_middle_of_a_cell(magic):
    before = gm.current_device()
    shell = Shell("%device cpu:4")
    assert shell.ok(f"x = 1\n{magic} gpumagic\nx + 1") == 2
    assert gm.current_device() == before
