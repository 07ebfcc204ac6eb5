"""Guarded cells beside earlier cells, other transformers, and the kernel's end."""

import ast
import subprocess
import sys

import pytest

from shells import Shell

SLOW = """\
import time, numpy as np, gpumagic as gm
class Data: x = np.zeros(1)
data, x = Data(), Data.x
def slow(array): time.sleep(0.2); array += 1
"""


@pytest.mark.parametrize("second", ["Data.x", "data.x", "x"])
def test_async_cells_that_share_a_class_attribute_take_turns(second):
    shell = Shell(SLOW + "seen = []")
    shell.ok("%%device cpu --stream a --async\ngm.launch(slow, Data.x)")
    shell.ok(f"%%device cpu --stream b --async\ngm.launch(seen.extend, {second})")
    assert shell.ok("seen") == [1]


def test_a_cell_after_a_reload_waits_for_earlier_work():
    shell = Shell(SLOW)
    shell.ok("%%device cpu --stream a --async\ngm.launch(slow, x)")
    shell.ok("%reload_ext gpumagic")
    assert shell.ok("x[0]") == 1


def test_a_launched_function_can_have_a_block_on_another_stream():
    shell = Shell(SLOW + "on_b = gm.device('cpu', stream='b')(lambda: gm.launch(slow, x))")
    shell.ok("%%device cpu --stream a\ngm.launch(slow, x); gm.launch(on_b)")
    assert shell.ok("%%device cpu --stream b\nx[0]") == 2


def test_an_automagic_works_under_a_header():
    shell = Shell()
    assert shell.ok("%%device cpu\npwd") == shell.ok("pwd")
    assert shell.ok("pwd = 3") is None and shell.ok("%%device cpu\npwd") == 3


class Negator(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.Constant(-node.value) if type(node.value) is int else node


class Wrapper(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.List([node], ast.Load()) if type(node.value) is not str else node


@pytest.mark.parametrize("transformer", [Negator, Wrapper])
def test_a_later_transformer_sees_only_the_users_code(transformer):
    shell = Shell()
    shell.ipython.ast_transformers.append(transformer())
    plain = shell.ok("12")
    shell.ok("%device cpu")
    assert shell.ok("12") == shell.ok("%%device cpu\n12") == plain != 12


def test_the_last_async_cells_failure_is_printed_at_the_end(child_env):
    cell = "%%device cpu --stream a --async\ngm.launch(lambda: time.sleep(0.3) or 1 / 0)"
    program = f"from shells import Shell; Shell({SLOW!r}).ok({cell!r})"
    done = subprocess.run([sys.executable, "-c", program], env=child_env(0), capture_output=True)
    assert b"ZeroDivisionError" in done.stderr and b"%gpu sync" in done.stderr
