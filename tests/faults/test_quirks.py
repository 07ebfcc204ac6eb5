"""The product tells the truth whichever way a driver answers what CUDA leaves open."""

import pytest

import gpumagic as gm
from children import run_python
from gpumagic.faults import blame
from gpumagic.memory import holders, walk
from notebook import extension_loaded
from shells import KERNELS, Shell

SETUP = f"""{KERNELS}
fails, slow = kernels.failed_assert(), kernels.spin(50)
def warm_up():
    for kernel in (ok, bad, fails, slow):
        kernel.compile()
"""


@pytest.fixture
def shell(cp, machine):
    return Shell(SETUP)


@pytest.mark.parametrize("ending", ["slow(*G)", "slow(*G)\ncp.cuda.Device().synchronize()"])
def test_marks_that_go_on_after_an_assert_place_nothing(shell, machine, surfacing, ending):
    machine.quirks.marks_after_assert = True
    shell.fails(f"%%device 0 --stream s\nwarm_up()\nfails(*G)\nok(*G)\n{ending}")
    record = gm.last_error()
    assert "the marks cannot place it" in str(record) and "--step" in str(record)
    assert "came from work without marks" not in str(record)
    assert record.kernel is None
    assert record.lines is None or record.lines[0] <= 3 <= record.lines[1]


def test_step_places_an_assert_all_the_same(shell, machine, surfacing):
    machine.quirks.marks_after_assert = True
    shell.fails("%%device 0 --step\nok(*G)\nfails(*G)\nok(*G)")
    assert (gm.last_error().lines, gm.last_error().kernel) == ((3, 3), "fault_710")


def test_marks_that_stop_at_an_assert_place_it(shell, machine, surfacing):
    machine.quirks.marks_after_assert = False
    shell.fails("%%device 0\nwarm_up()\nfails(*G)\nok(*G)\ncp.cuda.Device().synchronize()")
    assert (gm.last_error().lines, gm.last_error().kernel) == ((3, 3), "fault_710")


@pytest.mark.parametrize("flags", ["", "--stream s"])
def test_the_second_gpu_of_a_header_keeps_its_lines(shell, machine, surfacing, flags):
    machine.quirks.marks_need_context = machine.quirks.others_survive = True
    shell.fails(f"%%device 0,1 {flags}\ny = 1\nwith gm.DeviceGuard(1): bad(*G)\ny = 2")
    assert (gm.last_error().lines, gm.last_error().device) == ((3, 3), gm.Device("cuda:1"))


@pytest.mark.parametrize("survive", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        "%%device 1 --stream s\nbad(*G)",
        "%device 1 --stream s\nbad(*G)",
        "cp.cuda.Device(1).use(); bad(*G); cp.cuda.Stream.null.synchronize()",
    ],
)
def test_the_host_can_be_saved_when_dead_contexts_answer_nothing(shell, machine, fault, survive):
    machine.quirks.sticky_context_calls, machine.quirks.others_survive = True, survive
    shell.ok("x = cp.zeros(1)")
    error = shell.fails(fault)
    assert "could not put back" not in "".join(getattr(error, "__notes__", ()))
    assert gm.last_error().code == 700
    assert shell.ok("%%device cpu\n6 * 7") == 42
    assert gm.current_device() in (gm.Device("cuda:0"), gm.Device("cuda:1"))
    for cell in ("%gpu", "%gpu memory", "%gpu free", "%device off", "%device cpu", "saved = 1"):
        shell.ok(cell)


@pytest.mark.parametrize("warm", [False, True])
def test_an_async_cell_returns_at_once_after_its_warm_up(shell, machine, warm):
    machine.quirks.lazy_loading = True
    shell.ok("slow = kernels.spin(1500); slow.compile()" + "; ok.compile()" * warm)
    shell.ok("%%device 0 --stream a --async\nslow(*G)")
    shell.ok("%%device 0 --stream b --async\nok(*G)")
    assert gm.stream("a").query() != warm


@pytest.fixture
def survivor(shell, machine, surfacing):
    """GPU 1 has died, and GPU 0 lives."""
    machine.quirks.others_survive = True
    shell.ok("kept = cp.asarray([7])\nwith gm.device(1): lost = cp.zeros(1)")
    shell.first = shell.fails("%%device 1\nbad(*G)")
    return shell


