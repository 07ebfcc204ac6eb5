"""--isolate with no GPU, in a real kernel."""

import os
import signal
import time
from pathlib import Path

import pytest

from notebook import extension_loaded

pytestmark = pytest.mark.unforked

ISOLATED = "%%device cpu:1 --isolate\n"
SETUP = "import ctypes, os, time, numpy as np"


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(gpus=0), SETUP) as notebook:
        yield notebook


def ok(notebook, cell):
    result = notebook.run(cell)
    assert result.ok, result.text
    return result


def worker_pid(notebook):
    return int(ok(notebook, ISOLATED + "os.getpid()").value)


def is_gone(pid):
    for _ in range(400):
        try:
            os.kill(pid, 0)
            if Path("/proc").exists() and ") Z " in Path(f"/proc/{pid}/stat").read_text():
                return True
        except OSError:
            return True
        time.sleep(0.025)
    return False


def test_it_runs_under_the_guard_in_one_warm_worker(notebook):
    assert worker_pid(notebook) == worker_pid(notebook) != notebook.pid
    assert ok(notebook, ISOLATED + "where()").value == "'cpu:1'"


def test_assignments_and_deletions_come_back(notebook):
    ok(notebook, "n, doomed, untouched = 2, 1, []; same = untouched")
    ok(
        notebook,
        ISOLATED + "n += 1\nmade = np.arange(4.0) * n\nhalf = made[2:]\ndel doomed\nuntouched",
    )
    ok(notebook, "half[0] = -1")
    assert notebook.eval("n, made.tolist(), 'doomed' in globals()") == (3, [0, 3, -1, 9], False)
    assert notebook.eval("untouched is same is _")


def test_arrays_change_in_place_so_that_aliases_and_views_see_it(notebook):
    ok(notebook, "x = np.zeros((3, 4)); alias, row, back = x, x[1], x[::-1, ::2]; box = {'x': x}")
    cell = "back[0] = 7\nseen = float(x[2, 0])\nbox['x'][1] += 1\ncolumn = x[:, 3]\nagain = x"
    ok(notebook, ISOLATED + cell)
    ok(notebook, "column[0] = 5")
    assert notebook.eval("alias.tolist()") == [[0, 0, 0, 5], [1, 1, 1, 1], [7, 0, 7, 0]]
    assert notebook.eval("seen, row.tolist(), x is alias is again is box['x']") == (
        7,
        [1] * 4,
        True,
    )


def test_odd_arrays_survive_the_trip(notebook):
    ok(
        notebook,
        "odd = [np.zeros((0, 3)), np.array(5), np.array(['a', None]), np.ones((2, 3)).T,"
        " np.zeros(2, 'i1,f8'), np.broadcast_to(1, 4), np.array(['2020'], 'M8[Y]'),"
        " np.ma.masked_less([1, 2], 2)]; flat = np.arange(6)",
    )
    ok(
        notebook,
        ISOLATED + "copies = [a.copy() for a in odd]\nflat.resize((2, 3))\nshown = repr(odd)",
    )
    assert notebook.eval("repr(copies) == repr(odd) == shown, flat.shape") == (True, (2, 3))


def test_other_mutable_inputs_change_in_place(notebook):
    ok(notebook, "log = first = [1]; kept = [log]")
    ok(notebook, ISOLATED + "log.append(2)")
    assert notebook.eval("log, first, kept") == ([1, 2], [1, 2], [[1, 2]])


def test_functions_and_classes_bring_what_they_use_and_share_the_cells_variables(notebook):
    ok(
        notebook,
        """
import dataclasses, functools, xml.dom.minidom
rate, calls = 2, 0
@functools.cache
def scaled(v):
    global calls
    calls += 1
    return v * rate
@dataclasses.dataclass
class Point:
    v: int
    def big(self): return scaled(self.v)
""",
    )
    cell = "rate = 10\np = Point(Point(3).big())\ndef now(): return rate\nxml.dom.minidom.Node;"
    assert ok(notebook, ISOLATED + cell).value is None
    ok(notebook, "rate = 100")
    assert notebook.eval("p == Point(30), p.big(), now(), calls") == (True, 3000, 100, 2)


def test_prints_displays_and_the_value_appear_as_usual(notebook):
    result = ok(
        notebook,
        ISOLATED + "import sys, asyncio\nfrom IPython.display import HTML\nprint('out')\n"
        "print('err', file=sys.stderr)\nos.system('echo child')\ndisplay(HTML('<b>hi</b>'))\n"
        "await asyncio.sleep(0)\n%time pass\n6 * 7",
    )
    assert result.stdout.startswith("out\n")
    assert "child\n" in result.stdout
    assert "Wall time" in result.stdout
    assert (result.stderr, result.displays[0]["text/html"]) == ("err\n", "<b>hi</b>")
    assert notebook.eval(f"Out[{result.count}]") == 42


