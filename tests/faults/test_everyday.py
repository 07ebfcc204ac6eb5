"""Everyday errors that are no fault of a kernel: each gets its cause, and a step that works."""

import os
import signal

import pytest

import gpumagic as gm
from gpumagic.core.polling import poll
from notebook import extension_loaded
from shells import KERNELS, Shell


@pytest.fixture
def shell(cp):
    return Shell(KERNELS)


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_cuda_in_a_forked_child_leads_to_spawn(child_env):
    with extension_loaded(child_env(), "import cupy as cp, multiprocessing as mp") as notebook:
        notebook.run(
            "%%writefile work.py\nimport cupy\ndef size(n):\n    return cupy.empty(n).size"
        )
        started = notebook.run("import work\nx = cp.empty(3)").count
        cell = "with mp.get_context({!r}).Pool(1) as pool:\n    sizes = pool.map(work.size, [5])"
        shown = notebook.run(cell.format("fork")).traceback
        assert f"CUDA started in In[{started}]" in shown
        assert shown.count("help:") == 1 and '"spawn"' in shown
        assert notebook.run(cell.format("spawn")).ok
        assert notebook.eval("sizes") == [5]


@pytest.mark.parametrize(
    ("code", "words"),
    [(209, "cuda:0 (Simulated GPU) is sm_90"), (222, "up to CUDA 13.0; installed")],
)
def test_code_that_does_not_suit_the_gpu_gets_both_sides(shell, machine, code, words):
    shell.fails(f"cp.empty(1)\nraise cp.cuda.driver.CUDADriverError({code})")
    assert words in str(gm.last_error())


@pytest.mark.parametrize("header", ["%%device 0\n", ""], ids=["guarded", "plain"])
def test_a_capture_left_open_is_said_until_it_is_ended(shell, header, capsys):
    shell.ok("s = cp.cuda.Stream(non_blocking=True); ok(*G)")
    shell.fails(f"{header}with s:\n    s.begin_capture()\n    ok(*G)\n    1 / 0")
    capsys.readouterr()
    shell.ok(f"{header}with s:\n    ok(*G)")
    said = capsys.readouterr().err
    assert "capture is still open on s" in said and "end_capture()" in said
    shell.ok(f"{header}s.end_capture();")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("command", ["%gpu", "%gpu error"])
def test_a_fatal_fault_that_was_caught_is_not_hidden(shell, surfacing, command, capsys):
    shell.ok("try:\n    bad(*G); cp.cuda.Device().synchronize()\nexcept Exception:\n    pass")
    shell.ok(command)
    shown = capsys.readouterr().out
    assert "illegal memory access" in shown and "restart" in shown
    assert gm.last_error().kernel == "fault_700"


BLOCKED = """\
import ctypes, signal, threading
def fetch():
    kernels.spin(60_000)(*G)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    threading.Timer(0.5, print, ["blocking"], {"flush": True}).start()
    ctypes.CDLL(None).sleep(4)
"""


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_ctrl_c_names_the_stuck_line_while_a_c_call_still_blocks(child_env):
    with extension_loaded(child_env(early=True), KERNELS + BLOCKED) as notebook:
        notebook.run("ok(*G)")
        notebook.start("fetch()")
        notebook.wait_for("blocking")
        notebook.interrupt()
        said = notebook.finish().stderr
    assert "an interrupt cannot break" in said
    assert "kernels.spin(60_000)(*G)" in said and "queued by In[3], line 1: fetch()" in said
    assert "after %gpu check on, an interrupt stops a kernel that is in a loop" in said
    assert "For a deadlock at a barrier, use %gpu check races" in said
    assert said.splitlines()[0].endswith("ctypes.CDLL(None).sleep(4)")


@pytest.mark.unforked
@pytest.mark.gpus(1)
@pytest.mark.parametrize("cell", ["{}\n%gpu sync", "{}\ngm.synchronize()", "%%device 0\n{}"])
def test_ctrl_c_in_a_wait_names_the_kernel_that_goes_on(child_env, cell):
    setup = "import threading\ndef work(): kernels.spin(60_000)(*G)"
    timer = "threading.Timer(0.5, print, ['waiting'], {'flush': True}).start()"
    with extension_loaded(child_env(early=True), KERNELS + setup) as notebook:
        notebook.start(cell.format(f"work(); {timer}"))
        notebook.wait_for("waiting")
        notebook.interrupt()
        said = notebook.finish().stderr
    assert "while running kernel spin_60000" in said and "in work, In[1]" in said


def test_an_earlier_wakeup_descriptor_still_gets_signals_and_is_put_back(cp):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.set_wakeup_fd(writer)
    shell = Shell(KERNELS + "ok(*G)")
    signal.raise_signal(signal.SIGUSR1)
    assert os.read(reader, 8) == bytes([signal.SIGUSR1])
    shell.ok("%unload_ext gpumagic")
    assert signal.set_wakeup_fd(-1) == writer


def test_a_fault_that_is_known_by_a_cells_end_is_reported_under_that_cell(shell, machine, capsys):
    machine.early = True
    machine.calls.clear()
    for cell, reports in (("import time\nbad(*G)\ntime.sleep(0.1)", 1), ("1 + 1", 0)):
        shell.ok(cell)
        assert capsys.readouterr().err.count("while running kernel fault_700") == reports
    assert gm.last_error().kernel == "fault_700"
    assert not any("Synchronize" in name for name in machine.calls)


def fault_after_the_cell(shell, machine):
    """Lets a fault happen between cells, and be found there, as an open panel would find it."""
    machine.early = True
    shell.ok("slow = kernels.spin(500); slow.compile(); bad.compile()")
    shell.ok("slow(*G); bad(*G)")
    poll(lambda: gm.status().error is not None)


def test_a_call_that_detects_it_later_still_gets_the_whole_report(shell, machine, capsys):
    fault_after_the_cell(shell, machine)
    shell.fails("cp.cuda.Device().synchronize()")
    shown = "".join(capsys.readouterr())
    assert shown.count("while running kernel fault_700") == 1
    assert "noticed later" in str(gm.last_error())


def test_a_status_that_is_not_shown_leaves_that_notice(shell, machine, capsys):
    fault_after_the_cell(shell, machine)
    shell.ok("s = gm.status()")
    assert "work on the GPU has failed" in capsys.readouterr().err
