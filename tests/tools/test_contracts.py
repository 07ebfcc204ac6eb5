"""The simulator refuses what cuda.h says that a driver refuses, and models a context's reset."""

import ctypes
import mmap
import threading

import pytest

from gpumagic.simulator.streams import Work
from sample_kernels import illegal_address, noop, run, spin

pytestmark = pytest.mark.gpus(2)


@pytest.fixture
def driver(machine):
    from cuda.bindings import driver

    assert driver.cuInit(0) == (0,)
    return driver


def made(answer):
    assert answer[0] == 0, answer
    return answer[-1]


def enter(driver, index):
    context = made(driver.cuDevicePrimaryCtxRetain(index))
    made(driver.cuCtxSetCurrent(context))
    return context


class Things:
    """One of everything that a context holds."""

    def __init__(self, driver, index):
        self.context = enter(driver, index)
        self.stream = int(made(driver.cuStreamCreate(0)))
        self.event = int(made(driver.cuEventCreate(0)))
        self.memory = int(made(driver.cuMemAlloc(64)))
        self.pinned = int(made(driver.cuMemHostAlloc(64, 0)))
        self.word = ctypes.c_uint32.from_buffer(mmap.mmap(-1, 4096))
        self.registered = ctypes.addressof(self.word)
        made(driver.cuMemHostRegister(self.registered, 4096, 3))
        self.host = bytearray(64)


@pytest.fixture
def it(driver):
    return Things(driver, 0)


def on_a_new_thread(call):
    answers = []
    thread = threading.Thread(target=lambda: answers.append(call()[0]))
    thread.start()
    thread.join()
    return answers[0]


@pytest.mark.parametrize(
    "call",
    [
        "cuMemsetD8Async(it.memory, 1, 8, it.stream)",
        "cuMemcpyDtoHAsync(it.host, it.memory, 8, it.stream)",
        "cuMemcpyDtoH(it.host, it.memory, 8)",
        "cuMemcpyHtoD(it.memory, it.host, 8)",
        "cuMemGetAddressRange(it.memory)",
        "cuMemHostGetDevicePointer(it.registered, 0)",
        "cuStreamCreateWithPriority(0, 0)",
        "cuStreamQuery(0)",
        "cuStreamIsCapturing(2)",
        "cuEventCreate(0)",
        "cuCtxGetDevice()",
        "cuCtxSynchronize()",
    ],
)
def test_a_call_needs_a_current_context(driver, it, call):
    scope = vars(driver) | {"it": it}
    assert on_a_new_thread(lambda: eval(call, scope)) == 201
    assert eval(call, scope)[0] == 0
    made(driver.cuCtxSynchronize())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        "cuStreamQuery(it.stream)",
        "cuStreamSynchronize(it.stream)",
        "cuStreamGetFlags(it.stream)",
        "cuStreamGetPriority(it.stream)",
        "cuStreamWaitEvent(it.stream, it.event, 0)",
        "cuEventRecord(it.event, it.stream)",
    ],
)
def test_a_switch_decides_whether_a_stream_needs_a_context(driver, machine, it, call, strict):
    machine.quirks.streams_need_context = strict
    assert on_a_new_thread(lambda: eval(call, vars(driver) | {"it": it})) == 201 * strict


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("cuStreamQuery(it.event)", 400),
        ("cuEventQuery(it.stream)", 400),
        ("cuCtxSetCurrent(it.stream)", 201),
        ("cuStreamCreate(2)", 1),
        ("cuEventCreate(8)", 1),
        ("cuEventCreate(4)", 1),
        ("cuStreamWaitEvent(it.stream, it.event, 2)", 1),
        ("cuStreamWaitEvent(it.stream, it.event, 1)", 401),
        ("cuStreamWriteValue32(it.stream, it.registered + 2, 1, 0)", 1),
        ("cuStreamWriteValue32(it.stream, 4096, 1, 0)", 1),
        ("cuMemHostGetDevicePointer(it.registered, 1)", 1),
        ("cuMemHostRegister(it.registered, 4096, 16)", 1),
        ("cuMemcpyDtoH(it.host, it.memory + 8, 64)", 1),
        ("cuMemcpyHtoD(it.memory + 8, it.host, 64)", 1),
        ("cuDevicePrimaryCtxRelease(1)", 201),
    ],
)
def test_a_wrong_handle_flag_or_range_is_refused(driver, it, call, code):
    assert eval(call, vars(driver) | {"it": it})[0] == code


def test_the_use_of_a_destroyed_handle_is_noted(driver, machine, it):
    made(driver.cuStreamDestroy(it.stream))
    made(driver.cuEventDestroy(it.event))
    assert not machine.undefined
    assert driver.cuStreamIsCapturing(it.stream)[0] == driver.cuEventQuery(it.event)[0] == 400
    assert machine.undefined == [f"stream {it.stream:#x}", f"event {it.event:#x}"]


