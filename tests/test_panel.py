"""The widget and its poller, without a browser."""

import subprocess
import sys
import threading
import time

import pytest

import gpumagic
from gpumagic.panel import poller
from notebook import extension_loaded

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def pollers():
    return [thread for thread in threading.enumerate() if thread.name == "gpumagic-panel"]


def sent(panel):
    return panel.get_state()["_words"]


def wait_for_a_poll(machine, panel):
    machine.gpus[0].utilization += 1
    percent = machine.gpus[0].utilization
    wait_until(lambda: sent(panel)["gpus"][0]["utilization"]["percent"] == percent)


def run_python(program, env):
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_watching_the_panel_starts_no_cuda(machine):
    wait_for_a_poll(machine, gpumagic.Dashboard())
    assert not machine.initialized


def test_the_poller_makes_no_cuda_call_while_a_gpu_is_in_use(machine, cp):
    panel = gpumagic.Dashboard()
    with gpumagic.device(1, stream="s"):
        cp.empty(1 << 28, cp.float32)
        gpumagic.status()
        wait_for_a_poll(machine, panel)
        wait_for_a_poll(machine, panel)
        assert sent(panel)["device"] == "cuda:1"
        assert sent(panel)["gpus"][1]["memory"]["text"] == "1.0 / 16.0 GiB"
        assert [gpu["current"] for gpu in sent(panel)["gpus"]] == [False, True, False, False]
        assert ("s", "busy") in [(s["name"], s["state"]) for s in sent(panel)["streams"]]
    wait_until(lambda: all(s["state"] == "idle" for s in sent(panel)["streams"]))
    assert machine.calls_by_thread["MainThread"] > 0
    assert machine.calls_by_thread["gpumagic-panel"] == 0


def test_a_reading_that_goes_missing_becomes_na(machine):
    panel = gpumagic.Dashboard()
    machine.nvml_unsupported.add("Memory")
    wait_until(lambda: sent(panel)["gpus"][0]["memory"] == {"text": "n/a", "percent": None})
    wait_for_a_poll(machine, panel)


def test_an_unchanged_status_sends_nothing(machine):
    panel, changes = gpumagic.Dashboard(), []
    panel.observe(changes.append, names=["_words", "_paused"])
    reads = machine.calls["nvmlDeviceGetMemoryInfo"]
    wait_until(lambda: machine.calls["nvmlDeviceGetMemoryInfo"] >= reads + 3 * len(machine.gpus))
    assert changes == []


def test_panels_share_one_thread_which_ends_with_the_last_of_them():
    assert not poller.wanted()
    first, second = gpumagic.Dashboard(), gpumagic.Dashboard()
    assert [thread.daemon for thread in pollers()] == [True]
    first.close()
    assert poller.wanted()
    second.close()
    assert not poller.wanted()
    wait_until(lambda: not pollers())


def test_a_stopped_panel_says_so_and_a_new_one_is_live():
    old = gpumagic.Dashboard()
    poller.stop()
    assert not pollers()
    assert not poller.wanted()
    new = gpumagic.Dashboard()
    with gpumagic.device("cpu", stream="late"):
        wait_until(lambda: "late" in str(sent(new)["streams"]))
    assert "late" not in str(sent(old)["streams"])
    assert "Stopped" in old.get_state()["_paused"]


def test_the_static_views_and_the_poller_import_no_widget_package(child_env):
    program = (
        "import sys, gpumagic.panel.poller; gpumagic.status()._repr_html_(); "
        "gpumagic.panel.poller.stop(); print({'anywidget', 'ipywidgets'} & sys.modules.keys())"
    )
    assert run_python(program, child_env(gpus=0)) == "set()\n"


def test_a_terminal_gets_the_text_and_no_poller(child_env, tmp_path):
    program = (
        "import IPython; IPython.start_ipython(['--no-banner', '--colors=nocolor', "
        "'--ext=gpumagic', '-c', '%gpu panel\\nimport gpumagic.panel.poller as p; p.wanted()'])"
    )
    shown = run_python(program, child_env(gpus=0, IPYTHONDIR=str(tmp_path)))
    assert "Current device: cpu:0" in shown
    assert shown.strip().endswith("False")


@pytest.mark.unforked
def test_a_notebook_gets_the_widget_with_a_static_table_until_unloading(child_env):
    threads = "[t.name for t in __import__('threading').enumerate()]"
    with extension_loaded(child_env(gpus=0)) as notebook:
        (bundle,) = notebook.run("%%device cpu --stream work\n%gpu panel").displays
        assert bundle[WIDGET_VIEW]["model_id"]
        assert "<table" in bundle["text/html"]
        assert "work" in bundle["text/plain"]
        nested = notebook.run("import ipywidgets\ndisplay(ipywidgets.VBox([gpumagic.Dashboard()]))")
        assert WIDGET_VIEW in nested.displays[0]
        assert notebook.eval(threads).count("gpumagic-panel") == 1
        assert notebook.run("%unload_ext gpumagic").ok
        assert "gpumagic-panel" not in notebook.eval(threads)
