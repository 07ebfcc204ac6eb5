"""The widget and its poller, without a browser."""

import json
import subprocess
import sys
import threading
import time

import pytest

import gpumagic
import sample_kernels as kernels
from gpumagic.panel import frames, poller, shell_thread, viewers
from gpumagic.runtime import pending
from notebook import extension_loaded
from shells import KERNELS, Shell

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(poller, "INTERVAL", 0.02)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def pollers():
    return [thread for thread in threading.enumerate() if thread.name == "gpumagic-panel"]


def sent(panel):
    return {name.lstrip("_"): value for name, value in panel.get_state().items()}


def tell(panel, **content):
    """What a view in the browser sends."""
    panel._handle_custom_msg(content, [])


def opened_in(shell):
    """Only a kernel's panels are live, and this shell has none."""
    panel = gpumagic.Dashboard()
    shell_thread.attach(shell.ipython)
    poller.add(panel)
    return panel


def reads_during_a_pause(machine):
    time.sleep(10 * poller.INTERVAL)  # for a poll that is under way
    before = machine.calls["nvmlDeviceGetMemoryInfo"]
    time.sleep(10 * poller.INTERVAL)
    return machine.calls["nvmlDeviceGetMemoryInfo"] - before


def wait_for_a_poll(machine, panel):
    machine.gpus[0].utilization += 1
    percent = machine.gpus[0].utilization
    wait_until(lambda: sent(panel)["gpus"][0]["utilization"] == f"{percent}%")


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
        assert sent(panel)["gpus"][1]["memory"] == "1.0 / 16.0 GiB"
        assert [gpu["current"] for gpu in sent(panel)["gpus"]] == [False, True, False, False]
        row = sent(panel)["streams"].index(["s", "cuda:1", "normal"])
        assert str(row) in sent(panel)["work"]
    wait_until(lambda: not sent(panel)["work"])
    assert machine.calls_by_thread["MainThread"] > 0
    assert machine.calls_by_thread["gpumagic-panel"] == 0


def test_a_reading_that_goes_missing_becomes_na(machine):
    panel = gpumagic.Dashboard()
    machine.nvml_unsupported.add("Memory")
    wait_until(lambda: sent(panel)["gpus"][0]["memory"] == "n/a")
    wait_for_a_poll(machine, panel)


def test_an_unchanged_status_sends_only_the_plots_samples(machine):
    panel, changes = gpumagic.Dashboard(), []
    panel.observe(lambda change: changes.append(change.name), names=panel.keys)
    reads = machine.calls["nvmlDeviceGetMemoryInfo"]
    wait_until(lambda: machine.calls["nvmlDeviceGetMemoryInfo"] >= reads + 3 * len(machine.gpus))
    assert set(changes) <= {"_sample"}


def test_the_poller_rests_until_a_view_is_in_sight(machine):
    panel = gpumagic.Dashboard()
    tell(panel, view="a", state="hidden")
    assert reads_during_a_pause(machine) == 0
    tell(panel, view="b", state="visible")
    wait_for_a_poll(machine, panel)
    tell(panel, view="b", state="gone")
    assert reads_during_a_pause(machine) == 0
    panel.close()
    wait_until(lambda: not pollers())


def test_the_poller_rests_when_a_view_falls_silent(machine, monkeypatch):
    panel = gpumagic.Dashboard()
    tell(panel, view="a", state="visible")
    wait_for_a_poll(machine, panel)
    monkeypatch.setattr(viewers, "LEASE", 0)
    assert reads_during_a_pause(machine) == 0


def test_a_hidden_view_is_fed_during_a_cell_since_it_cannot_say_that_it_is_back(machine):
    shell = Shell("")
    panel = opened_in(shell)
    tell(panel, view="a", state="hidden")
    shell.variables["poll"] = lambda: wait_for_a_poll(machine, panel)
    shell.ok("poll()")
    assert reads_during_a_pause(machine) == 0


