"""Out of memory: the report accounts for the whole GPU, and its help works when followed."""

import re

import pytest

import gpumagic as gm
from shells import KERNELS, Shell

MIB = 2**20
SETUP = f"{KERNELS}new = lambda mib: cp.empty(mib * {MIB}, 'b')\n"
HEADERS = pytest.mark.parametrize("header", ["%%device 0\n", ""], ids=["guarded", "plain"])


@pytest.fixture
def shell(cp, machine):
    machine.gpus[0].total = 100 * MIB
    return Shell(SETUP)


def report_of(shell, cell):
    shell.fails(cell)
    return str(gm.last_error())


@HEADERS
@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("cell", "gpu"), [("new(200)", 0), ("with cp.cuda.Device(1): new(200)", 1)]
)
def test_the_gpu_that_ran_out_is_named_and_not_the_fullest(shell, machine, header, cell, gpu):
    machine.gpus[1].total = 100 * MIB
    shell.ok(f"with cp.cuda.Device({1 - gpu}): other = new(50)")
    assert f"cannot allocate 200.0 MiB on cuda:{gpu}," in report_of(shell, header + cell)


@HEADERS
def test_a_retry_is_told_of_the_last_traceback(shell, header):
    shell.ok("x = new(1)\ndef train(size):\n    a = new(size)\n    b = new(size)")
    shell.fails(f"{header}train(60)")
    report = report_of(shell, f"{header}train(45)")
    assert "holders: a, an array of shape (62914560,) in train, kept by the last trace" in report
    assert report.count("help:") == 1
    assert "variables 1.0 MiB; the rest of the libraries' pools 60.0 MiB; free 39.0 MiB" in report
    assert "help: %gpu free releases the 60.0 MiB" in report
    shell.ok("%gpu free")
    shell.ok(f"{header}train(45)")


@HEADERS
def test_what_pins_a_block_is_named_and_only_the_rest_is_promised(shell, header, capsys):
    shell.ok("big = new(70); del big; small = new(1)")
    shell.ok("%gpu memory")
    printed = capsys.readouterr().out
    assert "69.0 MiB  cuda:0  free, but in one block with small" in printed
    assert "releases" not in printed
    report = report_of(shell, f"{header}new(80)")
    assert "Delete small, and run %gpu free" in report
    shell.ok("del small\n%gpu free")
    shell.ok(f"{header}new(80);")


@pytest.mark.parametrize("own_id", [None, 4_000_000], ids=["host", "container"])
def test_memory_outside_the_pools_is_this_processs(shell, machine, own_id, capsys):
    machine.gpus[0].own_id = own_id
    shell.ok(f"theirs = cp.cuda.runtime.malloc(90 * {MIB})")
    assert "the rest of this process 90.0 MiB" in report_of(shell, "new(20)")
    shell.ok("%gpu free")
    assert "this process holds 90.0 MiB" in capsys.readouterr().out


@HEADERS
@pytest.mark.parametrize(
    ("own_id", "words"),
    [(None, "other processes hold most of cuda:0"), (4_000_000, "hold little of cuda:0")],
)
def test_a_gpu_that_others_filled_leads_to_an_empty_one(shell, machine, header, own_id, words):
    machine.gpus[0].others, machine.gpus[0].own_id = {1: 90 * MIB}, own_id
    shell.ok("x = new(1)")
    report = report_of(shell, f"{header}new(20)")
    assert words in report and "smaller batch" not in report
    shell.ok(re.search("Use (%device 1)", report)[1])
    shell.ok("new(20);")


def test_others_do_not_hide_what_this_notebook_can_free(shell, machine):
    machine.gpus[0].others = {1: 55 * MIB}
    report = report_of(shell, "def f(): a = new(40); new(20)\nf()")
    assert "other processes" in report and "%gpu free releases the 40.0 MiB" in report


