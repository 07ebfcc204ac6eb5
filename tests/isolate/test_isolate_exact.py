"""An isolated cell leaves what a plain cell leaves, or says what differs."""

import os

import pytest

from notebook import extension_loaded

pytestmark = pytest.mark.unforked

ISOLATED = "%%device cpu --isolate\n"
SETUP = "import collections, itertools, os, random, sys, threading, time, numpy as np"
SLOTS = "class P:\n  __slots__ = 'x', '__y'\n  def set(self): self.x = self.__y = [1]\n"
THREAD = """\
a = np.zeros((9, 2)); col = a[:, 0]
def write():
    while not os.path.exists("go"): time.sleep(0.01)
    a[:, 1] = 7; open("done", "w").close()
threading.Thread(target=write).start()"""
WAIT = "col += 1; open('go', 'w').close()\nwhile not os.path.exists('done'): time.sleep(0.01)"
FOLDER = "class F:\n  def __del__(self): os.rmdir(self.name)\nos.mkdir('f'); f = F(); f.name = 'f'"
CACHE = """\
class C:
    def __init__(self): self.n, self.cache, self.lock = 0, {"old": 1}, threading.Lock()
    def __getstate__(self): return {"n": self.n}
    def __setstate__(self, state): self.__init__(); self.cache = {}; self.n = state["n"]
c = C(); lock = c.lock"""

# What comes earlier, the isolated cell, and what then holds.
CASES = {
    "shared list": ("d = {'c': [1]}; e = {'c': d['c']}", "d['c'].append(2)", "e['c'] == [1, 2]"),
    "a result": ("d = {'c': [1]}", "r = [d['c']]", "r[0] is d['c']"),
    "slots": (SLOTS + "p = P(); q = [p]", "p.set(); r = P(); r.set()", "q[0]._P__y == r.x == [1]"),
    "objects": (
        "o = np.empty(4, 'O'); v = o[::-2]",
        "v[0] = [5]; w = o[1:]",
        "o[3] is v[0] is w[2]",
    ),
    "thread": (THREAD, WAIT, "(a == [1, 7]).all()"),
    "seed": (
        "np.random.seed(0)",
        "r = np.random.rand()",
        "[r, np.random.rand()] == list(np.random.RandomState(0).rand(2))",
    ),
    "rand": (
        "from numpy.random import rand; np.random.seed(0)",
        "r = rand()",
        "[r, rand()] == list(np.random.RandomState(0).rand(2))",
    ),
    "random": (
        "random.seed(0); g = random.Random(0)",
        "r = random.random()",
        "(r, random.random()) == (g.random(), g.random())",
    ),
    "submodule": ("", "import xml.dom.minidom", "xml.dom.minidom.parseString('<a/>')"),
    "__del__": (FOLDER, "name = f.name; g = [f]", "time.sleep(0.3) or os.path.isdir('f')"),
    "finalize": (
        "import tempfile",
        "t = tempfile.TemporaryDirectory()",
        "time.sleep(0.3) or os.path.isdir(t.name)",
    ),
    "class": (
        "class K: n = 0; all = []",
        "K.n += 1; K.all.append(K())",
        "K.n == 1 and type(K.all[0]) is K",
    ),
    "getstate": (
        CACHE,
        "c.n = len(c.cache); c.cache.clear()",
        "(c.n, c.cache, c.lock) == (1, {}, lock)",
    ),
    "blanked": (
        "class B:\n  def __getstate__(self): return {**vars(self), 'kept': {}}\n"
        "b = B(); b.kept = {1: 1}",
        "b.kept[2] = 2",
        "b.kept == {1: 1, 2: 2}",
    ),
    "by name": ("key, wanted = 'wanted', [1]", "globals()[key].append(2)", "wanted == [1, 2]"),
    "iterator": ("i = iter([1, 2]); held = [i]", "next(i)", "next(held[0]) == 2"),
    "reshaped": (
        "a = np.zeros(4); held = [a]",
        "a.shape = 2, 2; a[1] = 1",
        "held[0].tolist() == [[0, 0], [1, 1]]",
    ),
    "masked": (
        "m = np.ma.array([1, 2], mask=[0, 0]); v = m.data",
        "m[0] = 5; m[1] = np.ma.masked",
        "v[0] == 5 and m.mask[1]",
    ),
    "open": ("from gzip import open", "kept = open.__module__", "kept == 'gzip'"),
}


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(gpus=0), SETUP) as notebook:
        yield notebook


