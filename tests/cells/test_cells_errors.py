"""How a guarded cell fails: tracebacks, errors at its end, interrupts and the debugger."""

import re
import time

import pytest

from notebook import extension_loaded

pytestmark = pytest.mark.unforked


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(gpus=0), "import asyncio, sys, time") as notebook:
        yield notebook


@pytest.fixture(autouse=True)
def nothing_outlives_the_cell(notebook):
    yield
    assert notebook.eval("where()") == "cpu:0"
    assert notebook.run("%%device cpu:1\npass").ok


def marked_lines(traceback):
    """The line number and the code that each frame's arrow points at."""
    return [(int(n), code) for n, code in re.findall(r"^-*> +(\d+) +(.*)$", traceback, re.M)]


@pytest.mark.parametrize("blank_lines", [0, 1, 3])
def test_exception_gives_one_traceback_at_its_own_line(notebook, blank_lines):
    result = notebook.run("%%device cpu:1\n" + "\n" * blank_lines + "n = 0\n1 / n\nn = 1")
    assert result.status == "error"
    assert [error["ename"] for error in result.errors] == ["ZeroDivisionError"]
    assert marked_lines(result.traceback) == [(3 + blank_lines, "1 / n")]
    assert re.search(rf"In ?\[{result.count}\]|ipykernel_\d+", result.traceback)
    assert "skipping hidden" not in result.traceback
    assert notebook.eval("n") == 0


def test_exception_in_the_last_expression_has_no_wrapper_frame(notebook):
    result = notebook.run("%%device cpu:1\nn = 0\n1 / n")
    assert marked_lines(result.traceback) == [(3, "1 / n")]
    assert notebook.eval("sys.last_traceback.tb_next.tb_next") is None


def test_ordinary_exception_gets_no_note_and_is_no_last_error(notebook):
    notebook.run("%gpu error clear")
    assert notebook.run("%%device cpu:1\n1 / 0").ename == "ZeroDivisionError"
    assert notebook.eval("getattr(sys.last_value, '__notes__', [])") == []
    assert notebook.eval("gpumagic.last_error()") is None


def test_syntax_error_names_its_line_and_runs_nothing(notebook):
    result = notebook.run("%%device cpu:1\nprint('ran')\nn = = 1")
    assert [error["ename"] for error in result.errors] == ["SyntaxError"]
    assert result.stdout == ""
    assert notebook.eval("sys.last_value.lineno") == 3


@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0.01)"])
def test_failed_launch_fails_its_own_cell(notebook, pause):
    result = notebook.run(f"%%device cpu:1 --stream side\n{pause}\ngpumagic.launch(fail)\nn = 1")
    assert result.status == "error"
    assert [error["ename"] for error in result.errors] == ["LaunchError"]
    for part in ["the launch went wrong", f"In[{result.count}], line 3", '"side"', "cpu:1"]:
        assert part in result.errors[0]["evalue"]
        assert part in result.traceback
    assert notebook.eval("type(sys.last_value.__cause__).__name__") == "ValueError"
    assert notebook.eval("gpumagic.last_error().cell") == result.count


def test_annotations_join_the_message_stack(notebook):
    result = notebook.run(
        "%%device cpu:1\nwith gpumagic.annotate('epoch ' + '3'):\n"
        "    with gpumagic.annotate('batch ' + '12'):\n        gpumagic.launch(fail)"
    )
    assert result.traceback.index("batch 12") < result.traceback.index("epoch 3")


def test_value_is_withheld_when_a_launch_has_failed(notebook):
    result = notebook.run("%%device cpu:1\ngpumagic.launch(fail)\n42")
    assert [error["ename"] for error in result.errors] == ["LaunchError"]
    assert result.value is None


def test_error_at_the_end_aborts_the_queued_cell(notebook):
    notebook.run("queued_ran = False")
    notebook.start("%%device cpu:1\ntime.sleep(0.3)\ngpumagic.launch(fail)", stop_on_error=True)
    notebook.start("queued_ran = True")
    assert notebook.finish().ename == "LaunchError"
    assert notebook.finish().status == "aborted"
    while notebook.run("pass").status == "aborted":
        pass
    assert not notebook.eval("queued_ran")


def test_failure_during_cleanup_is_shown_as_a_note_on_the_first_exception(notebook):
    result = notebook.run("%%device cpu:1\ngpumagic.launch(fail)\n1 / 0")
    assert [error["ename"] for error in result.errors] == ["ZeroDivisionError"]
    assert "the launch went wrong" in result.text


def test_interrupt_fails_the_cell(notebook):
    notebook.start("%%device cpu:1\nprint('started', flush=True)\nwhile True: time.sleep(0.01)")
    notebook.wait_for("started")
    notebook.interrupt()
    result = notebook.finish()
    assert result.status == "error"
    assert [error["ename"] for error in result.errors] == ["KeyboardInterrupt"]


def test_interrupt_during_await_ends_as_in_a_plain_cell(notebook):
    def interrupted(header):
        # The loop prints, so the cell is suspended by the time the interrupt is sent.
        # The naps are short because ipykernel 6 notices an interrupt only when its loop wakes.
        notebook.start(
            f"{header}asyncio.get_running_loop().call_soon(lambda: print('started', flush=True))\n"
            "while True: await asyncio.sleep(0.01)"
        )
        notebook.wait_for("started")
        notebook.interrupt()
        result = notebook.finish()
        return result.status, [error["ename"] for error in result.errors]

    plain = interrupted("")
    assert plain[0] == "error"
    assert interrupted("%%device cpu:1\n") == plain


def test_interrupt_breaks_the_wait_at_the_end(notebook):
    notebook.run("import threading\ngate = threading.Event()")
    notebook.start("%%device cpu:1\ngpumagic.launch(gate.wait)\nprint('queued', flush=True)")
    notebook.wait_for("queued")
    time.sleep(0.3)  # so that the interrupt lands in the wait, not in the body
    notebook.interrupt()
    result = notebook.finish()
    notebook.run("gate.set()")
    assert [error["ename"] for error in result.errors] == ["KeyboardInterrupt"]


def test_system_exit_ends_the_cell_but_not_the_kernel(notebook):
    result = notebook.run("%%device cpu:1\nsys.exit(3)")
    assert result.status == "error"
    assert result.ename == "SystemExit"


def test_tb_shows_the_traceback_again(notebook):
    notebook.run("%%device cpu:1\nn = 0\n1 / n")
    assert marked_lines(notebook.run("%tb").traceback) == [(3, "1 / n")]


def test_debug_opens_in_the_frame_that_raised(notebook):
    notebook.run("%%device cpu:1\ndef divide(top):\n    return top / 0\ndivide(21)")
    result = notebook.run("%debug", answers=["p top * 1000", "up", "q"])
    assert "21000" in result.stdout
    assert marked_lines(result.stdout) == [(3, "return top / 0"), (4, "divide(21)")]


def test_cell_does_not_run_unguarded_when_its_header_was_not_applied(notebook):
    notebook.run(
        "body_ran = False\ntransformers = get_ipython().ast_transformers[:]\n"
        "get_ipython().ast_transformers.clear()"
    )
    result = notebook.run("%%device cpu:1\nbody_ran = where()")
    notebook.run("get_ipython().ast_transformers[:] = transformers")
    assert (result.status, notebook.eval("body_ran")) in [("error", False), ("ok", "cpu:1")]
