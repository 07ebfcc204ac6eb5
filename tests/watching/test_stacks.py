"""A fault gets the Python stack of the call that queued it, with nothing but %load_ext."""

import pytest

import gpumagic as gm
from gpumagic.watching import budget
from shells import KERNELS, Shell

SYNC = "cp.cuda.Device().synchronize()"
KINDS = {
    "RawKernel": "make = lambda name: lambda k=kernels.noop(name): k(*G)",
    "RawModule": """
def make(name):
    k = cp.RawModule(code=f'extern "C" __global__ void {name}() {{}}').get_function(name)
    return lambda: k(*G)""",
    "Elementwise": "make = lambda n: lambda k=cp.ElementwiseKernel('T x', 'T y', 'y = x', n): k(x)",
    "Reduction": """
def make(name):
    k = cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", name)
    return lambda: k(x)""",
    "cupyx.jit": """
from cupyx import jit
@jit.rawkernel()
def first(x): x[0] = 1
@jit.rawkernel()
def fault_700(x): x[0] = 1
@jit.rawkernel()
def third(x): x[0] = 1
make = lambda name: lambda k=globals()[name]: k[1, 1](x)""",
}


@pytest.fixture
def shell(cp):
    return Shell(KERNELS + "x = cp.zeros(4); ok.compile(); bad.compile(); old_bad.compile()")


def where():
    return [(frame.function, frame.cell, frame.line) for frame in gm.last_error().stack]


@pytest.mark.parametrize("kind", KINDS)
def test_the_second_of_three_launches_in_a_function_is_named(shell, machine, surfacing, kind):
    shell.ok(KINDS[kind] + "\none, two, three = map(make, ['first', 'fault_700', 'third'])")
    shell.ok("def step():\n    one()\n    two()\n    three()")
    error = shell.fails(f"y = 1\nstep()\n{SYNC}")
    record = gm.last_error()
    assert (record.kernel, record.cell, record.lines) == ("fault_700", error.cell, (2, 2))
    assert where() == [("<lambda>", 2, where()[0][2]), ("step", 3, 3), ("<module>", 4, 2)]
    assert "in step, In[3], line 3: two()" in record.messages
    assert "could also have caused" not in str(record) and not isinstance(error, gm.Error)


