"""`%%device` beside other magics, other headers and nested executions."""

import pytest

from notebook import extension_loaded

pytestmark = pytest.mark.unforked

WRAPPERS = ["%%time", "%%capture captured", "%%timeit -n 1 -r 1"]


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(gpus=0)) as notebook:
        yield notebook


@pytest.fixture(autouse=True)
def device_is_put_back(notebook):
    notebook.run("places = []")
    yield
    assert notebook.eval("where()") == "cpu:0"


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("headers", ["%%device cpu:1\n{}", "{}\n%%device cpu:1"])
def test_body_runs_once_and_guarded_beside_another_cell_magic(notebook, headers, wrapper):
    result = notebook.run(headers.format(wrapper) + "\nplaces.append(where())")
    assert result.ok, result.text
    assert notebook.eval("places") == ["cpu:1"]


@pytest.mark.parametrize("headers", ["%%device cpu:1\n%%time", "%%time\n%%device cpu:1"])
def test_time_keeps_the_value(notebook, headers):
    result = notebook.run(f"{headers}\nwhere()")
    assert result.values == ["'cpu:1'"]
    assert result.stdout.count("Wall time") == 1


@pytest.mark.parametrize(
    "headers", ["%%device cpu:1\n%%capture captured", "%%capture captured\n%%device cpu:1"]
)
def test_capture_takes_the_output(notebook, headers):
    assert notebook.run(f"{headers}\nprint(where())").text == ""
    assert notebook.eval("captured.stdout") == "cpu:1\n"


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_failed_launch_below_another_magic_still_fails_the_cell(notebook, wrapper):
    result = notebook.run(f"%%device cpu:1\n{wrapper}\ngpumagic.launch(fail)")
    assert result.status == "error"
    assert result.ename == "LaunchError"


def test_inner_of_two_headers_wins_and_lines_still_count(notebook):
    result = notebook.run(
        "%%device cpu:1\n%%device cpu:2 --stream inner\n"
        "import sys\nwhere(), gpumagic.current_stream().name, sys._getframe().f_lineno"
    )
    assert result.values == [repr(("cpu:2", "inner", 4))]


def test_outer_of_two_headers_applies_too(notebook):
    result = notebook.run(
        "%%device cpu:1 --stream outer\n%%device cpu:2\ngpumagic.current_stream('cpu:1').name"
    )
    assert result.value == "'outer'"


def test_run_cell_in_the_body_inherits_the_guard(notebook):
    result = notebook.run(
        "%%device cpu:1\nget_ipython().run_cell('places.append(where())')\nwhere()"
    )
    assert result.values == ["'cpu:1'"]
    assert notebook.eval("places") == ["cpu:1"]


def test_guarded_run_cell_in_the_body_nests(notebook):
    notebook.run(
        "%%device cpu:1\nget_ipython().run_cell('%%device cpu:2\\nplaces.append(where())')\n"
        "places.append(where())"
    )
    assert notebook.eval("places") == ["cpu:2", "cpu:1"]


def test_direct_call_runs_guarded_and_returns_the_value(notebook):
    result = notebook.run(
        "returned = get_ipython().run_cell_magic('device', 'cpu:1', 'kept = where()\\nkept')"
    )
    assert result.text == ""
    assert notebook.eval("returned, kept") == ("cpu:1", "cpu:1")


def test_direct_call_raises_a_failed_launch(notebook):
    result = notebook.run(
        "try:\n    get_ipython().run_cell_magic('device', 'cpu:1', 'gpumagic.launch(fail)')\n"
        "except gpumagic.LaunchError as error:\n    print(error.device)"
    )
    assert result.text == "cpu:1\n"


def test_with_block_nests_in_a_guarded_cell(notebook):
    notebook.run(
        "%%device cpu:1\nwith gpumagic.device('cpu:2', stream='side'):\n"
        "    places.append((where(), gpumagic.current_stream().name))\nplaces.append(where())"
    )
    assert notebook.eval("places") == [("cpu:2", "side"), "cpu:1"]


def test_switch_made_by_the_body_is_undone(notebook):
    result = notebook.run(
        "%%device cpu:1\nstray = gpumagic.DeviceGuard('cpu:2')\nstray.__enter__()\nwhere()"
    )
    assert result.value == "'cpu:2'"