def test_pools_are_sampled_at_a_cells_end_and_only_while_a_panel_is_open(machine, cp):
    shell = Shell(KERNELS)
    machine.gpus[1].used += 1 << 30
    shell.ok("%%device 1\nkept = cp.empty(2 << 30, 'b')")
    assert gpumagic.status().gpus[1].memory_live is None
    panel, contexts = opened_in(shell), list(machine.contexts)
    shell.ok("%%device 1\ncp.empty(4 << 30, 'b'); pass")
    split = [("2.0 GiB", 12.5), ("4.0 GiB", 25), ("1.0 GiB", 6.2)]
    wait_until(lambda: sent(panel)["gpus"][1]["split"] == split)
    assert "(arrays 2.0 GiB, cache 4.0 GiB, other 1.0 GiB)" in repr(panel)
    machine.nvml_unsupported.add("Memory")
    without_nvml = ["2.0 GiB", "4.0 GiB", "n/a"]
    wait_until(lambda: [size for size, _ in sent(panel)["gpus"][1]["split"]] == without_nvml)
    assert (machine.contexts, machine.calls_by_thread["gpumagic-panel"]) == (contexts, 0)
    panel.close()
    shell.ok("pass")
    assert gpumagic.status().gpus[1].memory_live is None


def test_cells_and_buttons_start_no_cuda(machine):
    shell = Shell("")
    panel = opened_in(shell)
    shell.ok("%%device cpu\npass")
    for action in ("sync", "free", "clear"):
        tell(panel, action=action, press=action)
        assert sent(panel)["outcomes"][-1]["press"] == action
        assert not sent(panel)["outcomes"][-1]["failed"]
    assert not machine.initialized


def test_a_press_that_arrives_on_another_thread_acts_on_the_shells(machine, cp):
    shell = Shell(KERNELS)
    panel = opened_in(shell)
    shell.ok("%%device 0\ncp.empty(1 << 30, 'b'); pass")
    press = {"action": "free", "press": "1"}
    subshell = threading.Thread(target=tell, args=[panel], kwargs=press, name="subshell")
    subshell.start()
    subshell.join()
    assert machine.gpus[0].used >= 1 << 30
    shell.ok("pass")
    assert machine.gpus[0].used < 1 << 30
    assert machine.calls_by_thread["subshell"] == 0


def test_sync_shows_a_fault_in_the_panel(cp):
    panel = gpumagic.Dashboard()
    kernels.run(kernels.illegal_address())
    tell(panel, action="sync", press="1")
    assert sent(panel)["outcomes"][-1]["failed"]
    assert "illegal memory access" in sent(panel)["outcomes"][-1]["text"]
    assert sent(panel)["error"]["fatal"]


def test_history_and_updates_stay_bounded(machine, monkeypatch):
    monkeypatch.setattr(frames, "_SAMPLE_INTERVAL", 0)
    shell = Shell("")
    for number in range(frames.KEPT_SAMPLES + 20):
        shell.ok(f"%%device cpu --stream s{number % 8}\npass")
        frame = frames.take()
    assert len(json.dumps(frame)) < 5000
    assert len(sent(gpumagic.Dashboard())["history"]) == frames.KEPT_SAMPLES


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
        assert "work" in bundle["text/plain"] and "\nAs of 2" in bundle["text/plain"]
        nested = notebook.run("import ipywidgets\ndisplay(ipywidgets.VBox([gpumagic.Dashboard()]))")
        assert WIDGET_VIEW in nested.displays[0]
        assert notebook.eval(threads).count("gpumagic-panel") == 1
        assert notebook.run("%unload_ext gpumagic").ok
        assert "gpumagic-panel" not in notebook.eval(threads)


def test_the_clear_button_also_clears_a_failure_that_no_cell_has_raised():
    shell = Shell("import gpumagic")
    panel = opened_in(shell)
    shell.ok("%%device cpu --async\ngpumagic.launch(int, 'x')")
    for each in pending.running():
        each.wait_on_host(gpumagic.DeviceType.CPU)
    tell(panel, action="clear", press="1")
    shell.ok("pass")
    assert gpumagic.last_error() is None
