"""Numba-CUDA under the guards."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

import gpumagic as gm
import sample_kernels as kernels
from notebook import extension_loaded
from shells import KERNELS, Shell

pytestmark = pytest.mark.gpus(1)


@cuda.jit
def touch(x):
    x[0] = 1


@cuda.jit
def fault_700(x):
    x[1 << 40] = 1


@pytest.fixture
def shell(cp):
    made = Shell(KERNELS)
    made.variables.update(cuda=cuda, touch=touch, fault_700=fault_700)
    return made


@pytest.mark.gpus(3)
def test_its_device_follows_the_guard_and_comes_back(machine):
    for index in (1, 2):
        with gm.device(index):
            touch[256, 1](cuda.device_array(4))
        assert machine.launches[-1].device == index
    assert machine.contexts == [1, 2]
    assert cuda.get_current_device().id == 0
    assert not machine.unsupported


@pytest.mark.gpus(3)
def test_a_device_that_the_body_selected_is_put_back(cp):
    with gm.device(1):
        cuda.select_device(2)
    assert cuda.get_current_device().id == cp.cuda.Device().id == 0


def test_its_default_stream_stays_ordered_with_the_cells(cp, machine, surfacing):
    with gm.device(0, stream="s"):
        x = cuda.to_device(np.zeros(4))
        touch[256, 1](x)
        kernels.run(kernels.spin(50))
        touch[256, 1](x)
        kernels.run(kernels.noop())
    _, before, own, after = machine.launches
    assert own.stream != before.stream
    assert before.finished <= own.started and own.finished <= after.started


@pytest.mark.gpus(3)
def test_its_streams_are_stream_variables(shell, machine):
    shell.ok("with cuda.gpus[1]: s = cuda.stream()\ndefault = cuda.default_stream()")
    shell.ok("%%device --stream s\nok(*G)")
    shell.ok("%%device 2 --stream default\nok(*G)")
    places = [(work.device, work.stream) for work in machine.launches]
    assert places == [(1, int(shell.variables["s"].handle)), (2, 0)]


@pytest.mark.gpus(2)
def test_our_stream_works_in_it(machine):
    with gm.device(1, stream="s"):
        ours = gm.current_stream()
        touch[256, 1, cuda.external_stream(ours.handle)](cuda.device_array(4))
    assert machine.launches[-1].stream == ours.handle


def test_a_fault_names_the_line_of_its_launch(shell, surfacing):
    error = shell.fails(
        "%%device 0 --stream s\nx = cuda.device_array(4)\nfault_700[256, 1](x)\nx.copy_to_host()"
    )
    assert isinstance(error, CudaAPIError)
    assert (gm.last_error().code, gm.last_error().lines) == (700, (3, 3))
    assert "Lost with it: x." in error.__notes__[0]


def test_a_refused_launch_is_reported_at_its_line(shell):
    error = shell.fails("%%device 0\nx = cuda.device_array(4)\ntouch[256, 4096](x)")
    record = gm.last_error()
    assert (record.code, record.sticky, record.lines) == (1, False, (3, 3))
    assert not isinstance(error, gm.Error) and "line 3" in error.__notes__[0]


def test_a_checked_launch_names_its_kernel():
    with pytest.raises(gm.LaunchError), gm.device(0):
        gm.launch(fault_700[256, 1], cuda.device_array(4))
    assert gm.last_error().kernel == "fault_700"


def test_the_second_of_three_launches_in_a_function_is_named(shell, surfacing):
    shell.ok("x, side = cuda.device_array(4), cuda.stream(); touch[1, 1](x); cuda.synchronize()")
    shell.ok("def step(s):\n" + "".join(f"  {k}[1, 1, s](x)\n" for k in ["touch", "fault_700"] * 2))
    shell.fails("step(side)\nside.synchronize()")
    record = gm.last_error()
    assert (record.kernel, record.stream) == ("fault_700", "side")
    assert [(f.function, f.line) for f in record.stack] == [("step", 3), ("<module>", 1)]


@pytest.mark.parametrize(
    "cell",
    [
        "touch[(4, 4), (64, 64)](x)",
        "gm.launch(touch[(4, 4), (64, 64)], x)",
        "%%device 0 --check\ntouch[(4, 4), (64, 64)](x)",
    ],
)
def test_a_refused_launch_names_the_limit(shell, cell):
    shell.ok("x = cuda.device_array(4)")
    shell.fails(cell)
    assert "has 4,096 threads, but cuda:0 allows at most 1,024" in str(gm.last_error())


@cuda.jit
def overrun(y):
    y[4] = 1


def test_a_write_past_a_cupy_array_is_caught(shell):
    shell.variables["kernel"] = overrun
    error = shell.fails("%%device 0 --check\nkernel[1, 1](cp.zeros(4, 'f'))")
    assert "writes y[4], but y has 4 elements" in str(error)


@pytest.mark.parametrize("threads", [64, 65])
def test_check_asks_about_a_kernel_by_the_right_handle(shell, threads):
    shell.variables["bounded"] = cuda.jit(launch_bounds=64)(touch.py_func)
    shell.ok("x = cuda.to_device([0])")
    error = shell.run(f"%%device 0 --check\nbounded[1, {threads}, 0, 16](x)").error_in_exec
    assert "this kernel allows at most 64" in str(error) if threads > 64 else error is None
    assert shell.ok("x.copy_to_host().tolist()") == [threads == 64]


def test_memory_that_numba_holds_is_counted_as_this_processs(shell, machine):
    machine.gpus[0].total = 100 * 2**20
    shell.ok("theirs = cuda.device_array(90 * 2**20, 'b')")
    shell.fails("cp.empty(20 * 2**20, 'b')")
    assert "the rest of this process 90.0 MiB" in str(gm.last_error())


def test_a_request_beyond_the_whole_gpu_can_never_fit(shell, machine):
    machine.gpus[0].total = 100 * 2**20
    shell.fails("cuda.device_array(2**30, 'b')")
    assert "that can never fit in 100.0 MiB" in str(gm.last_error())


@pytest.mark.parametrize("floats", [80_000, 20_000], ids=["at assembly", "at launch"])
def test_too_much_shared_memory_gets_the_kernel_its_bytes_and_the_limit(shell, floats):
    @cuda.jit
    def big(x):
        tile = cuda.shared.array(floats, "float32")
        tile[cuda.threadIdx.x] = 1
        x[0] = tile[int(x[1])]

    shell.variables["kernel"] = big
    (note,) = shell.fails("kernel[1, 1](cp.ones(2, 'f'))").__notes__
    assert "kernel big" in note
    assert f"declares {4 * floats:,} bytes of shared memory, but a block may declare 49,152" in note


@pytest.mark.unforked
def test_ctrl_c_in_a_launch_that_blocks_gets_a_notice(child_env):
    setup = """\
