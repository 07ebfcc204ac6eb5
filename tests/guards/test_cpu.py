"""The CPU's streams, and the errors, which need no GPU."""

import asyncio
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import gpumagic as gm


def fail(*_):
    raise ValueError("no good")


def test_launches_run_in_order_on_the_streams_own_thread():
    seen = []
    with gm.device("cpu:2", stream="s"):
        for number in range(200):
            assert gm.launch(seen.append, number) is None
        gm.launch(lambda: seen.append((threading.current_thread(), gm.current_stream())))
    thread, stream = seen.pop()
    assert seen == list(range(200))
    assert thread is not threading.current_thread()
    assert stream == gm.stream("s", "cpu:2")


def test_two_streams_overlap():
    meeting = threading.Barrier(2, timeout=20)
    with gm.device("cpu"):
        for name in "ab":
            with gm.StreamGuard(gm.stream(name)):
                gm.launch(meeting.wait)
        gm.synchronize()
    assert not meeting.broken


def test_a_stream_can_wait_for_another_without_holding_the_host():
    a, b = gm.stream("a", "cpu"), gm.stream("b", "cpu:1")
    gate, seen = threading.Event(), []
    with gm.StreamGuard(a):
        gm.launch(lambda: (gate.wait(20), seen.append("a")))
    b.wait(a)
    with gm.StreamGuard(b):
        gm.launch(seen.append, "b")
    assert not b.query()
    gate.set()
    b.synchronize()
    assert seen == ["a", "b"]


def test_a_block_waits_for_the_stream_that_was_current_before_it():
    gate, seen = threading.Event(), []
    with gm.device("cpu"):
        gm.launch(lambda: (gate.wait(20), seen.append("before")))
        with gm.device("cpu", stream="s"):
            gm.launch(seen.append, "inside")
            threading.Timer(0.05, gate.set).start()
    assert seen == ["before", "inside"]


def test_a_failure_is_deferred_and_names_its_launch():
    with pytest.raises(gm.LaunchError) as caught, gm.device("cpu:1", stream="s"):
        with gm.annotate("epoch 1"), gm.annotate("batch 12"):
            gm.launch(fail)  # the culprit
        gm.launch(fail)
        went_on = True
    error = caught.value
    assert went_on
    assert (error.code, error.sticky, error.stream) == (None, False, "s")
    assert error.device == gm.Device("cpu:1")
    assert isinstance(error.__cause__, ValueError)
    assert error.messages[:4] == [
        "ValueError: no good",
        "while running kernel fail",
        "batch 12",
        "epoch 1",
    ]
    assert error.messages[4].endswith("gm.launch(fail)  # the culprit")
    assert "failed too: 1" in str(error)
    assert gm.last_error().messages == error.messages
    with gm.device("cpu:1", stream="s"):
        gm.launch_check()  # it is raised once


def test_launch_check_raises_a_known_failure_but_does_not_wait():
    gate, failed = threading.Event(), threading.Event()
    with gm.device("cpu"):
        gm.launch(gate.wait, 20)
        gm.launch(fail)
        gm.launch(failed.set)
        gm.launch_check()
        gate.set()
        failed.wait(20)
        with pytest.raises(gm.LaunchError):
            gm.launch_check()


def test_a_failure_at_exit_is_a_note_on_the_bodys_exception():
    with pytest.raises(KeyError) as caught, gm.device("cpu"):
        gm.launch(fail)
        raise KeyError("first")
    assert "no good" in caught.value.__notes__[0]


def test_an_ordinary_exception_gets_nothing_added():
    with pytest.raises(KeyError) as caught, gm.device("cpu"), gm.annotate("batch"):
        raise KeyError("plain")
    assert not hasattr(caught.value, "__notes__")
    assert gm.last_error() is None


def test_a_launched_function_cannot_deadlock_on_its_own_stream():
    with pytest.raises(gm.LaunchError, match="its own stream"), gm.device("cpu"):
        gm.launch(gm.synchronize)


def test_an_error_keeps_its_stack_through_pickling_but_not_its_caller():
    with pytest.raises(gm.Error) as caught, gm.annotate("outer"), gm.annotate("inner"):
        raise gm.LaunchError("broken", threading.Lock(), code=2, stream="s")
    caught.value.append_message("appended")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, copy.stream, copy.caller) == (gm.LaunchError, 2, "s", None)
    assert (copy.messages, str(copy)) == (caught.value.messages, str(caught.value))


def test_annotations_stack_up_on_an_error_innermost_first():
    with pytest.raises(gm.Error) as caught, gm.annotate("outer"), gm.annotate("inner"):
        raise gm.Error("broken", caller=gm)
    assert caught.value.messages == ["broken", "inner", "outer"]
    assert caught.value.caller is gm


def test_the_record_of_an_error_keeps_no_array_alive():
    def run():
        array = np.zeros(8)
        try:
            with gm.device("cpu"):
                gm.launch(fail, array)
        except gm.LaunchError:
            return weakref.ref(array)

    reference = run()
    gc.collect()
    assert reference() is None
    assert pickle.loads(pickle.dumps(gm.last_error())) == gm.last_error()


def test_device_decorates_functions_and_coroutines():
    @gm.device("cpu:3", stream="s")
    def recurse(depth):
        return recurse(depth - 1) if depth else gm.current_stream()

    @gm.device("cpu:4")
    async def later():
        await asyncio.sleep(0)
        return gm.current_device()

    assert recurse(2) == gm.stream("s", "cpu:3")
    assert asyncio.run(later()) == gm.Device("cpu:4")
    with pytest.raises(ValueError, match="generator"):
        gm.device("cpu")(lambda: (yield))
    with pytest.raises(ValueError, match="needs its parentheses"):
        gm.device(lambda: None)
    with pytest.raises(ValueError, match="a list of streams"):
        gm.MultiStreamGuard(gm.stream("s", "cpu"))


def test_under_the_fallback_a_launch_waits_and_only_its_failure_is_deferred(monkeypatch, capsys):
    monkeypatch.setenv("GPUMAGIC_FALLBACK", "cpu")
    seen = []
    with pytest.raises(gm.LaunchError), gm.device(99, stream="s"):
        assert (gm.current_device(), gm.array_module()) == (gm.Device("cpu:99"), np)
        gm.launch(lambda: (threading.Event().wait(0.05), seen.append(1), fail()))
        seen.append(2)
    with gm.device(99):
        assert seen == [1, 2]
    assert capsys.readouterr().err.count("cpu:99") == 1


def test_two_tasks_cannot_interleave_their_blocks():
    @gm.device("cpu:1")
    async def work():
        await asyncio.sleep(0.01)
        return gm.current_device().index

    async def both():
        return await asyncio.gather(work(), work(), return_exceptions=True)

    before = gm.current_device()
    first, second = asyncio.run(both())
    assert (first, gm.current_device()) == (1, before)
    assert "Another asyncio task" in str(second)