@pytest.mark.parametrize(
    ("ending", "ename", "said"),
    [
        ("1 / 0", "ZeroDivisionError", "1 / 0"),
        ("gpumagic.launch(fail)", "LaunchError", "--->  4  gpumagic.launch(fail)"),
        ("ctypes.string_at(16)", "LaunchError", "line 4: ctypes.string_at(16)"),
        ("os._exit(3)", "LaunchError", "status 3"),
        ("print('asleep', flush=True); time.sleep(60)", "KeyboardInterrupt", ""),
    ],
)
def test_a_failure_changes_nothing_and_the_next_cell_gets_a_fresh_worker(
    notebook, ending, ename, said
):
    ok(notebook, "x, n = np.zeros(2), 0")
    before = worker_pid(notebook)
    notebook.start(f"{ISOLATED}x += 1\nn = new = 1\n{ending}")
    if ename == "KeyboardInterrupt":
        notebook.wait_for("asleep")
        notebook.interrupt()
    result = notebook.finish()
    assert [error["ename"] for error in result.errors] == [ename]
    assert said in result.traceback
    assert "no variable has changed" in result.traceback
    assert notebook.eval("x.tolist(), n, 'new' in globals()") == ([0, 0], 0, False)
    assert is_gone(before)
    assert worker_pid(notebook) != before


def test_a_variable_that_cannot_travel_is_named_before_anything_runs(notebook):
    ok(notebook, "import threading\nstate = {'lock': threading.Lock()}\ndef use(): return state")
    result = notebook.run(ISOLATED + "print('ran')\nuse()")
    assert "The variable state cannot travel" in result.traceback
    assert not result.stdout
    ok(notebook, ISOLATED + "state = 1\nstate + 1")  # its old value is not needed


def test_what_cannot_come_back_is_named_and_the_rest_does(notebook):
    ok(notebook, "with open(os.devnull) as f: pass")
    result = ok(
        notebook, ISOLATED + "with open(os.devnull, 'w') as f:\n    size = f.write('ab')\nf"
    )
    assert "f could not come back" in result.stderr
    assert "TextIOWrapper" in result.text
    assert notebook.eval("size, f.mode") == (2, "r")


def test_device_can_isolate_every_cell(notebook):
    assert ok(notebook, "%device cpu --isolate\nos.getpid()").value != str(notebook.pid)
    assert not notebook.run("lost = 1\nctypes.string_at(16)").ok
    assert (
        ok(notebook, "%device off\nos.getpid(), 'lost' in dir()").value
        == f"({notebook.pid}, False)"
    )


def test_the_worker_follows_the_directory_the_path_and_the_environment(notebook, tmp_path):
    worker_pid(notebook)
    (tmp_path / "later.py").write_text("answer = 42")
    ok(notebook, f"os.chdir({str(tmp_path)!r}); os.environ['LATER'] = 'set'; import later")
    assert ok(notebook, ISOLATED + "later.answer, os.environ['LATER']").value == "(42, 'set')"


def test_nothing_outlives_a_killed_kernel_even_in_the_middle_of_a_cell(child_env):
    shared = set(Path("/dev/shm").glob("*"))
    with extension_loaded(child_env(gpus=0), SETUP + "\nx = np.ones(2**20)") as notebook:
        worker = worker_pid(notebook)
        notebook.start(ISOLATED + "x; print('spinning', flush=True); sum(range(10**12))")
        notebook.wait_for("spinning")
        left = [p for p in set(Path("/dev/shm").glob("*")) - shared if p.stat().st_size >= 2**23]
        os.kill(notebook.pid, signal.SIGKILL)
        assert is_gone(worker)
    assert not left


@pytest.mark.parametrize(
    ("setup", "cell", "holds"),
    [
        ("n, m = 0, 'old'", "m = n; r = [n]", "(m, r) == (0, [0])"),
        ("g = np.random.Generator(np.random.SFC64(1))", "r = g.random()", "r != g.random()"),
        (
            "m = np.memmap('m', 'u1', 'w+', shape=2)",
            "m[:] = 7; m.flush()",
            "np.fromfile('m', 'u1')[0] == 7",
        ),
        ("", "made = np.memmap('n', 'u1', 'w+', shape=2)", "str(made.filename).endswith('n')"),
        (
            "h, c = [], []; d = {'h': h, 'c': c}",
            "d['h'].append(1)",
            "h == [1] and d['h'] is h and d['c'] is c",
        ),
        (
            "def pair():\n  n = 0\n  def up():\n    nonlocal n; n += 1\n  return up, lambda: n\n"
            "up, get = pair()",
            "up(); up(); seen = get()",
            "seen == get() == 2",
        ),
        ("v = 0", "v = 1\n\x0c\nv = 2\nv = 3", "v == 3"),
        ("model = 'trained'", "if 'model' not in globals(): model = 'new'", "model == 'trained'"),
        ("", "%env FROM_WORKER=1", "os.environ['FROM_WORKER'] == '1'"),
        (
            "class E(Exception):\n  def __init__(self, a, b): super().__init__(a)",
            "big = 5; err = E(1, 2)",
            "big == 5",
        ),
    ],
)
def test_no_change_is_silently_lost(notebook, setup, cell, holds):
    ok(notebook, setup)
    ok(notebook, ISOLATED + cell)
    assert notebook.eval(f"bool({holds})")


def test_a_variable_left_holding_an_object_that_cannot_change_in_place_is_named(notebook):
    ok(notebook, "inner = np.zeros(2); outer = {'inner': inner}")
    assert "outer still holds" in ok(notebook, ISOLATED + "inner.dtype = 'i8'").stderr
