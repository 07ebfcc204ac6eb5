"""What people type in a header: the spellings that work, and the answer to those that cannot."""

import pytest

from notebook import assert_refused, extension_loaded

pytestmark = pytest.mark.unforked

SETUP = """
index, place, name = 1, "cpu:1", "side"
settings = {"device": gpumagic.Device("cpu:1")}
elsewhere = gpumagic.stream("theirs", device="cpu:2")

def state():
    return where(), gpumagic.current_stream().name
"""


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(gpus=0), SETUP) as notebook:
        yield notebook


@pytest.mark.parametrize(
    "arguments",
    [
        "cpu:1 --stream side",
        "CPU:1 --stream side",
        "cpu:1 --stream=side",
        "--stream side cpu:1",
        "  cpu:1\t--stream   side  ",
        "'cpu:1' --stream \"side\"",
        "cpu:1 --stream='side'",
        "cpu:1 --stream side  # it's the $second {one}",
        "$place --stream $name",
        "cpu:$index --stream {name}",
        "cpu:{index * 3 - 2} --stream side",
        "{settings['device']} --stream side",
    ],
)
def test_spelling_of_the_arguments_is_understood(notebook, arguments):
    result = notebook.run(f"%%device {arguments}\nstate()")
    assert result.text == repr(("cpu:1", "side"))


@pytest.mark.parametrize(
    "cell",
    [
        "%%device cpu:1\r\nn = 1\r\nwhere()\r\n",
        "%%device cpu:1\n    n = 1\n    where()",
        "%%device cpu:1\n>>> n = 1\n>>> where()",
        "  %%device cpu:1\n  where()",
        "\n\n%%device cpu:1\nwhere()",
        "# a comment\n%%device cpu:1\nwhere()",
        "#@title Train\r\n\r\n# more\r\n%%device cpu:1\r\nwhere()",
    ],
)
def test_layout_of_the_cell_is_understood(notebook, cell):
    assert notebook.run(cell).text == "'cpu:1'"


@pytest.mark.parametrize("above", ["# one\n", "# one\n\n# three\n", "\n# two\n", "\n\n"])
def test_lines_keep_the_numbers_that_the_editor_shows(notebook, above):
    cell = f"{above}%%device cpu:1\nimport sys\nsys._getframe().f_lineno"
    assert notebook.run(cell).value == str(len(cell.splitlines()))


def test_comment_is_not_evaluated(notebook):
    notebook.run("evaluated = []")
    assert notebook.run("%%device cpu:1  # {evaluated.append(1)}\npass").ok
    assert notebook.eval("evaluated") == []


def test_named_stream_is_made_once_and_is_no_variable(notebook):
    cell = "%%device cpu:1 --stream kept\ngpumagic.current_stream().handle"
    handle = notebook.eval("gpumagic.stream('kept', device='cpu:1').handle")
    assert notebook.run(cell).value == notebook.run(cell).value == str(handle)
    assert notebook.eval("'kept' in globals()") is False


def test_variable_that_holds_no_stream_is_only_a_name(notebook):
    assert notebook.run("%%device cpu:1 --stream index\nstate()").value == repr(("cpu:1", "index"))
    assert notebook.eval("index") == 1


def test_stream_variable_brings_its_device_and_is_announced_once(notebook):
    notebook.run("mine = gpumagic.stream('other', device='cpu:3')")
    first, second = (notebook.run("%%device --stream mine\nstate()") for _ in range(2))
    assert first.value == second.text == repr(("cpu:3", "other"))
    assert "mine" in first.text


def test_high_priority_makes_a_more_urgent_stream(notebook):
    result = notebook.run(
        "%%device cpu:1 --stream urgent --priority high\n"
        "gpumagic.current_stream().priority < gpumagic.stream('calm').priority"
    )
    assert result.value == "True"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("0", ["cpu", "fallback"]),
        ("cuda", ["cpu", "fallback"]),
        ("", ["cpu", "fallback"]),
        ("cpu:1 --straem side", ["--straem", "--stream"]),
        ("cpu:1 --stream", ["--stream"]),
        ("cpu:1 --stream side --priority urgent", ["high"]),
        ("cpu:1 side", ["side"]),
        ("tpu:1", ["tpu:1", "cpu"]),
        ("cpu:-2", ["cpu:-2"]),
        ("'cpu:1", ["quot"]),
        ("$nope", ["nope", "defined"]),
        ("cpu:1 --stream $nope", ["nope", "defined"]),
        ("{nope + 1}", ["nope"]),
        ("cpu:1 --stream elsewhere", ["cpu:1", "cpu:2"]),
    ],
)
def test_bad_header_gets_one_short_message(notebook, arguments, words):
    assert_refused(notebook, f"%%device {arguments}", *words)
    assert notebook.eval("where()") == "cpu:0"


def test_bad_inner_header_puts_the_outer_one_back(notebook):
    assert_refused(notebook, "%%device cpu:1\n%%device tpu", "tpu")
    assert notebook.eval("where()") == "cpu:0"


def test_bad_header_is_refused_in_a_cell_that_awaits(notebook):
    assert_refused(notebook, "%%device tpu\nimport asyncio\nawait asyncio.sleep(0)", "tpu")


def test_bad_header_is_refused_below_another_magic(notebook):
    notebook.run("body_ran = False")
    result = notebook.run("%%time\n%%device tpu\nbody_ran = True")
    assert "tpu" in result.text
    assert not notebook.eval("body_ran")


@pytest.mark.parametrize("body", ["", "\n", "\n# nothing yet\n"])
def test_header_without_a_body_is_still_checked(notebook, body):
    assert notebook.run(f"%%device tpu{body}").status == "error"
