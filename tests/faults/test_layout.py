"""The screen that replaces a traceback: its layout, its colours, and the advice on it."""

import os
import pickle
import pty
import subprocess
import sys

import pytest

import gpumagic as gm
from gpumagic.core.report import Blame, Kind, Line, Report, Statement
from gpumagic.faults import message_stack, screen
from notebook import extension_loaded, without_colour
from shells import KERNELS, Shell

pytestmark = pytest.mark.gpus(1)
SAXPY = """\
import cupy as cp, numpy as np
saxpy = cp.RawKernel(r'''
extern "C" __global__ void saxpy(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i <= n) {
        out[i] = 2 * x[i];
    }
}''', "saxpy")
def run(n):
    x, out = cp.empty(n, "f"), cp.empty(n, "f")
    saxpy((4,), (256,), (x, out, np.int32(n)))
"""
SCREEN = """\
BoundsError: kernel saxpy reads x[1000], but x has 1,000 elements

  In[2], line 6, in kernel saxpy
        5      if (i <= n) {
  --->  6          out[i] = 2 * x[i];
        7      }
  by thread (232, 0, 0) of block (3, 0, 0), and no other
  in run, In[2], line 11:  saxpy((4,), (256,), (x, out, np.int32(n)))
  queued by In[3], line 1:  run(1000)

help: the last valid index is 999. Look for <= in place of <, or for x[i + 1].
note: CUDA is still usable, but out may hold a partial result."""
INDIRECT = """\
code = 'extern "C" __global__ void hop(float** p) { (*p)[1LL << 34] = 1; }'
x = cp.empty(1, "f")
pointer = cp.asarray([x.data.ptr], "u8")
def hop():
    junk = [cp.cuda.Event(), cp.RawModule(code=code)]
    junk[1].get_function("hop")((1,), (1,), (pointer,))
"""


def raw(result):
    return "\n".join(result.errors[0]["traceback"])


@pytest.mark.unforked
def test_a_notebooks_screen_is_coloured_unless_colours_are_off(child_env):
    with extension_loaded(child_env(COLUMNS=""), "%gpu check on") as notebook:
        notebook.run(SAXPY)
        coloured = raw(notebook.run("run(1000)"))
        assert without_colour(coloured) == SCREEN
        blamed = next(line for line in coloured.split("\n") if "--->" in line)
        assert "\x1b[32m2\x1b[" in blamed  # the number in the source
        assert "Traceback" in notebook.run("%tb").text
        notebook.run("import os; os.environ['NO_COLOR'] = '1'")
        assert "\x1b" not in raw(notebook.run("run(1000)"))
        notebook.run("del os.environ['NO_COLOR']\n%colors nocolor")
        assert "\x1b" not in raw(notebook.run("run(1000)"))


@pytest.mark.unforked
def test_a_script_gets_colour_and_wrapping_only_in_a_terminal(child_env, tmp_path):
    (script := tmp_path / "a.py").write_text(f"{SAXPY}run(1000)")
    command = [sys.executable, "-m", "gpumagic", "run", "--check", script]
    env = child_env(COLUMNS="50", TERM="xterm")
    piped = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert "\x1b" not in piped and SCREEN.split("\n")[-2] in piped
    reader, writer = pty.openpty()
    subprocess.run(command, env=env, stderr=writer)
    shown = os.read(reader, 1 << 16).decode()
    assert "\x1b[31mBoundsError" in shown
    assert max(map(len, without_colour(shown).splitlines())) <= 50
    assert (
        piped.partition("help:")[2].split() == without_colour(shown).partition("help:")[2].split()
    )


def test_a_deep_stack_is_folded_to_fit_and_the_record_has_it_whole(cp, capsys):
    shell = Shell(f"%gpu check on\n{SAXPY}def deep(n):\n    return deep(n - 1) if n else run(1000)")
    capsys.readouterr()
    shell.fails("deep(40)")
    shown = capsys.readouterr().out.strip()
    assert len(shown.splitlines()) <= 25 and "more frames" in shown and "line 1:  deep(40)" in shown
    assert sum("in deep," in line for line in gm.last_error().messages) == 41


