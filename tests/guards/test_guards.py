import pickle
import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import gpumagic as gm
from children import run_python
from gpumagic import Device, DeviceGuard, DeviceType, MultiStreamGuard, StreamGuard
from gpumagic.core.backend import backend_for


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(3))])
def on(request):
    """Makes devices of one type. The test starts on the first."""
    with DeviceGuard(Device(request.param, 0)):
        yield lambda index: Device(request.param, index)


def stray_switch(device):
    if device.type is DeviceType.CUDA:
        pytest.importorskip("cupy").cuda.Device(device.index).use()
    else:
        backend_for(device.type).set_device(device)


@pytest.mark.parametrize(
    "text", ["", "1", ":1", "cuda:", "cuda:-1", "cuda:01", "cuda:1:2", "cuda0", "CUDA", "cuda: 1"]
)
def test_a_device_string_is_as_strict_as_c10s(text):
    with pytest.raises(ValueError, match="not a device"):
        Device(text)


def test_a_device_is_a_frozen_value_whose_index_does_not_wrap():
    assert Device("cuda:256").index == 256
    assert (
        Device("cuda:1")
        == Device(DeviceType.CUDA, 1)
        == pickle.loads(pickle.dumps(Device("cuda:1")))
    )
    assert Device("cuda", -1) == Device("cuda")
    with pytest.raises(AttributeError):
        Device("cpu").index = 1
    for index in (-2, True, 1.0):
        with pytest.raises(ValueError, match="index"):
            Device("cuda", index)


@pytest.mark.unforked
def test_the_core_imports_neither_ipython_nor_cuda(child_env):
    program = """
        import sys, gpumagic
        with gpumagic.DeviceGuard("cpu:1"):
            print(sorted({"IPython", "cuda.bindings.driver", "cupy", "numpy"} & set(sys.modules)))
    """
    assert run_python(program, child_env(gpus=0)).stdout.strip() == "[]"


def test_an_empty_guard_follows_each_setting_and_returns_to_the_original(on):
    with DeviceGuard(on(2)):
        with DeviceGuard() as guard:
            assert guard.original_device is guard.current_device is None
            for index in (0, 1, 0):
                guard.set_device(on(index))
                assert gm.current_device() == guard.current_device == on(index)
            assert guard.original_device == on(2)
        assert gm.current_device() == on(2)


def test_a_guard_without_an_index_switches_nothing_but_still_restores(on):
    with DeviceGuard(on(1)):
        with DeviceGuard(on(None)) as guard:
            assert gm.current_device() == on(1)
            stray_switch(on(2))
            assert (gm.current_device(), guard.current_device) == (on(2), on(1))
        assert gm.current_device() == on(1)


def test_a_stream_guard_restores_the_stream_of_each_device_that_it_leaves(on):
    first, second = gm.stream("a", on(1)), gm.stream("b", on(2))
    before = gm.current_stream()
    with StreamGuard(first) as guard:
        assert (gm.current_device(), gm.current_stream()) == (on(1), first)
        guard.reset_stream(second)
        assert (gm.current_device(), gm.current_stream()) == (on(2), second)
        assert gm.current_stream(on(1)).name == "default"
        assert guard.original_stream == before
    assert (gm.current_device(), gm.current_stream(on(2)).name) == (on(0), "default")


def test_a_multi_stream_guard_keeps_the_device_and_undoes_two_streams_of_one(on):
    a, b, c = gm.stream("a", on(1)), gm.stream("b", on(1)), gm.stream("c", on(2))
    with MultiStreamGuard([a, b, c]):
        assert gm.current_device() == on(0)
        assert [gm.current_stream(on(1)), gm.current_stream(on(2))] == [b, c]
    assert [gm.current_stream(on(i)).name for i in (1, 2)] == ["default", "default"]


@pytest.mark.gpus(1)
def test_streams_of_two_device_types_are_refused_before_any_change():
    with pytest.raises(ValueError, match="one device type"):
        MultiStreamGuard([gm.stream("a", "cpu"), gm.stream("a", 0)])


@pytest.mark.gpus(2)
def test_a_change_of_device_type_first_restores_the_old_type(cp):
    with DeviceGuard(1) as guard:
        guard.set_device("cpu:3")
        assert (gm.current_device(), cp.cuda.Device().id) == (Device("cpu:3"), 0)
        assert guard.original_device == Device("cpu:0")
    assert gm.current_device() == Device("cuda:0")


def test_another_thread_sees_nothing_of_a_guard(on):
    seen = []
    with StreamGuard(gm.stream("s", on(1))):
        backend = backend_for(on(1).type)
        look = lambda: seen.append((backend.get_device(), gm.current_stream(on(1)).name))  # noqa: E731
        (thread := threading.Thread(target=look)).start()
        thread.join()
    assert seen == [(on(0), "default")]


def test_guards_nested_at_random_agree_with_a_model(on):
    indices, names = st.integers(0, 2), st.sampled_from("ab")
    cupy = pytest.importorskip("cupy") if on(0).type is DeviceType.CUDA else None

    class Nesting(RuleBasedStateMachine):
        """Each open guard lists the parts of the state that it puts back."""

        def __init__(self):
            super().__init__()
            self.state = {"device": 0, 0: "default", 1: "default", 2: "default"}
            self.open = []
            self.enter(DeviceGuard(on(0)), {"device": 0})

        def enter(self, guard, changes, restores=()):
            self.open.append((guard, {part: self.state[part] for part in (*changes, *restores)}))
            guard.__enter__()
            self.state |= changes

        @rule(index=indices)
        def device_guard(self, index):
            self.enter(DeviceGuard(on(index)), {"device": index})

        @rule(index=indices, name=names)
        def stream_guard(self, index, name):
            self.enter(StreamGuard(gm.stream(name, on(index))), {"device": index, index: name})

        @rule(pairs=st.lists(st.tuples(indices, names), max_size=3))
        def multi_stream_guard(self, pairs):
            streams = [gm.stream(name, on(index)) for index, name in pairs]
            self.enter(MultiStreamGuard(streams), dict(pairs))

        @rule(index=indices, name=names)
        def block(self, index, name):
            self.enter(gm.device(on(index), stream=name), {"device": index, index: name}, range(3))

        @rule(index=indices)
        def stray(self, index):
            stray_switch(on(index))
            self.state["device"] = index

        @precondition(lambda self: len(self.open) > 1)
        @rule(kind=st.sampled_from([None, ValueError, KeyboardInterrupt]))
        def leave(self, kind):
            guard, saved = self.open.pop()
            assert not guard.__exit__(kind, kind and kind(), None)
            self.state |= saved

        @invariant()
        def agrees(self):
            assert gm.current_device() == on(self.state["device"])
            for index in range(3):
                stream = gm.current_stream(on(index))
                assert stream.name == self.state[index]
                assert not cupy or cupy.cuda.get_current_stream(index).ptr == stream.handle

        def teardown(self):
            while self.open:
                self.leave(None)

    run_machine(Nesting, settings=settings(max_examples=25, stateful_step_count=25))
