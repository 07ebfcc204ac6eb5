"""Collectives agree with NumPy, on the CPU and on GPUs. Data reaches a GPU only by copies."""

import signal
import threading

import numpy as np
import pytest

import gpumagic
from children import run_python
from gpumagic import DeviceGuard, MultiStreamGuard, collectives
from gpumagic.core.errors import UsageError

REDUCERS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max}
NCCL_TYPES = ["bool", "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
SHAPES = [(), (0,), (6, 0), (6,), (3, 2, 5)]
three_gpus = pytest.mark.gpus(3)


def samples(shape=(6,), dtype="f4", count=3):
    """Small whole numbers, whose sums and products are exact in any order."""
    real, imaginary = np.random.default_rng(7).integers(-2, 4, (2, count, *shape))
    values = real + 1j * imaginary if np.dtype(dtype).kind == "c" else real
    return [np.array(each) for each in values.astype(dtype)]


def upload(arrays, ordinals=(2, 0, 1)):
    import cupy

    placed = []
    for array, ordinal in zip(arrays, ordinals, strict=False):
        with DeviceGuard(ordinal):
            # A 0-d array would be filled by a kernel.
            placed.append(cupy.asarray(array.ravel()).reshape(array.shape))
    return placed


def download(array):
    if isinstance(array, np.ndarray):
        return array
    with DeviceGuard(array.device.id):
        return array.get()


def assert_equal(results, expected, beside):
    for result, wanted, neighbour in zip(results, expected, beside, strict=True):
        assert type(result) is type(neighbour)
        assert getattr(result, "device", None) == getattr(neighbour, "device", None)
        np.testing.assert_array_equal(download(result), wanted, strict=True)


def check_reductions(arrays, values, ops=REDUCERS):
    for op in ops:
        whole = np.asarray(REDUCERS[op](values, axis=0)).astype(values[0].dtype)
        count = len(arrays)
        assert_equal(collectives.all_reduce(arrays, op), [whole] * count, arrays)
        assert_equal([collectives.reduce(arrays, op, root=count - 1)], [whole], arrays[-1:])
        if whole.ndim:
            assert_equal(collectives.reduce_scatter(arrays, op), np.split(whole, count), arrays)


def check_copies(arrays, values):
    count = len(arrays)
    joined = np.concatenate([np.atleast_1d(each) for each in values])
    assert_equal(collectives.all_gather(arrays), [joined] * count, arrays)
    assert_equal(collectives.broadcast(arrays, root=count - 1), [values[-1]] * count, arrays)
    assert_equal(arrays, values, arrays)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=three_gpus)])
def place(request):
    if request.param == "cpu":
        return lambda arrays: [array.copy() for array in arrays]
    request.getfixturevalue("cp")
    return upload


@pytest.mark.parametrize("count", [1, 3])
def test_every_shape_agrees_with_numpy(place, count):
    for shape in SHAPES:
        values = samples(shape, count=count)
        arrays = place(values)
        check_reductions(arrays, values)
        check_copies(arrays, values)


def test_every_type_agrees_with_numpy(place):
    for dtype in NCCL_TYPES:
        values = samples(dtype=dtype)
        check_reductions(place(values), values)
    for dtype in ["c8", "c16"]:
        values = samples(dtype=dtype)
        check_reductions(place(values), values, ["sum"])
    for dtype in ["bool", "i2", "c16"]:
        values = samples(dtype=dtype)
        check_copies(place(values), values)


def test_a_sum_of_truth_values_holds_only_zeros_and_ones(place):
    total = collectives.reduce(place([np.array([True, False])] * 3))
    assert download(total).view("u1").tolist() == [1, 0]


@pytest.mark.parametrize("count", [1, 3])
def test_results_share_no_memory(place, count):
    values = samples(count=count)
    arrays = place(values)
    first, *others = collectives.broadcast(arrays)
    with DeviceGuard("cpu" if isinstance(first, np.ndarray) else first.device.id):
        first.fill(0)
    assert_equal([arrays[0], *others], [values[0]] * count, arrays)


def test_strided_and_16_bit_arrays_agree_with_numpy(place):
    values = [each.T[::2] for each in samples((4, 12), "i2")]
    arrays = [each.T[::2] for each in place(samples((4, 12), "i2"))]
    for result, array in zip(collectives.reduce_scatter(arrays), arrays, strict=True):
        assert (result.shape, result.dtype, result.flags.c_contiguous) == ((2, 4), "i2", True)
        assert getattr(result, "device", None) == getattr(array, "device", None)
    check_reductions(arrays, values)
    check_copies(arrays, values)


def test_numpy_scalars_count_as_0d_arrays():
    (total, _) = collectives.all_reduce([np.float32(1), np.float32(2)])
    np.testing.assert_array_equal(total, np.array(3, "f4"), strict=True)


def test_cpu_collective_follows_launches_on_each_current_stream():
    arrays, gate = [np.zeros(2), np.zeros(2)], threading.Event()
    streams = [gpumagic.stream("s", f"cpu:{index}") for index in range(2)]
    with MultiStreamGuard(streams):
        with DeviceGuard("cpu:1"):
            gpumagic.launch(gate.wait)
            gpumagic.launch(arrays[1].fill, 5)
        threading.Timer(0.1, gate.set).start()
        assert collectives.reduce(arrays).tolist() == [5, 5]


def test_cpu_collective_raises_the_failure_of_a_launch_before_it():
    with DeviceGuard("cpu:1"):
        gpumagic.launch(divmod, 1, 0)
    with pytest.raises(gpumagic.LaunchError, match="ZeroDivisionError"):
        collectives.all_reduce(samples())


