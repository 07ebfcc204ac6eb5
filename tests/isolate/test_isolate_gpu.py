"""--isolate with real CuPy, in a real kernel."""

import pytest

from notebook import extension_loaded
from shells import KERNELS

pytestmark = [pytest.mark.unforked, pytest.mark.gpus(1)]

ISOLATED = "%%device $gpu --stream s --isolate\n"
SETUP = f"""{KERNELS}import numpy as np
gpu = gm.device_count() - 1
%device $gpu
x = cp.asarray(np.arange(6.0)); view = x[2:]"""


@pytest.fixture(scope="module", params=["late", "early"])
def notebook(child_env, request):
    with extension_loaded(child_env(early=request.param == "early"), SETUP) as notebook:
        yield notebook


def test_arrays_change_in_place_and_new_ones_land_on_their_device(notebook):
    cell = "ok(*G)\nx[4:].set(np.array([8.0, 9.0]))\nmade = cp.asarray([1, 2])\nhead = x[:2]\nmade"
    result = notebook.run(ISOLATED + cell)
    assert (result.status, result.value) == ("ok", "array([1, 2])"), result.text
    assert notebook.eval("view.get().tolist(), made.device.id - gpu") == ([2, 3, 8, 9], 0)
    assert notebook.eval("head.data.ptr == x.data.ptr")


@pytest.mark.parametrize("after", ["pass", "x.get()"])
def test_a_fatal_fault_is_reported_as_usual_and_harms_nothing(notebook, after):
    before = notebook.eval("x.get().tolist()")
    result = notebook.run(f"{ISOLATED}x.set(np.zeros(6))\nbad(*G)\n{after}")
    assert len(result.errors) == 1
    assert f"queued by In[{result.count}], line 3\n" in result.traceback
    assert f'on stream "s" of cuda:{notebook.eval("gpu")}' in result.traceback
    assert "CUDA is unharmed" in result.traceback
    assert "unusable" not in result.text and "suspended" not in result.text
    fields = "(e := gm.last_error()).code, e.sticky, e.lines, e.kernel"
    assert notebook.eval(fields) == (700, False, (3, 3), "fault_700")
    assert notebook.eval("x.get().tolist()") == before
    assert notebook.run("ok(*G)").ok


def test_printf_and_asserts_come_through(notebook):
    assert notebook.run(ISOLATED + "kernels.say('hi')(*G)").stdout == "hi\n"
    failed = notebook.run(ISOLATED + "kernels.failed_assert()((1,), (64,), ())")
    assert failed.text.count("i < 0") == 1, failed.text


def test_a_librarys_stream_cannot_travel_but_a_named_one_can(notebook):
    notebook.run("theirs, ours = cp.cuda.Stream(), gm.stream('ours')")
    assert "The variable theirs cannot travel" in notebook.run(ISOLATED + "theirs.done").traceback
    assert notebook.run(ISOLATED + "ours.query()").value == "True"
    header = "%%device --stream theirs --isolate\n"
    assert notebook.run(header + "gm.current_stream().name").value == "'theirs'"


def test_neither_process_touches_gpu_0(notebook, machine):
    contexts = "__import__('testbed').machine.contexts"
    assert notebook.run(f"{ISOLATED}ok(*G); y = x\n{contexts}").value == "[3]"
    assert notebook.eval(contexts) == [3]


def test_it_still_works_after_the_notebooks_own_cuda_has_died(child_env):
    with extension_loaded(child_env(), SETUP) as notebook:
        assert "CUDA is unusable" in notebook.run("bad(*G)").traceback
        result = notebook.run(ISOLATED + "ok(*G)\ncp.asarray([4]).get().tolist()")
        assert result.value == "[4]", result.text
        assert "it repeats" in notebook.run(ISOLATED + "x").traceback


def test_a_compiled_kernels_handle_never_reaches_the_other_process(notebook):
    assert notebook.run("handle = ok.kernel").ok
    assert "The variable handle cannot travel" in notebook.run(ISOLATED + "handle").traceback


def test_after_a_fatal_fault_a_new_array_has_no_gpu_to_return_to(cp, child_env):
    with extension_loaded(child_env(), KERNELS) as notebook:
        notebook.run("%%device 0\nbad(*G)")
        notebook.run("import time; late = []\ndef slow(): time.sleep(0.3); late.append(1)")
        notebook.run("%%device cpu --stream a --async\ngm.launch(slow)")
        result = notebook.run("%%device 0 --isolate\nz = cp.ones(3)\nn = len(late)")
        assert result.ok and notebook.eval("n") == 1
        assert result.text.count("\n") == 1 and "z could not come back" in result.text
        assert "no GPU to return to" in result.text


def test_cupys_global_generator_gets_a_notice(notebook):
    fake = "cp.random._generator._random_states[1] = 'used'"  # the simulator has no cuRAND
    assert "CuPy's global generator" in notebook.run(ISOLATED + fake).stderr
