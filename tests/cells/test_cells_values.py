"""A guarded cell is an ordinary cell: its value, its history and its syntax."""

import pytest

from notebook import extension_loaded

pytestmark = pytest.mark.unforked


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(gpus=0), "import asyncio, inspect") as notebook:
        yield notebook


@pytest.fixture(autouse=True)
def device_is_put_back(notebook):
    yield
    assert notebook.eval("where()") == "cpu:0"


def test_last_value_is_shown_once_and_nothing_else_is(notebook):
    result = notebook.run("%%device cpu:1\nplace = where()\nplace")
    assert result.ok
    assert result.text == result.value == "'cpu:1'"


def test_value_reaches_out_and_underscore_under_one_count(notebook):
    before = notebook.run("pass").count
    result = notebook.run("%%device cpu:1\n6 * 7")
    assert result.count == before + 1
    assert notebook.eval(f"Out[{result.count}], _, _{result.count}") == (42, 42, 42)
    assert notebook.run("pass").count == before + 2


@pytest.mark.parametrize("body", ["6 * 7;", "6 * 7;  # quiet", "6 * 7;\n\n", "None", "n = 1"])
def test_cell_that_would_show_no_value_shows_none(notebook, body):
    result = notebook.run(f"%%device cpu:1\n{body}")
    assert result.ok
    assert result.text == ""


def test_raw_history_holds_what_was_typed(notebook):
    cell = "%%device cpu:1\nn = 1\nn + 1"
    count = notebook.run(cell).count
    history = notebook.eval(f"get_ipython().history_manager.input_hist_raw[{count}:]")
    assert history == [cell]


def test_rerun_is_guarded_too(notebook):
    notebook.run("places = []")
    count = notebook.run("%%device cpu:1\nplaces.append(where())").count
    assert notebook.run(f"%rerun {count}").ok
    assert notebook.eval("places") == ["cpu:1", "cpu:1"]


def test_repr_runs_inside_the_guard(notebook):
    notebook.run("class Place:\n    def __repr__(self):\n        return where()")
    assert notebook.run("%%device cpu:1\nPlace()").value == "cpu:1"


def test_top_level_await_stays_guarded(notebook):
    result = notebook.run("%%device cpu:1\nawait asyncio.sleep(0.01)\nwhere()")
    assert result.value == "'cpu:1'"


def test_awaited_last_value_is_shown(notebook):
    assert notebook.run("%%device cpu:1\nawait asyncio.sleep(0, 42)").value == "42"


def test_import_star_fills_the_namespace(notebook):
    assert notebook.run("%%device cpu:1\nfrom colorsys import *").ok
    assert notebook.eval("rgb_to_hsv.__module__") == "colorsys"


def test_source_of_a_function_can_be_read_back(notebook):
    source = "def double(n):\n    return 2 * n\n"
    notebook.run(f"%%device cpu:1\n\nn = 0\n{source}")
    assert notebook.eval("inspect.getsource(double)") == source
    assert notebook.eval("double.__code__.co_firstlineno") == 4


def test_code_has_the_file_name_that_the_debugger_gives_the_cell(notebook):
    cell = "%%device cpu:1\nfile_name = inspect.currentframe().f_code.co_filename"
    notebook.run("from ipykernel.compiler import get_file_name")
    notebook.run(cell)
    assert notebook.eval("file_name") == notebook.eval(f"get_file_name({cell!r})")


def test_shell_escapes_and_line_magics_work_in_the_body(notebook):
    result = notebook.run("%%device cpu:1\n!echo from a shell\n%time place = where()\nplace")
    assert "from a shell" in result.stdout
    assert "Wall time" in result.stdout
    assert result.value == "'cpu:1'"


def test_cell_events_fire_once(notebook):
    notebook.run(
        "fired = []\n"
        "hooks = {name: lambda *_, name=name: fired.append(name) for name in\n"
        "         ['pre_execute', 'pre_run_cell', 'post_execute', 'post_run_cell']}\n"
        "for item in hooks.items(): get_ipython().events.register(*item)"
    )

    def events_around(cell):
        notebook.run("fired.clear()")
        notebook.run(cell)
        return notebook.run("print(fired)").stdout

    try:
        plain = events_around("1")
        assert "post_run_cell" in plain
        assert events_around("%%device cpu:1\n1") == plain
    finally:
        notebook.run("for item in hooks.items(): get_ipython().events.unregister(*item)")


def test_silent_cell_is_guarded_and_shows_nothing(notebook):
    result = notebook.run("%%device cpu:1\nsilent_place = where()\nsilent_place", silent=True)
    assert result.ok
    assert result.text == ""
    assert notebook.eval("silent_place") == "cpu:1"


@pytest.mark.parametrize("mode", ["all", "last", "last_expr", "none", "last_expr_or_assign"])
def test_each_interactivity_shows_what_a_plain_cell_shows(notebook, mode):
    bodies = [
        "1\n2",
        "1\nn = 3",
        "1\nfor i in (4, 5):\n    i",
        "1\n2;",
        "n = 1\nn += 1",
        "a, b = 1, 2",
    ]
    notebook.run(f"get_ipython().ast_node_interactivity = {mode!r}")
    try:
        plain = [notebook.run(body).values for body in bodies]
        guarded = [notebook.run(f"%%device cpu:1\n{body}").values for body in bodies]
    finally:
        notebook.run("get_ipython().ast_node_interactivity = 'last_expr'")
    assert guarded == plain
    assert any(plain) == (mode != "none")


@pytest.mark.parametrize(
    "body", ["n = 5\nglobal n\nn", "global n\nn = await asyncio.sleep(0.01, 5)\nn"]
)
def test_top_level_global_is_allowed(notebook, body):
    assert notebook.run(f"%%device cpu:1\n{body}").value == "5"


def test_no_names_are_left_behind(notebook):
    names = "sorted({*globals(), *vars(__import__('builtins'))})"
    before = notebook.eval(names)
    assert notebook.run("%%device cpu:1 --stream side\nonly_mine = 1", store_history=False).ok
    assert set(notebook.eval(names)) - set(before) == {"only_mine"}


def test_leading_string_is_no_header(notebook):
    assert notebook.run('"%%device cpu:1"\nwhere()').value == "'cpu:0'"


def test_header_inside_a_string_is_left_alone(notebook):
    result = notebook.run('%%device cpu:1\ntext = """\n%%device cpu:2\n"""\nwhere(), text')
    assert result.value == repr(("cpu:1", "\n%%device cpu:2\n"))


@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0.01)"])
def test_future_import_applies_and_persists(notebook, pause):
    notebook.run("flags = get_ipython().compile.flags")
    try:
        result = notebook.run(
            "%%device cpu:1\nfrom __future__ import annotations\n"
            f"def first(a: Unknown): pass\n{pause}\nwhere(), first.__annotations__"
        )
        assert result.value == repr(("cpu:1", {"a": "Unknown"})), result.text
        later = notebook.run("def second(b: Unknown): pass\nsecond.__annotations__")
        assert later.value == repr({"b": "Unknown"})
    finally:
        notebook.run("get_ipython().compile.flags = flags")


def test_future_import_alone_is_a_whole_cell(notebook):
    result = notebook.run("%%device cpu:1\nfrom __future__ import division")
    assert result.ok
    assert result.text == ""


def test_launches_have_ended_when_the_cell_does(notebook):
    notebook.run(
        "%%device cpu:1 --stream side\nimport time\nended = []\n"
        "gpumagic.launch(time.sleep, 0.2)\ngpumagic.launch(ended.append, True)"
    )
    assert notebook.eval("ended") == [True]
