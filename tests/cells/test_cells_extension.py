"""The extension as a whole: loading, help, completion, the fallback and `%gpu`."""

import subprocess
import sys

import pytest

from notebook import Notebook, assert_refused, extension_loaded

pytestmark = pytest.mark.unforked

HEAVY = {"cupy", "torch", "numpy", "pynvml", "ipywidgets", "anywidget"}
HOOKS = (
    "[len(hooks) for shell in [get_ipython()] for hooks in [shell.ast_transformers, "
    "shell.input_transformers_cleanup, shell.input_transformers_post, "
    "*shell.events.callbacks.values()]]"
)


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(gpus=0)) as notebook:
        yield notebook


def test_loading_is_light_and_unloading_leaves_nothing(child_env):
    with Notebook(child_env(gpus=0)) as notebook:
        modules, hooks = "list(__import__('sys').modules)", notebook.eval(HOOKS)
        before = set(notebook.eval(modules))
        assert notebook.run("%load_ext gpumagic").text == ""
        imported = set(notebook.eval(modules)) - before
        assert "gpumagic" in imported
        assert not imported & {*HEAVY, "cuda.bindings.driver"}
        assert notebook.run("%%device cpu\n1").value == "1"

        assert notebook.run("%unload_ext gpumagic").text == ""
        assert notebook.eval(HOOKS) == hooks
        for cell in ["%%device cpu\nprint('ran')", "%gpu"]:
            result = notebook.run(cell)
            assert (result.status, result.stdout) == ("error", "")
            assert "not found" in result.text

        notebook.run("%load_ext gpumagic")
        assert notebook.run("%%device cpu\n2").value == "2"


def test_reloading_installs_nothing_twice_and_keeps_streams(notebook):
    cell = "%%device cpu:1 --stream kept\nwhere(), gpumagic.current_stream().handle"
    hooks, before = notebook.eval(HOOKS), notebook.run(cell).values
    for _ in range(2):
        assert notebook.run("%reload_ext gpumagic").ok
    assert notebook.eval(HOOKS) == hooks
    assert notebook.run(cell).values == before
    assert "cpu:1" in before[0]


@pytest.mark.parametrize(
    ("question", "words"),
    [("%%device?", ["--stream", "--priority", "cpu"]), ("%gpu?", ["panel", "error"])],
)
def test_help_lists_what_can_be_typed(notebook, question, words):
    result = notebook.run(question)
    assert result.ok
    for word in words:
        assert word in result.page + result.stdout


@pytest.mark.parametrize(
    ("typed", "match"),
    [
        ("%%devi", "%%device"),
        ("%%device cp", "cpu"),
        ("%%device cpu --st", "--stream"),
        ("%%device cpu --stream side --pr", "--priority"),
        ("%%device cpu --priority h", "high"),
        ("%%device cpu:1 --stream prefe", "prefetch"),
        ("%%device cpu:1\nlearning_r", "learning_rate"),
        ("%gpu pa", "panel"),
        ("%gpu error cl", "clear"),
    ],
)
def test_tab_completes(notebook, typed, match):
    notebook.run("%%device cpu:1 --stream prefetch\nlearning_rate = 0.1")
    assert match in notebook.complete(typed)


def test_configured_fallback_runs_on_the_cpu_and_says_so_once(notebook):
    cell = "%%device 3\nwhere(), gpumagic.array_module().__name__"
    notebook.run("default = %config GPUMagic.fallback")
    assert notebook.run('%config GPUMagic.fallback = "cpu"').text == ""
    try:
        first, second = notebook.run(cell), notebook.run(cell)
    finally:
        notebook.run("%config GPUMagic.fallback = default")
    assert first.value == second.text == repr(("cpu:3", "numpy"))
    assert "cpu:3" in first.stderr
    assert_refused(notebook, "%%device 3", "fallback")


def test_fallback_from_the_environment_waits_for_each_launch(child_env):
    with extension_loaded(child_env(gpus=0, GPUMAGIC_FALLBACK="cpu")) as notebook:
        result = notebook.run(
            "%%device cuda:1 --stream side\nimport time\nended = []\n"
            "gpumagic.launch(lambda: (time.sleep(0.1), ended.append(True)))\nwhere(), ended[:]"
        )
        assert result.value == repr(("cpu:1", [True]))
        assert "cpu:1" in result.stderr

        result = notebook.run("%%device 1\ngpumagic.launch(fail)\nprint('deferred')")
        assert (result.stdout, result.ename) == ("deferred\n", "LaunchError")
        assert_refused(notebook, "%%device tpu", "tpu")


def test_gpu_shows_devices_and_streams_as_html_and_text(notebook):
    notebook.run("%%device cpu:1 --stream '<b>loader</b>'\npass")
    result = notebook.run("%gpu")
    (bundle,) = [content["data"] for _, content in result.outputs if "data" in content]
    assert "cpu:1" in bundle["text/plain"]
    assert "<b>loader</b>" in bundle["text/plain"]
    assert "&lt;b&gt;loader" in bundle["text/html"]
    assert "<b>loader" not in bundle["text/html"]


def test_gpu_error_shows_the_last_error_until_it_is_cleared(notebook):
    count = notebook.run("%%device cpu:1\ngpumagic.launch(fail)").count
    shown = notebook.run("%gpu error")
    assert shown.ok
    assert "the launch went wrong" in shown.text
    assert f"In[{count}]" in shown.text
    assert "the launch went wrong" in notebook.run("%gpu").text

    assert notebook.run("%gpu error clear").ok
    assert notebook.eval("gpumagic.last_error()") is None
    assert "the launch went wrong" not in notebook.run("%gpu error").text


def test_gpu_panel_displays_a_widget(notebook):
    result = notebook.run("%gpu panel")
    (bundle,) = [
        content["data"] for _, content in result.outputs if "text/plain" in content.get("data", {})
    ]
    assert "application/vnd.jupyter.widget-view+json" in bundle


@pytest.mark.parametrize(
    ("line", "word"), [("%gpu pannel", "panel"), ("%gpu error claer", "clear")]
)
def test_misspelt_gpu_command_gets_one_short_message(notebook, line, word):
    assert_refused(notebook, line, word)


def test_guards_work_in_a_shell_without_a_kernel(child_env, tmp_path):
    script = """
from IPython import InteractiveShell
run = InteractiveShell.instance().run_cell
run("%load_ext gpumagic\\nimport asyncio, gpumagic")
bodies = ["await asyncio.sleep(0, str(gpumagic.current_device()))", "1;", "gpumagic.launch(len)"]
results = [run(f"%%device cpu:1\\n{body}", store_history=True) for body in bodies]
print([(result.result, type(result.error_in_exec).__name__) for result in results])
"""
    env = child_env(gpus=0, IPYTHONDIR=str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    expected = [("cpu:1", "NoneType"), (None, "NoneType"), (None, "LaunchError")]
    assert printed.splitlines()[-1] == repr(expected)
