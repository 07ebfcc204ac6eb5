"""%gpu memory, %gpu free and the out-of-memory report."""

import gc
import weakref

import pytest

import gpumagic as gm
from gpumagic.memory import holders
from notebook import extension_loaded
from shells import KERNELS, Shell

MIB = 2**20
SETUP = f"{KERNELS}new = lambda mib: cp.empty(mib * {MIB}, 'b')\n"


@pytest.fixture
def shell(cp):
    return Shell(SETUP)


def sizes(shell):
    return {str(h.label): h.size // MIB for h in holders.census(shell.variables).holders}


def test_variables_are_listed_largest_first_with_views_counted_once(shell, capsys):
    shell.ok("""
class Slotted:
    __slots__ = ("w",)
def closure(kept):
    return lambda: kept
x = new(8); view = x[5:]
model = Slotted(); model.w = {"layers": [new(1) for _ in range(16)]}
_private = closure(new(4).data)
_ = new(2)
""")
    assert list(sizes(shell).items()) == [("model", 16), ("x, view", 8), ("_private", 4), ("_", 2)]
    shell.ok("%gpu memory")
    assert capsys.readouterr().out.splitlines()[0].split() == ["16.0", "MiB", "cuda:0", "model"]
    shell.ok("%gpu free")
    assert sum(sizes(shell).values()) == 30


def test_the_search_runs_no_user_code_and_keeps_nothing_alive(shell):
    shell.ok("""
touched = []
class Meta(type):
    def __getattribute__(cls, name):
        if not name.startswith("__"):
            touched.append(name)
        return super().__getattribute__(name)
class Trap(dict, metaclass=Meta):
    def __getattribute__(self, name): touched.append(name)
    def __iter__(self): touched.append("iter")
    def __len__(self): touched.append("len")
    def __eq__(self, other): touched.append("eq")
class Array(cp.ndarray):
    data = property(lambda self: touched.append("data"))
trap = Trap(a=new(1))
own = new(2).view(Array)
touched.clear()
""")
    assert sizes(shell) == {"own": 2, "trap": 1}
    assert shell.variables["touched"] == []
    alive = weakref.ref(shell.variables.pop("own"))
    gc.collect()
    assert alive() is None


def test_a_huge_namespace_stops_the_search_but_not_before_the_top_level(shell, capsys):
    shell.ok("huge = [[[i]] for i in range(400_000)]\nloop = []; loop.append(loop)\nlast = new(3)")
    shell.ok("%gpu memory")
    printed = capsys.readouterr().out
    assert "3.0 MiB  cuda:0  last" in printed
    assert "stopped early" in printed


@pytest.mark.gpus(2)
def test_looking_and_freeing_start_nothing_and_touch_no_other_gpu(shell, machine):
    shell.ok("%gpu memory\n%gpu free")
    assert not machine.initialized
    shell.ok("%%device 1\nx = new(1); new(4);")
    assert sizes(shell) == {"CuPy's cache": 4, "x": 1}
    shell.ok("%gpu free")
    assert (machine.contexts, sizes(shell)) == ([1], {"x": 1})


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_free_releases_every_hidden_holder_in_a_real_kernel(child_env):
    with extension_loaded(child_env(), SETUP) as notebook:
        notebook.run("class Shown:\n    def __init__(self): self.array = new(16)\nkept = new(1)")
        number = notebook.run("41 + 1").count
        shown = notebook.run("Shown()").count
        notebook.run("def step():\n    batch = new(8)\n    raise ValueError\nstep()")
        notebook.run("def step():\n    batch = new(32)\n    raise ValueError\nstep()")
        notebook.run("new(2);")
        listed = notebook.run("%gpu memory").stdout
        assert f"16.0 MiB  cuda:0  Out[{shown}]  (no variable)" in listed
        assert (
            "batch, an array of shape (33554432,) in step, kept by the last traceback  (no var"
            in listed
        )
        freed = notebook.run("%gpu free").stdout
        assert "came back; this notebook holds 1.0 MiB. %debug has lost its frames" in freed
        assert notebook.eval(f"cp.get_default_memory_pool().total_bytes(), Out[{number}]") == (
            MIB,
            42,
        )
        notebook.run("7")
        assert notebook.eval("_, kept.size") == (7, MIB)


@pytest.mark.parametrize("header", ["%%device 0\n", ""])
def test_after_running_out_of_memory_a_smaller_batch_succeeds(shell, machine, header, capsys):
    machine.gpus[0].total = 100 * MIB
    shell.ok("weights = new(20)\ndef train(size):\n    a = new(size)\n    b = new(size)")
    shell.fails(f"{header}train(60)")
    report = str(gm.last_error())
    assert "of shape (62914560,) in train (60.0 MiB); weights (20.0 MiB)" in report
    assert "%gpu free" in report
    assert "20.0 MiB  weights" in capsys.readouterr().out
    shell.ok("%gpu free")
    shell.ok("%%device 0\ntrain(35)")


@pytest.mark.filterwarnings("error::FutureWarning")
def test_free_reaches_what_the_exception_itself_and_a_large_output_hold(shell):
    shell.ok(
        "class Big:\n    def __init__(self): self.rows = [[i] for i in range(30_000)] + [[new(4)]]"
    )
    shell.ok("Big()")
    shell.run("new(8).shap")
    shell.ok("%gpu free")
    assert sizes(shell) == {}


def test_a_displayed_array_that_outlives_reset_out_is_named_and_freed(shell, cp):
    shell.ok("class Shown:\n    a = None\nx = Shown(); x.a = new(8)\nx")
    shell.ok("del x\n%reset -f out")
    assert sizes(shell)["_"] == 8
    shell.ok("%gpu free")
    assert cp.get_default_memory_pool().used_bytes() < MIB
