"""The report is the error's first screen, in a real kernel and in a terminal."""

import os
import pty
import subprocess
import sys

import pytest

from notebook import extension_loaded, without_colour
from shells import KERNELS

pytestmark = [pytest.mark.unforked, pytest.mark.gpus(1)]

SETUP = f"""{KERNELS}
x, fails = cp.zeros(3), kernels.failed_assert()
def step(kernel):
    kernel((1,), (64,), ())
def train(kernel):
    step(kernel)
    return x.get()
"""


@pytest.fixture
def notebook(cp, child_env):
    with extension_loaded(child_env(), SETUP) as notebook:
        yield notebook


@pytest.mark.parametrize("header", ["", "%%device 0 --stream s\n"])
def test_the_report_is_the_whole_output_and_tb_shows_the_traceback(notebook, header):
    result = notebook.run(f"{header}train(fails)")
    lines = result.text.splitlines()
    assert (result.status, result.ename) == ("error", "CUDARuntimeError")
    assert lines[:2] == [
        "CUDARuntimeError: a device-side assert failed (CUDA_ERROR_ASSERT, 710)",
        "  while running kernel fault_710",
    ]
    assert lines[3].startswith("  In[1], line ") and lines[3].endswith(", in step")
    assert "note: noticed later, in train, In[1], line " in notebook.run("%gpu error").text
    assert len(lines) <= 16 and result.text.count("i < 0") == 1
    assert "failed in 64 GPU threads" in result.text

    traceback = notebook.run("%tb").traceback
    assert "Traceback" in traceback and "return x.get()" in traceback
    assert "gpumagic/" not in traceback
    assert "cudaErrorAssert" in notebook.eval("str(__import__('sys').last_value)")
    assert "ipdb" in notebook.run("%debug", answers=["p 'ipdb'", "q"]).stdout


@pytest.mark.parametrize("header", ["", "%%device 0 --stream s\n"])
def test_a_fault_that_is_met_while_a_value_is_displayed_has_its_report(notebook, header):
    notebook.run(
        "class Shown:\n    def __repr__(self): return repr(train(bad))\n    _repr_html_ = __repr__"
    )
    result = notebook.run(f"{header}Shown()")
    assert result.traceback.startswith("CUDARuntimeError: illegal memory access"), result.text
    assert result.text.count("while running kernel fault_700") == 1
    assert "Traceback" not in result.text


def test_an_arrays_own_display_meets_it_too(notebook):
    result = notebook.run("step(bad)\nx")
    assert len(result.errors) == 1 and ", in step" in result.traceback
    assert "noticed while a value was displayed" in notebook.run("%gpu error").text
    assert "Traceback" in notebook.run("%tb").traceback


def test_cleaning_up_that_fails_too_does_not_hide_the_report(notebook):
    result = notebook.run("try:\n    with gm.device(0): train(bad)\nfinally:\n    x.get()")
    assert "while running kernel fault_700" in result.traceback
    assert "Traceback" not in result.text


def test_an_error_that_cuda_survives_has_its_report_and_tb_its_traceback(notebook):
    result = notebook.run("cp.empty(1 << 42, 'b')")
    assert "Traceback" not in result.text and result.text.count("no restart is needed") == 1
    assert "Traceback" in notebook.run("%tb").traceback


def test_asserts_that_nobody_reports_are_still_shown_once(notebook):
    result = notebook.run("try: train(fails)\nexcept RuntimeError: __import__('time').sleep(0.5)")
    assert result.ok and result.text.count("i < 0") == 1


def test_a_kernel_that_is_sent_to_the_isolated_worker_stays_watched(notebook):
    result = notebook.run("%%device 0 --isolate\ntrain(bad)")
    assert result.traceback.startswith("CUDARuntimeError: illegal memory access"), result.text
    assert "%tb" not in result.text and "unharmed" in result.text
    stack = notebook.eval("[(f.function, f.cell) for f in gm.last_error().stack]")
    assert stack == [("step", 1), ("train", 1), ("<module>", result.count)]


def test_in_a_terminal(cp, child_env, tmp_path):
    cells = ["%load_ext gpumagic", SETUP + "import sys; step(ok)", "train(fails)"]
    cells.append("print('a terminal:', sys.stderr.isatty())")
    program = (
        "from IPython.terminal.interactiveshell import TerminalInteractiveShell as Shell\n"
        "shell = Shell.instance(simple_prompt=True)\n"
        f"for cell in {cells!r}: shell.run_cell(cell, store_history=True)"
    )
    reader, terminal = pty.openpty()
    env = child_env(IPYTHONDIR=str(tmp_path))
    subprocess.run([sys.executable, "-c", program], env=env, stdout=terminal, stderr=terminal)
    shown = without_colour(os.read(reader, 1 << 16).decode())
    assert "CUDARuntimeError: a device-side assert failed" in shown.strip().splitlines()[0]
    assert shown.count("i < 0") == 1 and "Traceback" not in shown
    assert ", in step" in shown and "a terminal: True" in shown


def test_an_error_that_wraps_the_fault_shows_the_report(notebook):
    cell = "try:\n    train(bad)\nexcept Exception as e:\n    raise ValueError('no luck') from e"
    lines = notebook.run(cell).text.splitlines()
    assert lines[0].startswith("CUDARuntimeError: illegal memory access")
    assert lines[-1] == "note: it came out as ValueError: no luck"


def test_a_bug_in_the_handler_keeps_its_traceback(notebook):
    text = notebook.run("try:\n    train(bad)\nexcept Exception:\n    pirnt('no luck')").text
    above, below = text.split("NameError: name 'pirnt' is not defined")
    assert "Traceback" in above and "while running kernel fault_700" in below


def test_a_redirection_around_the_first_call_ends_with_its_block(notebook):
    notebook.run("import contextlib, io, os, time")
    notebook.run("with contextlib.redirect_stderr(io.StringIO()) as kept: ok(*G)")
    notebook.run("os.system('echo later >&2'); time.sleep(0.3)")
    assert notebook.eval("kept.getvalue()") == ""