def test_control_characters_in_the_users_text_stay_text():
    frame = Line("f\x1b[2J", "a.py", 1, "print('\x1b[31m')", None)
    blame = Blame(frames=[frame], blocks=["epoch \x1b]0;x\x07"], statement=Statement("In[1]", "\r"))
    found = screen.Screen("Error", Report(Kind.FATAL, "\x9b1m", blame=blame), ["\x08"])
    shown = screen.render(found, screen.Style(80, has_colour=False, has_magics=True))
    assert all(line.isprintable() for line in shown.split("\n")) and r"\x1b[31m" in shown


@pytest.mark.parametrize(
    ("count", "word"), [(2, "2nd"), (3, "3rd"), (11, "11th"), (21, "21st"), (1012, "1,012th")]
)
def test_the_count_is_an_ordinal(count, word):
    assert f"(the {word} time this line ran)" in message_stack.activity(
        Blame(call="f", count=count)
    )


def test_raw_evidence_is_in_the_record_but_not_on_a_placed_faults_screen(cp, capsys):
    Shell(KERNELS).fails("bad(*G)\ncp.cuda.runtime.deviceSynchronize()")
    shown, record = capsys.readouterr().out, str(gm.last_error())
    for evidence in ("noticed later", 'on stream "default"'):
        assert evidence in record and evidence not in shown


def test_a_pickled_error_leaves_its_report_behind(cp):
    error = Shell(f"%gpu check on\n{SAXPY}").fails("run(1000)")
    stored = pickle.dumps(error)
    assert b"core.report" not in stored and str(pickle.loads(stored)) == str(error)


def test_check_is_turned_on_and_off_and_lists_its_kernels(cp, capsys):
    shell = Shell(SAXPY + INDIRECT.replace("1LL << 34", "0"))
    shell.ok("%gpu check\nrun(1000)\n%gpu check on")
    assert "--check, --races and --nan are off" in capsys.readouterr().out
    assert shell.ipython.magics_manager.registry["GPUMagic"].check
    assert isinstance(shell.fails("run(1000)"), gm.BoundsError)
    shell.ok("hop()\ncp.ReductionKernel('T x', 'T y', 'x', 'a + b', 'y = a', '0', 'add')(x);")
    capsys.readouterr()
    shell.ok("%gpu check")
    _, full, partial, none = capsys.readouterr().out.splitlines()
    assert full == "checked fully: saxpy" and partial.startswith("checked partly: hop (")
    assert none.startswith("not checked inside: add (")
    shell.ok("%gpu check off\nrun(1000)")


def test_help_fits_a_screen_and_names_every_command_and_flag(capsys):
    from gpumagic.shell import commands, header

    Shell("%gpu help")
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 24
    assert all(
        word in shown for name in commands.COMMANDS for word in name.split() if word != "help"
    )
    assert {flag for flag in header.FLAGS if flag not in shown} == {"--priority", "--after"}


@pytest.mark.unforked
def test_a_fault_that_check_cannot_catch_comes_first_and_advises_no_check(child_env):
    with extension_loaded(child_env(early=True), f"import cupy as cp\n{INDIRECT}") as notebook:
        notebook.run("%gpu check on")
        result = notebook.run("hop()")
    assert "Traceback" not in result.text and "Exception ignored" not in result.text
    assert "--check could not catch it: some of its accesses" in result.traceback
    assert "%gpu check on" not in result.traceback and "--isolate" in result.traceback


@pytest.mark.parametrize("flag", ["--trace", "--step"])
def test_a_flag_that_is_on_is_not_advised(cp, flag):
    shell = Shell(KERNELS + "side = cp.cuda.Stream(non_blocking=True)")
    shell.fails(f"%%device 0 {flag}\nfor i in range(2):\n    with side: old_bad(*G)")
    assert not any(flag in note for note in gm.last_error().notes if note.startswith("help:"))