def test_a_function_in_a_file_is_named_with_its_source_and_the_calls_number(
    shell, surfacing, tmp_path, monkeypatch
):
    (tmp_path / "steps.py").write_text(
        "def run(kernels, G):\n    for k in kernels:\n        k(*G)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    shell.fails(f"import steps\nsteps.run([ok] * 9, G)\nsteps.run([ok, bad, ok], G)\n{SYNC}")
    record = gm.last_error()
    assert record.messages[1:4] == [
        "while running kernel fault_700",
        "in run, steps.py, line 3: k(*G)",
        "queued by In[2], line 3: steps.run([ok, bad, ok], G)",
    ]
    assert (record.stack[0].file, record.stack[0].text) == (str(tmp_path / "steps.py"), "k(*G)")


def test_calls_are_counted_for_each_line_in_each_cell(shell, machine, surfacing):
    shell.ok("def step():\n    ok(*G)\nfor _ in range(5): step()\n" + SYNC)
    machine.plant("noop", 700, at=11)
    shell.fails(f"for _ in range(4): step()\nfor _ in range(9):\n    step()\n{SYNC}")
    record = gm.last_error()
    assert record.messages[1] == "while running kernel noop (the 11th time this line ran)"
    assert record.lines == (2, 3) and "at In[3], line 3: step()" in record.messages


def test_a_stream_of_the_users_own_is_named_by_its_variable(shell, surfacing):
    shell.ok("side = cp.cuda.Stream(non_blocking=True)")
    shell.fails("with side:\n    ok(*G)\n    bad(*G)\nside.synchronize()")
    assert (gm.last_error().stream, where()) == ("side", [("<module>", 3, 3)])
    assert "could also have caused" not in str(gm.last_error())


@pytest.mark.gpus(2)
def test_a_call_on_another_gpu_than_the_guards_names_its_own(shell, surfacing):
    shell.fails("%%device 1 --stream s\nwith cp.cuda.Device(0):\n    bad(*G)")
    assert (gm.last_error().device, gm.last_error().stream) == (gm.Device("cuda:0"), "default")


def test_a_call_on_another_thread_is_named(shell, surfacing):
    shell.ok("import threading\ndef work():\n    bad(*G)")
    error = shell.fails(f"t = threading.Thread(target=work, name='w')\nt.start(); t.join()\n{SYNC}")
    assert (where(), gm.last_error().cell) == ([("work", 2, 3)], error.cell)
    assert 'queued by thread "w", during In[3]' in gm.last_error().messages


@pytest.mark.parametrize("header", ["", "%%device 0 --stream s\n", "%%device 0 --step\n"])
def test_a_fault_that_surfaces_cells_later_names_the_cell_that_queued_it(shell, surfacing, header):
    assert shell.run("def step():\n    bad(*G)\nstep()").success
    shell.ok("y = 1")
    shell.fails(f"{header}x.get()")
    assert (gm.last_error().cell, where()) == (2, [("step", 2, 2), ("<module>", 2, 3)])


@pytest.mark.parametrize("header", ["", "%%device 0\n"])
def test_unwatched_work_is_not_charged_to_the_calls_around_it(shell, surfacing, header):
    shell.ok("def step():\n    ok(*G)\n    old_bad(*G)\n    ok(*G)")
    shell.fails(f"{header}step()\n{SYNC}")
    record = gm.last_error()
    assert (record.kernel, record.stack, record.lines) == (None, (), (2, 2) if header else None)
    assert record.messages[1] == "after kernel noop, in step, In[2], line 2: ok(*G)"
    assert "while running" not in str(record) and "PyTorch" not in str(record)
    assert all(words in str(record) for words in ("C++ extension", "launch()", "annotate("))


def test_the_advice_to_wrap_an_unwatched_call_names_it(shell, surfacing):
    shell.ok("def step():\n    ok(*G)\n    gm.launch(old_bad, *G)\n    ok(*G)")
    shell.fails(f"step()\n{SYNC}")
    assert (gm.last_error().kernel, where()[0]) == ("fault_700", ("step", 2, 3))


def test_an_error_of_the_call_itself_gets_the_short_screen(shell, capsys):
    shell.ipython.InteractiveTB.set_mode("Context")
    error = shell.fails("def step():\n    ok((1,), (4096,), ())\nstep()")
    shown = capsys.readouterr().out
    assert "Traceback" not in shown and "while launching kernel noop" in shown
    assert "gpumagic/" not in shown and "hidden" not in shown
    assert (gm.last_error().cell, gm.last_error().sticky) == (error.cell, False)


LOOP = (
    "def loop(n, faulty):\n    for i in range(n):\n        ok(*G)\n        if i == faulty: bad(*G)"
)


@pytest.fixture
def spent(monkeypatch):
    """Ten calls are marked, and then no time is enough for another."""
    monkeypatch.setattr(budget, "EXACT_CALLS", 10)
    monkeypatch.setattr(budget, "_TIME_PER_MARK_TIME", 1e9)


def test_calls_beyond_the_budget_share_a_mark(shell, machine, spent):
    shell.ok(LOOP)
    shell.ok("loop(200, 150)")
    assert machine.calls["cuStreamWriteValue32"] == 22
    shell.fails(SYNC)
    record = gm.last_error()
    assert "calls 11-201" in record.messages[1] and "--trace" in str(record)
    assert record.messages[2:5] == [
        "  kernel noop, in loop, In[2], line 3: ok(*G)",
        "  kernel fault_700, in loop, In[2], line 4: if i == faulty: bad(*G)",
        "queued by In[3]",
    ]
    assert (record.kernel, record.stack, record.cell) == (None, (), 3)


def test_a_later_cells_work_is_not_taken_for_coalesced(shell, surfacing, spent):
    shell.ok(LOOP + "\nloop(50, None)")
    shell.fails(f"old_bad(*G)\n{SYNC}")
    assert "noop" not in str(gm.last_error())


@pytest.mark.parametrize(("flag", "verb"), [("--trace", "queued"), ("--step", "caused")])
def test_trace_and_step_lift_the_budget(shell, surfacing, spent, flag, verb):
    shell.ok(LOOP)
    shell.fails(f"%%device 0 {flag}\nloop(40, 30)")
    assert where() == [("loop", 2, 4), ("<module>", 3, 2)]
    assert f"{verb} by In[3], line 2: loop(40, 30)" in gm.last_error().messages


def test_step_needs_no_marks_to_name_a_call(shell, machine, surfacing):
    machine.can_write_values = False
    shell.ok(LOOP)
    shell.fails("%%device 0 --step\nloop(4, 2)")
    assert (gm.last_error().kernel, where()[0]) == ("fault_700", ("loop", 2, 4))


def test_each_cell_has_a_budget_of_its_own(shell, surfacing, spent):
    shell.ok(LOOP + "\nloop(50, None)")
    shell.fails(f"loop(3, 1)\n{SYNC}")
    assert gm.last_error().kernel == "fault_700"


@pytest.mark.parametrize(
    "timed",
    [
        "%timeit -n 50 -r 1 ok(*G)",
        "import timeit; timeit.timeit(lambda: ok(*G), number=50)",
        "from cupyx.profiler import benchmark; benchmark(ok, G, n_repeat=50)",
    ],
)
def test_timed_calls_get_no_marks_of_their_own(shell, machine, timed):
    shell.fails(f"{timed}\nbad(*G)\n{SYNC}")
    assert machine.calls["cuStreamWriteValue32"] == 3
    assert gm.last_error().kernel == "fault_700"


@pytest.mark.parametrize("stream", ["cp.cuda.Stream.null", "cp.cuda.Stream()"])
def test_a_marked_call_costs_four_driver_calls_and_no_wait(shell, machine, stream):
    def calls(kernel):
        shell.ok(f"s = {stream}; s.use(); {kernel}(*G)")
        machine.calls.clear()
        shell.variables["calls"] = machine.calls
        shell.ok(f"for _ in range(10): {kernel}(*G)\nmade = calls.copy()")
        return shell.variables["made"]

    extra = calls("ok") - calls("old_ok")
    assert extra.pop("cuCtxGetId") == 10  # one for each call, to notice a reset
    assert extra.total() <= 40 and extra["cuStreamWriteValue32"] == 20
    assert not any("Query" in name or "Synchronize" in name for name in extra)


def test_with_watching_off_only_guards_watch(shell, machine):
    shell.ok("%config GPUMagic.watch = False")
    shell.ok("ok(*G)")
    assert not machine.calls["cuStreamWriteValue32"]
    shell.fails("%%device 0\ndef step(): bad(*G)\nstep()")
    assert where()[0] == ("step", 4, 2)


def test_a_cell_under_time_keeps_its_lines_and_its_functions(shell, surfacing):
    shell.ok("%%time\ndef step():\n    bad(*G)")
    shell.run(f"%%time\n\ny = 1\nstep()\n{SYNC}")
    assert gm.last_error().messages[2:4] == [
        "in step, In[2], line 3: bad(*G)",
        "queued by In[3], line 4: step()",
    ]


def test_a_launch_in_an_asyncio_task_names_its_cell(shell, surfacing):
    shell.ok("import asyncio\nasync def job():\n    bad(*G)")
    shell.fails(f"asyncio.run(job())\n{SYNC}")
    assert gm.last_error().messages[2:4] == [
        "in job, In[2], line 3: bad(*G)",
        "queued by In[3], line 1: asyncio.run(job())",
    ]
