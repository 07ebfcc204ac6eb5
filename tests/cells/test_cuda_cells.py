"""Cells on CUDA devices, with real CuPy in a real kernel."""

import time

import pytest

from notebook import assert_refused, extension_loaded

pytestmark = [pytest.mark.unforked, pytest.mark.gpus(1)]

CUPY = """
import cupy, sample_kernels as kernels

def cupy_state():
    return cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr
"""


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(), CUPY) as notebook:
        yield notebook


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "name", ["1", "cuda:1", "CUDA:1", "gpu:1", "{cupy.cuda.Device(1)}", "$one"]
)
def test_arrays_land_on_the_named_gpu(notebook, name):
    notebook.run("one = cupy.cuda.Device(1)")
    result = notebook.run(f"%%device {name}\nwhere(), cupy.empty(4).device.id")
    assert result.value == repr(("cuda:1", 1)), result.text
    assert notebook.eval("where(), cupy.empty(4).device.id") == ("cuda:0", 0)


@pytest.mark.parametrize("name", ["", "cuda", "gpu"])
def test_header_without_an_index_takes_the_current_gpu(notebook, name):
    result = notebook.run(f"%%device {name}\nwhere(), gpumagic.array_module().__name__")
    assert result.value == repr(("cuda:0", "cupy"))


def test_cupy_uses_the_named_stream_for_the_cell_only(notebook):
    before = notebook.eval("cupy_state()")
    result = notebook.run("%%device 0 --stream side\nkernels.run(kernels.noop())\ncupy_state()")
    handle = notebook.eval("gpumagic.stream('side', device=0).handle")
    assert result.value == repr((0, handle)), result.text
    assert notebook.eval("cupy_state()") == before != (0, handle)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(("ending", "ename"), [("pass", None), ("1 / 0", "ZeroDivisionError")])
def test_switches_made_by_the_body_are_undone(notebook, ending, ename):
    both = "[cupy.cuda.get_current_stream(i).ptr for i in (0, 1)], cupy_state(), where()"
    before = notebook.eval(both)
    result = notebook.run(
        "%%device 1 --stream side\nstray = cupy.cuda.Stream()\nstray.use()\n"
        f"cupy.cuda.Device(0).use()\n{ending}"
    )
    assert result.ename == ename
    assert notebook.eval(both) == before


@pytest.mark.gpus(2)
def test_cupy_stream_variable_brings_its_device(notebook):
    notebook.run("with cupy.cuda.Device(1):\n    mine = cupy.cuda.Stream(non_blocking=True)")
    assert notebook.run("%%device --stream mine\ncupy_state() == (1, mine.ptr)").value == "True"
    assert_refused(notebook, "%%device 0 --stream mine", "cuda:0", "cuda:1")


def test_high_priority_makes_a_more_urgent_stream(notebook):
    result = notebook.run(
        "%%device 0 --stream urgent --priority high\n"
        "from cuda.bindings import driver\ndriver.cuStreamGetPriority(cupy_state()[1])[1] < 0"
    )
    assert result.value == "True", result.text


def test_cell_ends_when_its_kernels_have(notebook):
    result = notebook.run(
        "%%device 0 --stream side\nkernels.run(kernels.spin(300))\n"
        "event = cupy.cuda.get_current_stream().record()"
    )
    assert result.ok, result.text
    assert notebook.eval("event.done")


def test_cpu_cell_leaves_cupy_on_its_gpu(notebook):
    result = notebook.run("%%device cpu\ngpumagic.array_module().__name__, cupy.empty(4).device.id")
    assert result.value == repr(("numpy", 0))


def test_missing_gpu_is_refused_with_those_that_exist(notebook):
    last = notebook.eval("gpumagic.device_count()") - 1
    assert_refused(notebook, "%%device 99", "99", "cuda:0", f"cuda:{last}")


def test_missing_bindings_are_refused_with_the_pip_line(child_env):
    hide = "import sys\nsys.modules['cuda.bindings'] = sys.modules['cuda.bindings.driver'] = None"
    with extension_loaded(child_env(), hide) as notebook:
        assert_refused(notebook, "%%device 0", "pip install", "cuda-bindings")
        assert notebook.run("%%device cpu\nwhere()").value == "'cpu:0'"


