"""Outcomes follow from what was observed, and never from the user's text."""

import pytest

import gpumagic as gm
from shells import KERNELS, Shell


@pytest.fixture
def shell(cp):
    return Shell(KERNELS)


@pytest.mark.gpus(2)
@pytest.mark.parametrize("text", ["", "label = 'cuda:'"])
def test_a_cell_waits_for_every_gpu_that_has_a_context(shell, cp, surfacing, text):
    def imported():
        with cp.cuda.Device(1):
            shell.variables["bad"]((1,), (1,), ())

    shell.variables["imported"] = imported
    assert shell.fails(f"%%device 0\n{text}\nimported()").code == 700


@pytest.mark.gpus(2)
def test_a_capture_on_another_gpu_is_not_waited_for(shell, cp):
    shell.ok("with gm.device(1):\n    s = cp.cuda.Stream()\n    s.begin_capture()")
    shell.ok("%%device 0\nok(*G)")
    assert isinstance(shell.ok("s.end_capture()"), cp.cuda.Graph)


def test_blocks_and_cpu_cells_wait_only_for_their_own(shell, machine):
    shell.ok("with gm.DeviceGuard(1):\n    kernels.spin(20_000)(*G)")
    shell.ok("with gm.device(0):\n    pass")
    shell.ok("%%device cpu\npass")
    assert machine.launches[-1].finished is None


def test_words_in_the_notebook_make_no_suspect(shell, surfacing):
    shell.ok("def blocks(n, numThreads=256):\n    return 'Stream( cuda: Executor'")
    shell.fails("%%device 0\nlabel = 'Thread Stream()'\nbad(*G)")
    assert "could also have caused" not in str(gm.last_error())


def test_a_thread_in_the_notebooks_code_is_a_suspect(shell, surfacing):
    shell.ok(
        "import threading\nbegun, gate = threading.Event(), threading.Event()\n"
        "def load():\n    begun.set(); gate.wait()\n"
        "threading.Thread(target=load, name='loader', daemon=True).start(); begun.wait()"
    )
    shell.fails("%%device 0\nbad(*G)")
    assert 'could also have caused this: thread "loader"' in str(gm.last_error())


def test_a_named_stream_that_was_made_current_is_a_suspect(shell, surfacing):
    shell.fails("%%device 0 --stream s\nwith gm.StreamGuard(gm.stream('other')): pass\nbad(*G)")
    assert 'stream "other"' in str(gm.last_error())


def test_anything_with_the_array_interface_is_gpu_data(shell):
    shell.ok(
        "class ByClass:\n    __cuda_array_interface__ = property(lambda self: 1 / 0)\n"
        "class Plain: pass\n"
        "one, two, host = ByClass(), Plain(), Plain(); two.__cuda_array_interface__ = {}"
    )
    shell.fails("%%device 0\nbad(*G)")
    assert gm.last_error().notes[0].endswith("Lost with it: one, two.")