def test_a_gpu_that_survives_is_said_to_and_can_be_used(survivor):
    assert gm.last_error().notes[0] == (
        "note: CUDA is unusable on cuda:1 until the Jupyter kernel restarts, "
        "but still answers on cuda:0. Lost with it: lost."
    )
    survivor.ok("%device 0 --stream s --step")
    assert survivor.ok("ok(*G)\nkept.get().tolist(), gm.current_stream().name") == ([7], "s")
    assert survivor.ok("gm.current_stream().name") == "s"


def test_a_survivors_own_errors_are_new_ones(survivor):
    full = survivor.fails("%%device 0\ncp.empty(1 << 42, 'b')")
    assert "cannot allocate" in full.__notes__[0] and "still usable on cuda:0." in full.__notes__[0]
    assert f"In[{survivor.first.cell}], line 2" in str(survivor.fails("%%device 1\npass"))
    second = survivor.fails("%%device 0\nok(*G)\nbad(*G)")
    assert (gm.last_error().cell, gm.last_error().lines) == (second.cell, (3, 3))
    assert "unusable in this process" in str(second)
    assert f"In[{survivor.first.cell}], line 2" in str(survivor.fails("%%device 1\npass"))


@pytest.mark.gpus(2)
@pytest.mark.parametrize("flags", ["--step", ""])
def test_waits_on_another_gpu_leave_a_global_capture_alone(cp, flags):
    shell = Shell(SETUP + "with gm.device(1): cp.zeros(1)\ns = cp.cuda.Stream(non_blocking=True)")
    shell.ok(
        f"%%device 0 {flags}\nwarm_up()\nwith s:\n"
        "    s.begin_capture(mode=cp.cuda.runtime.streamCaptureModeGlobal)\n"
        "    ok(*G)\n    with gm.device(1): pass\n    graph = s.end_capture()"
    )
    assert isinstance(shell.variables["graph"], cp.cuda.Graph)


@pytest.mark.parametrize(
    ("owner", "name", "cell"),
    [
        (holders, "census", "cp.empty(1 << 42, 'b')"),
        (walk, "names_holding_gpu_data", "bad(*G); cp.cuda.Device().synchronize()"),
        (blame, "after_fault", "bad(*G); cp.cuda.Device().synchronize()"),
    ],
)
def test_nothing_that_a_report_gathers_replaces_the_error(cp, monkeypatch, owner, name, cell):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1 / 0)
    error = Shell(KERNELS).fails(f"%%device 0\n{cell}")
    assert type(error).__module__.startswith("cupy")
    assert "ZeroDivisionError" in error.__notes__[0]


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_an_async_cells_printf_shows_at_the_sync(child_env):
    env = child_env()
    env.pop("PYTHONUNBUFFERED", None)  # it would hide C's buffering
    with extension_loaded(env, KERNELS) as notebook:
        notebook.run("%%device 0 --stream a --async\nkernels.say('hello')(*G)")
        assert notebook.run("%gpu sync").stdout == "hello\n"
        assert notebook.run("%%device 0\npass").stdout == ""


@pytest.mark.unforked
def test_a_workers_fault_that_reaches_the_notebook_is_not_called_harmless(
    cp, machine, child_env, tmp_path
):
    env = child_env(SIMULATOR_MPS=str(tmp_path / "fault"))
    with extension_loaded(env, KERNELS + "x = cp.zeros(1)") as notebook:
        result = notebook.run("%%device 0 --isolate\nbad(*G)")
        assert "unharmed" not in result.text
        assert "MPS" in result.traceback and "Lost with it: x" in result.traceback
        assert notebook.eval("gm.last_error().sticky, gm.last_error().lines") == (True, (2, 2))


@pytest.mark.unforked
def test_a_context_that_died_before_it_was_first_seen_still_has_a_device(cp, machine, child_env):
    program = """
        import contextlib, cupy, sample_kernels as kernels
        cupy.cuda.Device(2).use()
        kernels.run(kernels.illegal_address())
        with contextlib.suppress(RuntimeError):
            cupy.cuda.Stream.null.synchronize()
        import gpumagic
        with gpumagic.device("cpu"):
            pass
        print(gpumagic.current_device())
    """
    env = child_env(SIMULATOR_QUIRKS="sticky_context_calls")
    assert run_python(program, env).stdout == "cuda:2\n"