def test_a_pools_limit_is_not_blamed_on_others(shell, machine):
    machine.gpus[0].others = {1: 55 * MIB}
    report = report_of(shell, f"cp.get_default_memory_pool().set_limit({MIB}); new(2)")
    assert report.endswith("raise it with its set_limit().") and "hold most" not in report
    shell.ok(f"cp.get_default_memory_pool().set_limit({9 * MIB}); new(2);")


def test_a_saved_exception_and_garbage_are_accounted_for(shell):
    shell.ok("def f(): a = new(60); 1 / 0\ntry: f()\nexcept Exception as e: saved = e")
    assert "the largest holders: saved (60.0 MiB)" in report_of(shell, "new(60)")
    shell.ok("del saved\n%gpu free\nimport gc; gc.disable(); c = [new(60)]; c.append(c); del c")
    # CuPy's pool would collect the garbage itself.
    assert "help: call gc.collect()" in report_of(shell, f"cp.cuda.runtime.malloc(60 * {MIB})")


def test_all_of_an_objects_names_are_listed_and_lost(shell):
    shell.ok("class Model: pass\nmodel = Model(); model.w = new(60); best = model")
    assert "model, best (60.0 MiB)" in report_of(shell, "new(60)")
    assert "Lost with it: model, best" in report_of(shell, "%%device 0\nbad(*G)")


@pytest.mark.parametrize(
    "cell",
    ["%run {script}\ndel made", "%time new(8)", "%%capture shown\nnew(8)", "[new(8)]"],
)
def test_free_finds_each_of_ipythons_references(shell, cp, tmp_path, cell):
    script = tmp_path / "script.py"
    script.write_text(f"import cupy\nmade = cupy.empty(8 * {MIB}, 'b')")
    shell.ipython.display_formatter.formatters["text/plain"].for_type(
        cp.ndarray, lambda value, printer, cycle: printer.text("array")
    )
    shell.run(cell.format(script=script))
    assert cp.get_default_memory_pool().total_bytes() == 8 * MIB
    shell.ok("%gpu free")
    assert cp.get_default_memory_pool().total_bytes() == 0


def test_free_releases_the_output_of_a_cell_that_has_stored_an_exception(shell, cp):
    shell.ipython.display_formatter.formatters["text/plain"].for_type(
        cp.ndarray, lambda value, printer, cycle: printer.text("array")
    )
    shell.run("try: import optional\nexcept ImportError as error: stored = error\nnew(8)")
    shell.ok("later = 1")
    assert cp.get_default_memory_pool().total_bytes() == 8 * MIB
    shell.ok("%gpu free")
    assert cp.get_default_memory_pool().total_bytes() == 0


@pytest.mark.gpus(2)
@pytest.mark.parametrize(("less", "chosen"), [(1000, 1), (2000, 0)])
def test_auto_prefers_an_idle_gpu_to_one_that_is_a_little_emptier(machine, less, chosen):
    machine.gpus[0].utilization = 90
    for gpu in machine.gpus[1:]:
        gpu.others = {1: (less + gpu.index) * MIB}
    with gm.device("auto"):
        assert gm.current_device().index == chosen


def test_a_cache_that_starves_a_call_outside_the_pool_is_to_be_freed(shell):
    shell.ok("a = new(80); del a")
    report = report_of(shell, "cp.cuda.runtime.malloc(50 * 2**20)")
    assert "holders: CuPy's cache (80.0 MiB)" in report and "%gpu free releases the 80.0" in report


def test_odd_keys_are_neither_hashed_nor_taken_for_names(shell, capsys):
    shell.ok(
        "class Key:\n    def __hash__(self): print('hashed'); return 1\n"
        "b = Key(); b.outs = [new(1) for _ in range(9)]; vars(b)[None] = []\n"
        "def f(odd): 1 / 0"
    )
    shell.fails("f({Key(): 1})")
    capsys.readouterr()
    shell.ok("%gpu memory")
    listed = capsys.readouterr().out
    assert "b.outs, a list of 9 arrays" in listed and "hashed" not in listed