@pytest.mark.parametrize("lag", [False, True])
def test_a_switch_makes_a_copy_to_pageable_memory_lag(driver, machine, it, lag):
    machine.quirks.pageable_copies_lag = lag
    made(driver.cuMemsetD8Async(it.memory, 7, 64, it.stream))
    made(driver.cuMemcpyDtoHAsync(it.host, it.memory, 64, it.stream))
    assert it.host == bytes([0 if lag else 7]) * 64
    made(driver.cuStreamSynchronize(it.stream))
    assert it.host == bytes([7]) * 64


def test_a_reset_destroys_what_that_gpu_holds_and_nothing_else(driver, machine, it):
    other, told = Things(driver, 1), []
    machine.on_reset.append(told.append)
    made(driver.cuDevicePrimaryCtxReset(0))
    assert (told, machine.contexts, machine.gpus[0].used) == ([0], [1], 0)
    enter(driver, 0)
    for things, alive in ((it, False), (other, True)):
        answers = [
            driver.cuStreamQuery(things.stream),
            driver.cuEventQuery(things.event),
            driver.cuMemcpyDtoH(things.host, things.memory, 8),
            driver.cuMemHostGetDevicePointer(things.pinned, 0),
            driver.cuMemHostGetDevicePointer(things.registered, 0),
        ]
        assert [answer[0] for answer in answers] == ([0] * 5 if alive else [400, 400, 1, 1, 1])


def test_a_reset_context_keeps_its_handle_and_works_once_retained(driver, it):
    first = made(driver.cuCtxGetId(it.context))
    made(driver.cuDevicePrimaryCtxReset(0))
    assert int(made(driver.cuCtxGetCurrent())) == int(it.context)
    assert made(driver.cuDevicePrimaryCtxGetState(0)) == 0
    answers = driver.cuMemAlloc(8), driver.cuCtxSynchronize(), driver.cuCtxGetId(it.context)
    assert [answer[0] for answer in answers] == [709] * 3
    assert int(enter(driver, 0)) == int(it.context)
    assert made(driver.cuCtxGetId(it.context)) != first
    made(driver.cuMemAlloc(8))


def test_a_runtime_makes_a_reset_context_again(cp, driver, machine, it):
    made(driver.cuDevicePrimaryCtxReset(0))
    cp.cuda.runtime.memGetInfo()
    assert machine.contexts == [0]


def test_the_last_release_resets_unless_a_runtime_holds_the_context(cp, driver, machine):
    for index in (0, 0, 1):
        enter(driver, index)
    cp.cuda.runtime.memGetInfo()
    for index, left in ((0, [0, 1]), (0, [1]), (1, [1])):
        made(driver.cuDevicePrimaryCtxRelease(index))
        assert machine.contexts == left


class Endless:
    seconds, stopped = 0.0, False

    def advance(self):
        return False

    def stop(self):
        self.stopped = True

    def end(self):
        raise AssertionError("a kernel that was stopped has no effects")


def test_a_reset_stops_the_work_and_frees_those_who_wait_for_it(driver, machine, it):
    job = Endless()
    machine.scheduler.submit(it.stream, Work("kernel", arm=lambda: job))
    made(driver.cuStreamWriteValue32(it.stream, it.registered, 5, 0))
    made(driver.cuEventRecord(it.event, it.stream))
    other = Things(driver, 1)
    made(driver.cuStreamWaitEvent(other.stream, it.event, 0))
    assert driver.cuStreamQuery(other.stream)[0] == 600
    made(driver.cuDevicePrimaryCtxReset(0))
    assert driver.cuStreamQuery(other.stream)[0] == 0
    assert job.stopped and it.word.value == 0


def test_work_behind_a_reset_gpus_long_kernel_does_not_wait_out_its_time(cp, driver, it):
    spin(3_600_000)((1,), (1,), (), stream=cp.cuda.Stream.null)
    made(driver.cuEventRecord(it.event, 0))
    other = Things(driver, 1)
    made(driver.cuStreamWaitEvent(other.stream, it.event, 0))
    made(driver.cuDevicePrimaryCtxReset(0))
    assert driver.cuStreamQuery(other.stream)[0] == 0


def test_a_reset_ends_a_capture_on_that_gpu(driver, it):
    made(driver.cuStreamBeginCapture(it.stream, driver.CUstreamCaptureMode(0)))
    made(driver.cuDevicePrimaryCtxReset(0))
    enter(driver, 0)
    assert driver.cuCtxSynchronize() == (0,)


@pytest.mark.parametrize("born_dead", [False, True])
def test_no_new_context_works_after_a_fault(cp, driver, machine, born_dead):
    machine.quirks.others_survive = machine.quirks.sticky_context_calls = False
    machine.quirks.contexts_born_dead = born_dead
    run(noop())
    run(illegal_address())
    assert driver.cuCtxSynchronize() == (700,)
    made(driver.cuDevicePrimaryCtxReset(0))
    for index in (0, 1):
        code, context = driver.cuDevicePrimaryCtxRetain(index)
        assert code == (0 if born_dead else 700)
        if born_dead:
            made(driver.cuCtxSetCurrent(context))
            assert driver.cuStreamCreate(0)[0] == 700