import signal, threading, numpy as np
from numba import cuda
def spin_3000(x): x[0] = 1
kernel = cuda.jit(spin_3000).specialize(np.ones(1))
def work():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # as a driver's wait ignores it
    threading.Timer(1, print, ["blocking"], {"flush": True}).start()
    kernel[1, 1](np.ones(1))"""
    with extension_loaded(child_env(early=True), setup) as notebook:
        notebook.start("work()")
        notebook.wait_for("blocking")
        notebook.interrupt()
        said = notebook.finish().stderr
    assert "while running kernel spin_3000" in said and "check on, an interrupt stops" in said


@cuda.jit
def double(x, y):
    y[0] = 2 * x[0]


ORDER = """\
side, (x, y) = cp.cuda.Stream(non_blocking=True), cp.zeros((2, 1), "f")
a, b = cuda.as_cuda_array(x), cuda.as_cuda_array(y)
a.stream = b.stream = 0
double[1, 1](a, b); x += 0; y += 0; kernels.spin(200).compile()
cp.cuda.Device().synchronize()
"""
SLOW = "kernels.spin(200)(*G)"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (f"{SLOW}; x += 6\ndouble[1, 1](a, b)\ny.get()", 12),
        (f"{SLOW}; x += 6\ngm.launch(double[1, 1], a, b)\ny.get()", 12),
        (
            f"x += 6\nwith cp.cuda.Stream.null: {SLOW}\ndouble[1, 1](a, b)\ny.get()",
            12,
        ),
        (f"{SLOW}; x += 6\na.copy_to_host()", 6),
        (f"{SLOW}; x += 6\nb.copy_to_device(a)\ny.get()", 6),
        (f"{SLOW}; x += 6\na[0] = 1\nx.get()", 1),
    ],
    ids=["launch", "launch()", "later work", "to the host", "on the device", "from the host"],
)
def test_its_default_stream_keeps_in_order_with_a_non_blocking_guard(
    shell, surfacing, cell, expected
):
    shell.variables["double"] = double
    shell.ok(ORDER)
    assert shell.ok(f"%%device 0 --stream side\n{cell}")[0] == expected


def test_no_ordering_goes_into_a_graph_capture(shell):
    shell.variables["double"] = double
    shell.ok(ORDER)
    shell.ok(
        "%%device 0 --stream side\n"
        "side.begin_capture(); x += 1; double[1, 1](a, b); graph = side.end_capture()"
    )
    assert shell.ok("graph.launch(side); graph.launch(side); side.synchronize(); x.get()")[0] == 2
