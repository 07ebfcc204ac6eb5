"""Guards and errors with real CuPy."""

import contextlib
import os
import signal
import threading

import pytest

import gpumagic as gm
import sample_kernels as kernels
from children import run_python
from shells import Shell


def state(cp):
    count = cp.cuda.runtime.getDeviceCount()
    return cp.cuda.Device().id, [cp.cuda.get_current_stream(i).ptr for i in range(count)]


@pytest.mark.gpus(2)
def test_cupys_work_lands_on_the_device_and_the_stream(cp, machine):
    with gm.device(1, stream="s"):
        array = cp.zeros(3)
        kernels.run(kernels.noop())
    launch = list(machine.launches)[-1]
    assert (array.device.id, launch.device, launch.stream) == (1, 1, gm.stream("s", 1).handle)
    assert launch.finished is not None


@pytest.mark.gpus(2)
@pytest.mark.parametrize("target", [1, "cpu"])
@pytest.mark.parametrize("raised", [ValueError, KeyboardInterrupt])
def test_whatever_the_body_switched_is_put_back(cp, target, raised):
    mine = cp.cuda.Stream()
    mine.use()
    before = state(cp)
    with pytest.raises(raised), gm.device(target, stream="s"):
        for index in (0, 1):
            cp.cuda.Device(index).use()
            cp.cuda.Stream().use()
        raise raised
    assert state(cp) == before


@pytest.mark.gpus(2)
def test_a_cpu_block_that_starts_cuda_puts_it_back_too(cp):
    with gm.device("cpu"):
        cp.cuda.Device(1).use()
        cp.cuda.Stream().use()
    assert state(cp)[0] == 0
    assert not any(state(cp)[1])


def test_cupys_own_with_block_returns_to_the_guards_stream(cp):
    with gm.device(0, stream="s"):
        with cp.cuda.Stream() as inner:
            assert gm.current_stream().handle == inner.ptr
        assert cp.cuda.get_current_stream().ptr == gm.stream("s").handle


@pytest.mark.gpus(2)
def test_a_guard_leaves_no_context_on_another_gpu(cp, machine):
    with gm.device(1, stream="s"):
        cp.zeros(3)
    assert machine.contexts == [1]
    assert cp.zeros(3).device.id == 0


@pytest.mark.gpus(2)
@pytest.mark.parametrize("advice", ["%device 1", "gpumagic run --device 1"])
def test_a_context_that_restoring_needs_is_announced_once(cp, machine, capsys, advice):
    if advice.startswith("%"):
        Shell("import cupy")
    for _ in range(2):
        with gm.device(1):
            cp.cuda.Device(1).use()  # as CuPy does by itself for a first compile
    assert (cp.cuda.Device().id, machine.contexts) == (0, [0, 1])
    assert capsys.readouterr().err.count(advice) == 1


@pytest.mark.gpus(2)
def test_a_full_first_gpu_does_not_fail_the_block(cp, machine, capsys):
    machine.gpus[0].used = machine.gpus[0].total
    with gm.device(1):
        cp.cuda.Device(1).use()
    assert "CuPy stays on cuda:1" in capsys.readouterr().err


@pytest.mark.gpus(2)
def test_cupy_can_still_launch_on_a_gpu_that_it_first_used_inside_a_guard(cp):
    with gm.device(1), gm.device(0):
        kernels.run(kernels.noop())
    kernels.run(kernels.noop())
    assert cp.cuda.driver.ctxGetCurrent()


def test_asking_about_devices_starts_no_cuda(cp, machine):
    assert (gm.device_count(), gm.current_device()) == (4, gm.Device("cuda:0"))
    assert (gm.array_module(), gm.current_stream().name) == (cp, "default")
    with gm.device("cpu"):
        gm.status()
    gm.synchronize()
    with pytest.raises(ValueError, match="cuda:3"), gm.device(4):
        pass
    assert not machine.initialized


