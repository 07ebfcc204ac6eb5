"""What a report tells the user to do, and what happens after a fatal one."""

import pytest

import gpumagic as gm
from children import run_python
from gpumagic.core import codes
from gpumagic.faults import history
from notebook import extension_loaded
from shells import KERNELS, Shell


@pytest.mark.gpus(1)
def test_every_code_of_the_driver_and_the_runtime_has_an_explanation():
    from cuda.bindings import driver, runtime

    for status in (*driver.CUresult, *runtime.cudaError_t):
        if int(status):
            explanation = codes.explain(int(status))
            assert explanation.name and explanation.meaning and explanation.cause, status.name
    assert all(codes.explain(int(s)).name == s.name for s in driver.CUresult if int(s))


def test_running_out_of_memory_leaves_cuda_usable(cp):
    error = Shell(KERNELS).fails("%%device 0\nok(*G)\nx = cp.empty(1 << 42, 'b')")
    record = gm.last_error()
    assert isinstance(error, MemoryError)
    assert (record.code, record.sticky, record.lines) == (2, False, (3, 3))
    assert "no restart is needed" in str(record)


def test_the_drivers_log_of_this_error_is_added(cp, machine):
    shell = Shell(KERNELS)
    shell.fails("%%device 0\nok((1,), (4096,), ())")
    logged = [note for note in gm.last_error().notes if "driver log" in note]
    assert len(logged) == 1
    assert "cuLaunchKernel" in logged[0]


def test_a_compile_error_shows_the_kernels_line(cp):
    shell = Shell(KERNELS)
    shell.variables["source"] = 'extern "C" __global__ void k() {\n  int a = nope;\n}'
    shell.fails("%%device 0\ncp.RawKernel(source, 'k')(*G)")
    assert "line 2 | int a = nope;" in str(gm.last_error())


def test_an_error_in_an_unguarded_cell_is_recorded_with_its_line(cp):
    error = Shell(KERNELS).fails("old_ok((1,), (4096,), ())")
    assert (gm.last_error().cell, gm.last_error().lines) == (error.cell, (1, 1))


def test_the_first_fatal_error_stays_pinned_and_later_cells_point_back(cp, surfacing, capsys):
    shell = Shell(KERNELS)
    first = shell.fails("%%device 0\nbad(*G)")
    assert f"In[{first.cell}], line 2" in str(shell.fails("%%device 0\ny = 1"))
    capsys.readouterr()
    shell.fails("cp.cuda.Device().synchronize()")
    assert f"In[{first.cell}], line 2" in capsys.readouterr().out
    shell.fails("%%device cpu\ngm.launch(int, 'x')")
    assert (gm.last_error().cell, gm.last_error().repeats) == (first.cell, 2)
    shell.ok("%gpu error clear")
    assert gm.last_error() is None


def test_the_last_hundred_errors_are_kept():
    for number in range(120):
        with pytest.raises(gm.LaunchError), gm.device("cpu"):
            gm.launch(int, f"x{number}")
    kept = history.errors()
    assert len(kept) == 100
    assert "x119" in kept[0].messages[0]
    assert "x20" in kept[-1].messages[0]


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_printf_asserts_and_destructors_in_a_real_kernel(child_env):
    env = child_env()
    env.pop("PYTHONUNBUFFERED", None)  # it would hide C's buffering
    with extension_loaded(env, KERNELS + "say = kernels.say('hello'); say.compile()") as notebook:
        for _ in range(10):
            notebook.start("%%device 0\nsay(*G)")
            notebook.start("pass")
        printed = [notebook.finish().stdout for _ in range(20)]
        assert printed == ["hello\n", ""] * 10

        notebook.run("x, side = cp.cuda.Memory(8), cp.cuda.Stream()")
        failed = notebook.run("%%device 0\nkernels.failed_assert()((1,), (64,), ())")
        assert failed.text.count("i < 0") == 1
        assert "`i < 0` failed in 64 GPU threads" in failed.traceback

        freed = notebook.run("del x, side")
        assert (freed.status, freed.text) == ("ok", "")
        assert notebook.eval("gpumagic.last_error().repeats") >= 1


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_a_script_ends_with_one_report_and_no_echo(child_env):
    program = """
        import cupy, gpumagic, sample_kernels as kernels
        x = cupy.zeros(1)
        with gpumagic.device(0):
            kernels.failed_assert()((1,), (64,), ())
    """
    child = run_python(program, child_env(), check=False)
    assert child.returncode == 1
    assert child.stderr.count("Traceback") == child.stderr.count("i < 0") == 1, child.stderr


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_unloading_after_a_fault_leaves_no_hook_finder_or_thread(child_env):
    state = (
        "[id(h) for h in (sys.excepthook, sys.unraisablehook, *sys.meta_path) "
        "if 'gpumagic.' in f'{type(h).__module__}{getattr(h, \"__module__\", 0)}'], "
        "'excepthook' in vars(get_ipython()), "
        "[t.name for t in threading.enumerate() if 'gpumagic' in t.name]"
    )
    with extension_loaded(child_env(), KERNELS + "import sys, threading") as notebook:
        notebook.run("%%device 0\nbad(*G)")
        assert all(notebook.eval(state))
        assert notebook.run("%unload_ext gpumagic").text == ""
        assert notebook.eval(state) == ([], False, [])
        notebook.run(
            "get_ipython().events.register('pre_run_cell', lambda info: print(sys.excepthook))"
        )
        assert "gpumagic" not in notebook.run("pass").stdout