def test_bad_arguments_are_refused_before_any_work(place, machine):
    a, b, c = arrays = place(samples())
    longer, wider = place(samples((7,))), place(samples(dtype="f8"))
    refusals = [
        ("at least one", "all_gather", [], {}),
        ("list of arrays", "all_reduce", a, {}),
        ("list of arrays", "all_reduce", None, {}),
        (r"arrays\[1\] is of type list", "all_reduce", [a, [1.0]], {}),
        (r"arrays\[2\] has shape \(7,\)", "all_gather", [a, b, longer[2]], {}),
        (r"arrays\[1\] has dtype float64", "broadcast", [a, wider[1], c], {}),
        ("Choose from", "all_reduce", arrays, {"op": "mean"}),
        ("only op for complex64", "reduce", place(samples(dtype="c8")), {"op": "max"}),
        ("3 equal parts", "reduce_scatter", longer, {}),
        ("3 equal parts", "reduce_scatter", place(samples(())), {}),
        ("cannot be reduced", "all_reduce", [np.array(["a"])], {}),
        ("mask", "all_reduce", [np.ma.array([1])], {}),
        *(("from 0 to 2", "reduce", arrays, {"root": bad}) for bad in (3, -1, 1.0, True, None)),
    ]
    if not isinstance(a, np.ndarray):
        refusals += [
            ("both on cuda:2", "all_reduce", [a, b, a], {}),
            ("only CuPy arrays", "all_reduce", [a, samples()[0]], {}),
        ]
    before = machine.calls.copy()
    for message, name, given, options in refusals:
        with pytest.raises(UsageError, match=message):
            getattr(collectives, name)(given, **options)
    assert machine.calls == before


@three_gpus
def test_gpu_collective_waits_for_every_ranks_current_stream(cp, surfacing):
    values = samples()
    arrays, sources = upload([np.zeros(6, "f4")] * 3), upload(values)
    streams = []
    for array in arrays:
        with DeviceGuard(array.device.id):
            gpumagic.synchronize()
            streams.append(gpumagic.stream(cp.cuda.Stream(non_blocking=True)))
    with MultiStreamGuard(streams):
        for array, source in zip(arrays, sources, strict=True):
            with DeviceGuard(array.device.id):
                array.data.copy_from_device_async(source.data, source.nbytes)
        assert_equal(collectives.all_reduce(arrays), [sum(values)] * 3, arrays)


@three_gpus
def test_strided_inputs_are_packed_on_their_own_streams(cp, machine):
    arrays = [each[::2] for each in upload(samples())]
    streams = [gpumagic.stream("s", array.device.id) for array in arrays]
    with MultiStreamGuard(streams):
        collectives.all_reduce(arrays)
    assert [work.stream for work in machine.launches] == [stream.handle for stream in streams]


@three_gpus
def test_communicators_are_kept_and_follow_the_lists_order(cp, machine):
    values = samples()
    for ordinals in [(0, 1, 2), (2, 1, 0)] * 2:
        check_copies(upload(values, ordinals), values)
    assert machine.calls["ncclCommInitAll"] == 2


@three_gpus
def test_other_gpus_get_no_context_and_the_device_stays(cp, machine):
    arrays = upload(samples(), (1, 2))
    before = gpumagic.current_device()
    collectives.all_reduce(arrays)
    assert gpumagic.current_device() == before
    assert machine.contexts == [1, 2]


@three_gpus
def test_a_failed_call_ends_the_group(cp, machine):
    values = samples()
    arrays = upload(values)
    collectives.all_reduce(arrays)
    for allowed in range(500):
        machine.fail_call(allowed)
        try:
            collectives.all_reduce(arrays)
        except RuntimeError:
            if machine.failed_call == "ncclAllReduce":
                break
        else:
            # Putting a context back is tried twice, and a failed look for a reset finds none.
            assert machine.failed_call in ("cuCtxSetCurrent", "cuCtxGetId")
    assert machine.failed_call == "ncclAllReduce"
    assert machine.calls["ncclGroupEnd"] == machine.calls["ncclGroupStart"]
    check_reductions(arrays, values, ["sum"])


@three_gpus
def test_an_interrupt_leaves_no_rank_out(cp, machine):
    values = samples()
    arrays = upload(values)

    class InterruptAtFirstRank(type(machine.calls)):
        def __setitem__(self, name, count):
            super().__setitem__(name, count)
            if (name, count) == ("ncclAllReduce", 1):
                signal.raise_signal(signal.SIGINT)

    machine.calls = InterruptAtFirstRank()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        collectives.all_reduce(arrays)
    assert (machine.calls["ncclAllReduce"], machine.calls["ncclGroupEnd"]) == (3, 1)
    check_reductions(arrays, values, ["sum"])


@three_gpus
def test_missing_nccl_names_the_package_and_one_gpu_needs_none(cp, machine, monkeypatch):
    monkeypatch.setenv("SIMULATOR_NO_NCCL", "1")
    values = samples()
    arrays = upload(values)
    with pytest.raises(UsageError, match=r"pip install nvidia-nccl-cu1[23]$"):
        collectives.all_reduce([each[::2] for each in arrays])
    assert not machine.launches
    check_copies(arrays[:1], values[:1])
    monkeypatch.delenv("SIMULATOR_NO_NCCL")
    check_copies(arrays, values)


@pytest.mark.unforked
def test_collectives_load_at_first_use_and_need_no_cupy(child_env):
    program = """
        import sys, gpumagic
        assert "gpumagic.collectives" not in sys.modules and "collectives" in dir(gpumagic)
        import numpy
        print(gpumagic.collectives.reduce([numpy.ones(2)] * 3), "cupy" in sys.modules)
    """
    assert run_python(program, child_env(gpus=0)).stdout == "[3. 3.] False\n"