@pytest.mark.parametrize(
    ("setting", "count"),
    [("", 0), ("2", 1), ("0,2,-1,1", 2), ("3,9,1", 1), ("1,1", 0), ("GPU-", 0), (" 1, 2", 2)],
)
def test_gpus_are_counted_as_cuda_will_count_them(machine, monkeypatch, setting, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert gm.device_count() == count
    assert not machine.initialized


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_block_is_ordered_behind_the_stream_of_before(cp, machine, non_blocking):
    target = cp.cuda.Stream(non_blocking=non_blocking)
    for before in (cp.cuda.Stream.null, cp.cuda.Stream(non_blocking=True)):
        with before:
            kernels.run(kernels.spin(30))
            with gm.device(stream=target):
                kernels.run(kernels.noop())
        first, second = list(machine.launches)[-2:]
        assert second.stream == target.ptr
        assert second.started >= first.finished


@pytest.mark.gpus(2)
def test_a_librarys_stream_brings_its_device_and_refuses_another(cp):
    with cp.cuda.Device(1):
        theirs = cp.cuda.Stream()
    with gm.device(stream=theirs):
        assert gm.current_device() == gm.Device("cuda:1")
        assert cp.cuda.get_current_stream() is theirs
    with pytest.raises(ValueError, match="belongs to cuda:1"), gm.device(0, stream=theirs):
        pass


def test_a_named_stream_is_blocking_and_keeps_its_priority(cp):
    urgent = gm.stream("urgent", 0, priority="high")
    assert urgent.blocking
    assert urgent.priority < gm.stream("plain", 0).priority == 0
    assert gm.stream("urgent", 0) is urgent
    with pytest.raises(ValueError, match="cannot change"):
        gm.stream("plain", 0, priority="high")


def test_a_fault_fails_the_block_that_launched_it(cp, surfacing):
    with pytest.raises(gm.LaunchError) as caught, gm.device(0, stream="s"):
        kernels.run(kernels.illegal_address())
    error, record = caught.value, gm.last_error()
    assert (error.code, error.sticky, error.stream) == (700, True, "s")
    assert error.device == record.device == gm.Device("cuda:0")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS, 700" in error.messages[0]
    assert "restarts" in str(error)
    assert record.lines[1] == record.lines[0] + 1  # the whole `with` statement
    with contextlib.suppress(cp.cuda.runtime.CUDARuntimeError):
        cp.cuda.Device()  # a dead context may not say its device, and CuPy then cannot be steered
        assert state(cp)[1][0] == 0


def test_a_fault_on_a_stream_that_the_block_never_heard_of_is_caught_too(cp, surfacing):
    unknown = cp.cuda.Stream(non_blocking=True)
    with pytest.raises(RuntimeError), gm.device(0, stream="s"), unknown:
        kernels.run(kernels.illegal_address())
    assert gm.last_error().code == 700


def test_cupys_own_exception_keeps_its_type_and_gets_the_report(cp, surfacing):
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError) as caught, gm.device(0, stream="s"):
        kernels.run(kernels.illegal_address())
        cp.cuda.get_current_stream().synchronize()
    assert caught.value.__notes__ == [str(gm.last_error())]
    assert (gm.last_error().stream, gm.last_error().repeats) == ("s", 0)


def test_a_bad_block_size_leaves_cuda_usable(cp):
    with pytest.raises(cp.cuda.driver.CUDADriverError), gm.device(0):
        kernels.noop()((1,), (4096,), ())
    assert not gm.last_error().sticky
    assert "no restart is needed" in str(gm.last_error())
    with gm.device(0):
        kernels.run(kernels.noop())


def test_ctrl_c_breaks_the_wait_and_later_work_stays_behind_the_blocks(cp):
    slow, stream = kernels.spin(20_000), cp.cuda.Stream(non_blocking=True)
    slow.compile()
    with pytest.raises(KeyboardInterrupt), gm.device(stream=stream):
        kernels.run(slow)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert not stream.done
    assert cp.cuda.get_current_stream().ptr == 0
    assert not gm.current_stream().query()


def test_a_block_may_end_with_a_capture_open(cp):
    stream = cp.cuda.Stream()
    kernels.noop().compile()
    with gm.device(stream=stream):
        stream.begin_capture()
        kernels.run(kernels.noop())
    with gm.device(stream=stream):
        kernels.run(kernels.noop())
        graph = stream.end_capture()
    assert isinstance(graph, cp.cuda.Graph)


@pytest.mark.unforked
@pytest.mark.gpus(2)
def test_cupy_first_imported_in_a_nested_guard_follows_each_guard(child_env):
    program = """
        import gpumagic as gm
        with gm.device(1, stream="outer"):
            with gm.device(1, stream="inner"):
                import cupy as cp
                assert cp.zeros(1).device.id == 1
                assert cp.cuda.get_current_stream().ptr == gm.stream("inner").handle
            assert cp.cuda.get_current_stream().ptr == gm.stream("outer").handle
        print(cp.cuda.Device().id, cp.cuda.get_current_stream(1).ptr, type(cp.__loader__).__name__)
    """
    assert run_python(program, child_env()).stdout.split() == ["0", "0", "SourceFileLoader"]


@pytest.mark.unforked
@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    ("installed", "said"), [(None, "need NVIDIA's cuda-bindings"), ("99.0", "too new")]
)
def test_missing_or_mismatched_bindings_get_the_line_to_type(child_env, tmp_path, installed, said):
    if installed:
        (info := tmp_path / f"cuda_bindings-{installed}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: cuda-bindings\nVersion: {installed}\n")
    program = f"""
        import sys, gpumagic
        sys.path.insert(0, {str(tmp_path)!r})
        if not {installed!r}:
            sys.modules["cuda.bindings"] = None
        with gpumagic.device(0):
            print("ran")
    """
    child = run_python(program, child_env(), check=False)
    assert not child.stdout
    assert said in child.stderr
    assert 'pip install "cuda-bindings==1' in child.stderr
