"""The checks keep to what a driver allows: on a new thread, in a capture, and with slow copies."""

import pytest

import gpumagic as gm
from shells import Shell

SETUP = """\
import cupy as cp, numpy as np, gpumagic as gm
from concurrent.futures import ThreadPoolExecutor
from cuda.bindings import driver
%config GPUMagic.check = True
x, s = cp.zeros(64, "f"), cp.cuda.Stream(non_blocking=True)
double = cp.ElementwiseKernel("float32 a", "float32 b", "b = 2 * a", "double_it")
raw = cp.RawKernel('extern "C" __global__ void put(float* x, float v) { x[0] = v; }', "put")
code = "struct V { float v; }; __global__ void add(float* x, V v) { x[0] += v.v; }"
add = cp.RawModule(code=code, name_expressions=["add"]).get_function("add")
one = np.float32(1)
def on_a_new_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()
"""


@pytest.fixture
def shell(cp):
    return Shell(SETUP)


@pytest.mark.parametrize("stream", ["None", "s"])
@pytest.mark.parametrize(
    "call",
    ["double(x, x, ", "raw((1,), (1,), (x, one), shared_mem=8, ", "add((1,), (1,), (x, one), "],
)
def test_a_warm_kernel_is_checked_on_a_thread_with_no_context(shell, machine, call, stream):
    shell.ok(f"call = lambda: {call}stream={stream})\ncall()")
    launches, reads = len(machine.launches), machine.calls["cuMemcpyDtoHAsync"]
    shell.ok("on_a_new_thread(call)")
    assert len(machine.launches) == launches + 1
    assert machine.calls["cuMemcpyDtoHAsync"] > reads


def test_a_kernels_limits_are_asked_in_its_context(shell, monkeypatch):
    from gpumagic.backends.cuda import contexts, driver

    asked = []
    for name in ("cuFuncGetAttribute", "cuFuncGetParamInfo"):

        def ask(*args, real=getattr(driver.api(), name), name=name):  # noqa: B008
            asked.append((name, contexts.current()))
            return real(*args)

        monkeypatch.setattr(driver.api(), name, ask)
    shell.ok("on_a_new_thread(lambda: add((1,), (1,), (x, one)))")
    context = contexts.primary(0)
    assert set(asked) == {("cuFuncGetAttribute", context), ("cuFuncGetParamInfo", context)}


def test_a_kernel_first_compiled_on_a_new_thread_still_finds_its_context(shell):
    shell.ok("on_a_new_thread(lambda: raw((1,), (1,), (x, one)))")
    assert shell.variables["x"][0] == 1
    far = "cp.RawKernel(raw.code.replace('x[0]', 'x[64]'), 'put')"
    error = shell.fails(f"on_a_new_thread(lambda: {far}((1,), (1,), (x, one)))")
    assert isinstance(error, gm.BoundsError) and "writes x[64]" in str(error)


def test_redzones_that_arrive_late_are_waited_for(shell, machine):
    machine.quirks.pageable_copies_lag = True
    shell.ok("double(x, x)\nraw((1,), (1,), (x, one), stream=s)")
    # Two redzones of the first launch, and the record of the second.
    assert machine.calls["cuMemcpyDtoHAsync"] == 3 and shell.variables["x"][0] == 1


def test_a_corrupted_redzone_that_arrives_late_is_read_rightly(shell, machine, monkeypatch):
    machine.quirks.pageable_copies_lag = True
    end = shell.variables["x"].data.ptr + 256
    launch = machine.scheduler.submit

    def corrupt(stream, work, *after):
        step = launch(stream, work, *after)
        if work.name.startswith("double_it"):
            machine.memory.fill(end, b"\0", 4, stream)
        return step

    monkeypatch.setattr(machine.scheduler, "submit", corrupt)
    error = shell.fails("double(x, x)")
    assert isinstance(error, gm.BoundsError) and "wrote 4 bytes past the end" in str(error)


def test_a_checked_launch_leaves_another_streams_global_capture_alone(shell, machine):
    shell.ok(
        "other = cp.cuda.Stream(non_blocking=True)\nraw((1,), (1,), (x, one), stream=s)\n"
        "other.begin_capture(mode=cp.cuda.runtime.streamCaptureModeGlobal)\n"
        "raw((1,), (1,), (x, one), stream=s)\ngraph = other.end_capture()"
    )
    assert machine.calls["cuMemcpyDtoHAsync"] == 2  # each launch's record was read
    assert shell.variables["graph"] is not None
