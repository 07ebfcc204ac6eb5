"""Damaged headers and cells give gpumagic's own errors, or Python's for the same code."""

import ast
import collections
import random
import warnings

import pytest

from gpumagic.core.errors import UsageError
from gpumagic.shell import header
from interrupts import changes, state
from shells import Shell

pytestmark = pytest.mark.stress

WORDS = [*header.FLAGS, "cpu", "cpu:1", "cuda:9", "gpu", "0", "-1", "s", "high", "none", "default"]
WORDS += ["$n", "$text", "${n}", "{n}", "{pair}", "{thing}", "{empty}", "{deep}", "$missing"]
WORDS += ["{1/0}", "$thing.x", "9" * 30, "²", "٣", "\ud800", "--"]
SIGNS = [*" " * 12, *",,=:$#{}'\"\\-\t\0\N{EM DASH}é"]
VARIABLES = """
class Rude:
    def __repr__(self): raise OSError
n, text, pair, thing, empty, deep = 1, "cpu:1 --time", ["cpu:0", "cpu:1"], object(), [], [[0, [1]]]
rude, huge, loop = Rude(), 10**5000, []
loop.append(loop)
"""

HEADERS = ["%%device cpu", "%%device cpu:1 --stream s --trace", "%%device cpu --async --time"]
LINES = [
    *["x = 1", "x", "x;", "x += 1", "y: int = 2", "del x", "global x", "pass", "1 / 0", "# note"],
    *["", " ", "\f", "\\", "(", ")", "'''", '"doc"', "  x = 2", "\tx", ">>> x", "return", "break"],
    *["for i in range(2):\n    x = i", "for i, *j in ['ab']:\n    continue\nelse:\n    x"],
    *["while True:\n    break", "if x: 1", "else: 2", "def f():\n    yield", "class C: z = 1"],
    *["try:\n    x\nexcept* OSError:\n    pass", "try:\n    1\nfinally:\n    2", "lambda: x"],
    *["match 1:\n    case 1: x", "with memoryview(b''):\n    x", "[i for i in 'a']", "(w := 1)"],
    *["from __future__ import annotations", "from __future__ import (", "from math import *"],
    *["%time x = 1", "%%time", "%%device cpu:2", "%device", "yield", "é = 1", "\0"],
]


def damaged_header(chance):
    return "".join(chance.choice(WORDS) + chance.choice(SIGNS) for _ in range(chance.randrange(5)))


def test_a_header_is_read_or_refused(size):
    chance, variables, outcomes = random.Random(0), {}, collections.Counter()
    exec(VARIABLES, variables)
    for _ in range(size(5000, 500_000)):
        text = damaged_header(chance)
        try:
            header.parse(text, variables)
            outcomes["read"] += 1
        except UsageError as error:
            assert str(error), text
            outcomes["refused"] += 1
        except Exception as error:
            pytest.fail(f"{text!r} gave {type(error).__name__}")
    assert min(outcomes["read"], outcomes["refused"]) > outcomes.total() / 20


@pytest.mark.parametrize("text", ["{loop}", "{huge}", "cpu:{rude}"])
def test_a_value_that_has_no_text_is_refused(text):
    exec(VARIABLES, variables := {})
    with pytest.raises(UsageError):
        header.parse(text, variables)


def test_a_cell_with_a_damaged_header_runs_or_is_refused(size):
    chance, shell = random.Random(1), Shell(VARIABLES + "import gpumagic")
    shell.ok("%config GPUMagic.fallback = 'cpu'\nlast = None")
    ran, count = 0, size(150, 10_000)
    for number in range(count):
        text = damaged_header(chance).replace("\ud800", "")  # no front end can send one
        text = text.replace("--isolate", "--time")  # a worker would not have the simulator
        result = shell.run(f"%%device {text}\nlast = {number}")
        error = result.error_before_exec or result.error_in_exec
        assert error is None or isinstance(error, UsageError), (text, type(error))
        assert (shell.variables["last"] == number) == (error is None), text
        ran += error is None
    assert 0 < ran < count


def test_a_damaged_body_fails_under_a_header_only_if_it_fails_without_one(size):
    chance, shell = random.Random(2), Shell()
    transformers, ran = list(shell.ipython.ast_transformers), 0
    warnings.simplefilter("ignore")
    before = state()

    def failure(text):
        shell.variables["x"] = 0
        result = shell.run(text)
        return result.error_before_exec or result.error_in_exec

    for _ in range(size(200, 10_000)):
        body = "\n".join(chance.choices(LINES, k=chance.randint(1, 4)))
        text = f"{chance.choice(HEADERS)}\n{body}"
        error = failure(text)
        ran += error is None
        assert not changes(before), text
        assert shell.ipython.ast_transformers == transformers, text
        if error is not None and not isinstance(error, UsageError):
            plain = failure(body)
            # IPython compiles a plain cell's statements one by one, and so is more lenient.
            assert plain is not None or not is_one_module(body), (text, error)
    assert ran > 20


def is_one_module(body):
    try:
        compile(ast.parse(body), "<cell>", "exec")
    except (SyntaxError, ValueError):
        return False
    return True