def ok(notebook, cell):
    result = notebook.run(cell)
    assert result.ok, result.text
    return result


@pytest.mark.parametrize("case", CASES)
def test_it_leaves_what_a_plain_cell_would(notebook, case):
    earlier, cell, holds = CASES[case]
    ok(notebook, f"from builtins import open\n{earlier}")
    assert not ok(notebook, ISOLATED + cell).stderr
    assert notebook.eval(f"bool({holds})")


def test_an_edited_module_runs_its_new_code_and_keeps_its_variables(notebook):
    write = "pathlib.Path('own.py').write_text('seen = []\\ndef f(): seen.append({0}); return {0}')"
    ok(notebook, f"%load_ext autoreload\n%autoreload 2\nimport pathlib\n{write.format(1)}")
    ok(notebook, "import own; own.seen.append(0)")
    ok(notebook, ISOLATED + "own.f()")
    assert notebook.eval("own.seen") == [0, 1]
    ok(notebook, write.format(22) + "; os.utime('own.py', (time.time() + 9,) * 2)")
    assert ok(notebook, ISOLATED + "own.f()").value == "22"
    ok(notebook, "%autoreload 0")


def test_a_change_that_cannot_travel_is_named_and_the_others_stand(notebook):
    ok(notebook, "box = {'n': 0}")
    said = ok(notebook, ISOLATED + "box['lock'] = threading.Lock(); box['n'] = 1").stderr
    assert "a change to box could not come back" in said and notebook.eval("box") == {"n": 1}


def test_an_open_file_is_named(notebook):
    ok(notebook, "import io; file = io.open(os.devnull)")
    assert "variable file cannot travel" in notebook.run(ISOLATED + "file.read()").text


def test_a_traceback_has_the_source_of_the_notebooks_functions(notebook):
    ok(notebook, "def broken():\n    return 1 / (1 - 1)")
    assert "return 1 / (1 - 1)" in notebook.run(ISOLATED + "broken()").traceback


def test_a_part_of_a_cell_claims_no_more_than_its_own_lines(notebook):
    ok(notebook, "%device cpu --isolate")
    result = notebook.run("first = 1\n%gpu sync\n1 / 0")
    ok(notebook, "%device off")
    assert "no variable has changed from line 3 on." in result.text and notebook.eval("first") == 1


def test_an_interrupt_during_the_commit_says_that_the_changes_stand(notebook):
    state = "def __setstate__(self, s): os.getpid() == here and os.kill(here, 2)"
    ok(notebook, f"here = os.getpid()\nclass G(random.Random):\n  {state}\ng = G()")
    result = notebook.run(ISOLATED + "g.random(); done = 1")
    assert "changes stand" in result.text and "no variable" not in result.text
    assert notebook.eval("done") == 1


def test_an_earlier_cells_process_survives_a_later_exception(notebook):
    cell = "import subprocess; subprocess.Popen(['sleep', '60']).pid"
    pid = int(ok(notebook, ISOLATED + cell).value)
    assert not notebook.run(ISOLATED + "1 / 0").ok
    with open(f"/proc/{pid}/stat") as status:
        assert ") Z " not in status.read()
    os.kill(pid, 9)


def test_output_between_cells_is_bounded(notebook):
    flood = "def flood(os=os):\n  os.system('sleep 0.2')\n  for _ in range(3000): print('x' * 999)"
    ok(notebook, f"{flood}\n  os.mkdir('flooded')")
    ok(notebook, ISOLATED + "threading.Thread(target=flood).start()")
    ok(notebook, "while not os.path.exists('flooded'): time.sleep(0.05)\ntime.sleep(0.2)")
    result = ok(notebook, ISOLATED + "pass")
    assert len(result.stdout) < 200_000 and "dropped" in result.stderr