def test_bindings_too_new_for_the_driver_are_refused_with_the_pip_line(child_env, tmp_path):
    record = tmp_path / "cuda_bindings-99.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: cuda-bindings\nVersion: 99.0\n")
    setup = f"import sys\nsys.path.insert(0, {str(tmp_path)!r})"
    with extension_loaded(child_env(), setup) as notebook:
        assert_refused(notebook, "%%device 0", "99.0", "pip install", "cuda-bindings==")


@pytest.mark.gpus(2)
def test_cupy_first_imported_in_the_cell_is_guarded(child_env):
    with extension_loaded(child_env()) as notebook:
        assert not notebook.eval("'cupy' in __import__('sys').modules")
        result = notebook.run(
            f"%%device 1 --stream side\n{CUPY}\n"
            "kernels.run(kernels.noop())\ncupy.empty(4).device.id, cupy_state()"
        )
        handle = notebook.eval("gpumagic.stream('side', device=1).handle")
        assert result.value == repr((1, (1, handle))), result.text
        assert notebook.eval("cupy.empty(4).device.id, cupy_state()") == (0, (0, 0))
        assert notebook.eval("cupy.cuda.get_current_stream(1).ptr") == 0


@pytest.mark.gpus(2)
def test_looking_starts_no_cuda(child_env):
    with extension_loaded(child_env()) as notebook:
        for cell in ["%gpu", "%gpu panel", "%%device cpu\n1", "where(), gpumagic.status()"]:
            assert notebook.run(cell).ok
        notebook.complete("%%device cu")
        notebook.run("%env CUDA_VISIBLE_DEVICES=1")
        result = notebook.run("%%device 0\nimport cupy\ncupy.cuda.runtime.getDeviceCount()")
        assert result.value == "1", result.text


@pytest.mark.parametrize("early", [False, True], ids=["late", "early"])
def test_illegal_address_fails_the_cell_that_launched_it(child_env, early):
    with extension_loaded(child_env(early=early), CUPY) as notebook:
        result = notebook.run("%%device 0 --stream side\nkernels.run(kernels.illegal_address())")
        assert result.status == "error"
        assert len(result.errors) == 1
        for part in [
            "ILLEGAL_ADDRESS",
            "700",
            f"In[{result.count}]",
            '"side"',
            "cuda:0",
            "restart",
        ]:
            assert part in result.traceback
        record = "[(e.code, e.sticky, e.cell, str(e.device)) for e in [gpumagic.last_error()]]"
        expected = [(700, True, result.count, "cuda:0")]
        assert notebook.eval(record) == expected

        # The host stays usable, and later failures do not take the blame.
        assert notebook.run("6 * 7").text == "42"
        assert notebook.run("%%device cpu\n6 * 7").value == "42"
        assert "restart" in notebook.run("%%device 0\nkernels.run(kernels.noop())").traceback
        assert notebook.eval(record) == expected
        assert "ILLEGAL_ADDRESS" in notebook.run("%gpu error").text


def test_fault_that_cupy_notices_first_keeps_its_type_and_gains_the_report(child_env):
    with extension_loaded(child_env(), CUPY) as notebook:
        result = notebook.run(
            "%%device 0 --stream side\nkernels.run(kernels.illegal_address())\n"
            "cupy.cuda.get_current_stream().synchronize()"
        )
        assert [error["ename"] for error in result.errors] == ["CUDARuntimeError"]
        for part in ['on stream "side"', "cuda:0", "restart"]:
            assert part in result.traceback
        assert notebook.eval("gpumagic.last_error().code") == 700


def test_fault_that_ends_an_unguarded_cell_is_recorded(child_env):
    with extension_loaded(child_env(), CUPY) as notebook:
        result = notebook.run(
            "kernels.run(kernels.illegal_address())\ncupy.cuda.Device().synchronize()"
        )
        assert result.ename == "CUDARuntimeError"
        assert notebook.eval("gpumagic.last_error().code") == 700


def test_interrupt_breaks_the_wait_for_a_long_kernel(child_env):
    with extension_loaded(child_env(), CUPY) as notebook:
        notebook.start(
            "%%device 0 --stream side\nkernels.run(kernels.spin(60_000))\n"
            "print('queued', flush=True)"
        )
        notebook.wait_for("queued")
        time.sleep(0.3)  # so that the interrupt lands in the wait, not in the body
        notebook.interrupt()
        assert [error["ename"] for error in notebook.finish().errors] == ["KeyboardInterrupt"]
        assert notebook.eval("gpumagic.stream('side', device=0).query()") is False
        assert notebook.eval("cupy_state()") == (0, 0)
