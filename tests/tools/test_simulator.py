"""The simulator behaves as its docstring says, seen through the real libraries."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sample_kernels import failed_assert, illegal_address, noop, run, spin


@pytest.fixture
def driver(cp, machine):
    from cuda.bindings import driver

    return driver


@pytest.fixture
def mark(cp, driver):
    """A word of registered host memory, and its address."""
    cp.cuda.Device(0).use()
    word = ctypes.c_uint32.from_buffer(mmap.mmap(-1, 4096))
    assert driver.cuMemHostRegister(ctypes.addressof(word), 4096, 0) == (0,)
    return word, ctypes.addressof(word)


def python(code, env):
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_cuda_has_not_started_when_a_test_begins(driver, machine):
    count = ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == 3
    assert driver.cuCtxGetCurrent()[0] == 3
    assert not machine.initialized


def test_arrays_keep_their_bytes_and_kernels_their_place(cp, machine, surfacing):
    with cp.cuda.Device(2), cp.cuda.Stream(non_blocking=True) as stream:
        array = cp.asarray(np.arange(3))
        (array * 2).sum()
        assert array.get().tolist() == [0, 1, 2]
        assert cp.zeros(2).tolist() == [0, 0]
    assert {(each.device, each.stream) for each in machine.launches} == {(2, stream.ptr)}
    assert machine.contexts == [0, 2]
    assert not machine.unsupported


def test_only_blocking_streams_are_ordered_with_the_legacy_stream(cp, machine, surfacing):
    blocking, free = cp.cuda.Stream(), cp.cuda.Stream(non_blocking=True)
    noop().compile()
    for stream, kernel in [(blocking, spin(300)), (cp.cuda.Stream.null, noop()), (free, noop())]:
        with stream:
            run(kernel)
    cp.cuda.Device().synchronize()
    slow, legacy, unordered = machine.launches
    assert unordered.finished < slow.finished <= legacy.started


def test_an_event_orders_work_across_devices(cp, machine):
    with cp.cuda.Device(1):
        run(spin(100))
        event = cp.cuda.Stream.null.record()
    cp.cuda.Stream.null.wait_event(event)
    run(noop())
    cp.cuda.Stream.null.synchronize()
    assert machine.launches[1].started >= machine.launches[0].finished


def test_a_fault_is_sticky_and_stops_the_work_behind_it(driver, mark, surfacing):
    word, address = mark
    driver.cuStreamWriteValue32(0, address, 1, 0)
    run(illegal_address())
    driver.cuStreamWriteValue32(0, address, 2, 0)
    assert driver.cuStreamSynchronize(0) == driver.cuStreamQuery(0) == (700,)
    assert word.value == 1
    assert driver.cuGetErrorName(driver.CUresult(700))[1] == b"CUDA_ERROR_ILLEGAL_ADDRESS"


def test_a_late_fault_hides_until_its_own_stream_is_asked(cp, machine, capfd):
    faulty, other = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    with faulty:
        failed_assert()((1,), (64,), ())
    other.synchronize()
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="cudaErrorAssert"):
        faulty.synchronize()
    assert capfd.readouterr().err.count("Assertion `i < 0` failed.") == 64


def test_early_work_reaches_host_memory_without_a_call(driver, machine, mark):
    word, address = mark
    machine.early = True
    run(spin(50))
    driver.cuStreamWriteValue32(0, address, 7, 0)
    deadline = time.monotonic() + 30
    while not word.value and time.monotonic() < deadline:
        time.sleep(0.01)
    assert word.value == 7


def test_bad_launches_and_full_gpus_fail_without_sticking(cp, machine):
    with pytest.raises(cp.cuda.driver.CUDADriverError, match="INVALID_VALUE"):
        noop()((1,), (2048,), ())
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(1 << 40, "u1")
    machine.gpus[1].used = machine.gpus[1].total
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="MemoryAllocation"):
        cp.cuda.Device(1).use()
    cp.cuda.Device().synchronize()


def test_a_planned_failure_happens_once_and_is_logged(cp, driver, machine):
    cp.cuda.Device(0).use()
    _, cursor = driver.cuLogsCurrent(0)
    machine.fail_call(1)
    assert [driver.cuEventCreate(0)[0] for _ in range(3)] == [0, 999, 0]
    assert (machine.failed_call, len(machine.events)) == ("cuEventCreate", 2)
    text = b" " * 1000
    driver.cuLogsDumpToMemory(cursor, text, len(text), 0)
    assert b"from cuEventCreate" in text


def test_a_captured_graph_runs_only_when_launched(cp, driver, machine):
    with cp.cuda.Stream() as stream:
        stream.begin_capture()
        run(noop())
        assert driver.cuStreamIsCapturing(0)[0] == 906
        graph = stream.end_capture()
        assert ([each.kind for each in machine.captured], len(machine.launches)) == (["kernel"], 0)
        graph.launch()
    assert [each.name for each in machine.launches] == ["noop"]


@pytest.mark.parametrize(("mode", "asked", "ended"), [(0, 900, 901), (2, 0, 0)])
def test_another_thread_breaks_a_global_capture_unless_relaxed(cp, driver, mode, asked, ended):
    stream, event = cp.cuda.Stream(), cp.cuda.Event()

    def ask():
        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode(mode))
        return driver.cuEventQuery(event.ptr)

    stream.begin_capture(cp.cuda.runtime.streamCaptureModeGlobal)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(ask).result() == (asked,)
    assert driver.cuStreamEndCapture(stream.ptr)[0] == ended


@pytest.mark.parametrize("through", ["cupy", "driver"])
def test_an_interrupt_arrives_after_the_call_returns(cp, driver, machine, through):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    wait = cp.cuda.Device().synchronize if through == "cupy" else driver.cuCtxSynchronize

    def interrupt_the_wait():
        while not machine.calls["cuCtxSynchronize"] + machine.calls["cupy.deviceSynchronize"]:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    run(spin(500))
    threading.Thread(target=interrupt_the_wait).start()
    with pytest.raises(KeyboardInterrupt):
        wait()
        time.sleep(30)
    assert machine.launches[0].finished is not None


def test_a_fork_after_initialization_cannot_use_cuda(driver):
    driver.cuInit(0)
    if not (child := os.fork()):
        os._exit(int(driver.cuInit(0)[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_nvml_reports_the_model(machine):
    import pynvml

    pynvml.nvmlInit()
    machine.gpus[3].used = 5
    handle = pynvml.nvmlDeviceGetHandleByUUID(machine.gpus[3].uuid)
    assert pynvml.nvmlDeviceGetMemoryInfo(handle).used == 5
    machine.nvml_unsupported.add("Memory")
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    assert not machine.initialized


def test_children_see_the_gpus_that_their_settings_select(driver, machine, child_env):
    code = """
import os, pynvml
from cuda.bindings import driver
pynvml.nvmlInit()
part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(pynvml.nvmlDeviceGetHandleByIndex(1), 1)
os.environ["CUDA_VISIBLE_DEVICES"] = "0," + pynvml.nvmlDeviceGetUUID(part)
driver.cuInit(0)
get = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)
print(*(bytes(get(i)[1].bytes).hex() for i in range(2)), pynvml.nvmlDeviceGetUUID(part))
"""
    card, part, named = python(
        code, child_env(SIMULATOR_ORDER="2,0,1,3", SIMULATOR_MIG="1")
    ).split()
    assert card == machine.gpus[2].uuid_bytes.hex()
    assert "MIG" + part == named.replace("-", "")


@pytest.mark.unforked
def test_a_kernel_prints_at_the_next_synchronize(cp, child_env):
    code = """
import ctypes, cupy, sample_kernels as kernels
kernels.run(kernels.say("hello"))
cupy.cuda.Device().synchronize()
ctypes.CDLL(None).fflush(None)
print("after")
"""
    assert python(code, child_env()) == "hello\nafter\n"
