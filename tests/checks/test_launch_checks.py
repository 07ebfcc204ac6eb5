"""What launch() refuses, and what it lets through, with real CuPy.

No kernel here reads its arguments, so a wrong one that gets through cannot fault on hardware.
"""

import pytest

import gpumagic as gm
from gpumagic.backends.cuda import driver
from gpumagic.checks import limits
from gpumagic.libraries.cupy import launches
from gpumagic.watching import calls

np = pytest.importorskip("numpy")

SHARED_BYTES, SHARED_BYTES_WITH_OPT_IN = 8, 97  # cudaDeviceAttr


def check(kernel, device, args, kwargs):
    if found := limits.problem(launches.describe_raw((kernel, *args), kwargs), device):
        raise gm.LaunchError(found.what)


@pytest.fixture
def build(cp):
    def build(parameters="", before="", body="", bounds="", **settings):
        if "half" in parameters or "complex" in parameters:
            before += "#include <cupy/complex.cuh>\n#include <cuda_fp16.h>\n"
        code = f'{before}\nextern "C" __global__ void {bounds} scale({parameters}) {{{body}}}'
        return cp.RawKernel(code, "scale", **settings)

    return build


@pytest.fixture
def model(request):
    """The simulator's machine, or None on hardware."""
    return None if request.config.getoption("--gpu") else request.getfixturevalue("machine")


@pytest.fixture
def launched(cp, monkeypatch):
    """The stream of each launch that CuPy was given and the driver took."""
    streams, end = [], calls._WatchedCall.end

    def observed(call):
        end(call)
        streams.append(gm.current_stream())

    monkeypatch.setattr(calls._WatchedCall, "end", observed)
    return streams


@pytest.fixture
def refusal(launched, model):
    """Launches, and returns the error's text, or None if the kernel ran."""

    def refusal(kernel, *args, **kwargs):
        before, text = len(launched), None
        try:
            gm.launch(kernel, *args, **kwargs)
        except gm.LaunchError as error:
            text = str(error)
            assert (error.code, error.sticky) == (None, False)
            assert text.startswith("scale was not launched: ") and "\nhelp: " in text
        gm.synchronize()
        assert len(launched) == before + (text is None)
        assert model is None or len(model.launches) == len(launched)
        return text

    return refusal


@pytest.fixture
def expect(build, refusal):
    """Checks values for one parameter: some that pass, and pairs of a value and its message."""

    def expect(parameter, passing, refused=()):
        kernel = build(parameter)
        for value in passing:
            assert refusal(kernel, (1,), (1,), (value,)) is None
        for value, *phrases in refused:
            message = refusal(kernel, (1,), (1,), (value,)) or "it was launched"
            for phrase in (f"argument 1 (`{parameter}`)", *phrases):
                assert phrase in message

    return expect


def test_sizes_that_cannot_work_are_refused(build, refusal):
    kernel = build()
    for grid, block, phrase in [
        ((1,), (1025,), "block's x size is 1025, but cuda:0 allows at most 1024"),
        ((1,), (1, 1, 65), "block's z size is 65"),
        ((1,), (32, 33), "1,056 threads, but cuda:0 allows at most 1,024"),
        ((1, 65536), (1,), "grid's y size is 65536"),
        ((2**32 + 1,), (1,), "allows at most 2147483647"),
        ((-4,), (1,), "CuPy would take as 1"),
        ((1000 / 256,), (1,), "not an int"),
        (4, (1,), "grid is 4, not a tuple"),
        ((1,), (), "block is (), not a tuple"),
        ((2, 2, 2, 2), (1,), "4 dimensions"),
    ]:
        assert phrase in refusal(kernel, grid, block, ())


def test_sizes_that_cupy_launches_as_meant_pass(build, refusal):
    kernel = build()
    for grid, block in [
        ((1, 65535), (1,)),
        ((1, 1, 65535), (1,)),
        ((1,), (1024,)),
        ((np.int64(3),), (4, 4, 64)),
        ((0,), (0,)),
        ((2, 1, 1, 1), (32, 32)),
    ]:
        assert refusal(kernel, grid, block, ()) is None


def test_the_largest_grid_passes(build):
    """It is only checked: a GPU would never finish it."""
    kernel, gpu = build(), gm.Device("cuda:0")
    with gm.device(gpu):
        check(kernel, gpu, ((2**31 - 1, 65535, 65535), (1024,), ()), {})
        with pytest.raises(gm.LaunchError, match="grid's x size"):
            check(kernel, gpu, ((2**31, 65535, 65535), (1024,), ()), {})


def test_keywords_are_checked_and_a_missing_one_is_cupys_to_report(build, refusal):
    assert "2048" in refusal(build(), grid=(1,), block=(2048,), args=())
    with pytest.raises(TypeError):
        gm.launch(build(), (1,), (1,))


def test_the_compiled_kernels_own_thread_limit_counts(build, refusal):
    kernel = build(bounds="__launch_bounds__(256)")
    assert refusal(kernel, (1,), (256,), ()) is None
    assert "this kernel allows at most 256" in refusal(kernel, (1,), (16, 17), ())


def test_shared_memory_counts_static_bytes_and_follows_the_opt_in(cp, build, refusal):
    kernel = build(body="__shared__ volatile char own[1024]; own[threadIdx.x] = own[1023];")
    keys = SHARED_BYTES, SHARED_BYTES_WITH_OPT_IN
    most = max(cp.cuda.runtime.deviceGetAttribute(key, 0) for key in keys)
    static = kernel.shared_size_bytes
    assert static >= 1024
    launch, room = (kernel, (1,), (1,), ()), most - static
    kernel.max_dynamic_shared_size_bytes = 4096
    assert refusal(*launch, shared_mem=4096) is None
    assert f"max_dynamic_shared_size_bytes = {room}" in refusal(*launch, shared_mem=room)
    kernel.max_dynamic_shared_size_bytes = room
    assert refusal(*launch, shared_mem=room) is None
    assert f"on top of {static} static bytes" in refusal(*launch, shared_mem=room + 1)
    assert "shared_mem is -1" in refusal(*launch, shared_mem=-1)


def test_the_number_of_arguments_must_match(cp, build, refusal):
    kernel, x = build("float* x, int"), cp.empty(2, "f")
    assert refusal(kernel, (1,), (1,), [x, 2]) is None
    assert "takes 2 arguments, but got 1" in refusal(kernel, (1,), (1,), (x,))
    assert "each of: float* x, int." in refusal(kernel, (1,), (1,), (x, 2, 3))
    assert "not in a tuple" in refusal(kernel, (1,), (1,), x)
    assert "argument 2 (`int`)" in refusal(kernel, (1,), (1,), (x, 2.5))


def test_real_numbers_need_the_parameters_precision(cp, expect):
    expect(
        "float a",
        [np.float32(2), np.float32("nan"), np.ones(1, "f"), 0, 0.0],
        [
            (2.0, "Python float 2.0", "would read as 0.0", "numpy.float32(a)"),
            (1, "Python int 1"),
            (2**63, "past 63 bits"),
            (np.float64(2), "NumPy float64"),
            (np.int32(2), "NumPy int32"),
            (np.float16(2), "of 2 bytes, but the kernel reads 4"),
            (np.ones(3, "f"), "3 elements"),
            (cp.empty((), "f"), "its address", "numpy.float32(a.item())"),
        ],
    )
    expect("double a", [2.5, float("nan"), 0], [(2, "numpy.float64(a)"), (np.float32(2),)])


def test_integers_pass_where_they_fit(cp, expect):
    expect(
        "int n",
        [5, -(2**31), 2**31 - 1, True, np.int32(5), np.uint32(5), np.int64(-5)],
        [(2**31, "32 bits"), (np.int64(2**40),), (5.0, "numpy.int32(n)"), (np.int16(5),)],
    )
    expect("unsigned n", [2**32 - 1, -1], [(2**32,)])
    expect("size_t n", [2**40], [(np.int32(5), "numpy.uint64(n)"), (cp.empty(4),)])
    expect("unsigned long long address", [cp.empty(4)], [(cp.empty(()),)])
    expect("bool on", [True, 0, np.bool_(True)], [(256, "bool(on)")])


def test_complex_numbers_and_vectors_by_value(expect):
    expect("complex<float> z", [np.complex64(1j)], [(1j, "numpy.complex64(z)"), (2.0,)])
    pair = np.ones(1, "f,f")
    expect("float2 v", [pair, np.complex64(1j)], [(2.0, "not a vector"), (1j,), (np.float32(1),)])
    expect("float3 v", [np.ones(1, "f,f,f")], [(pair, "reads 12")])


def test_a_pointer_takes_device_memory_or_an_address(cp, expect):
    x = cp.empty(4, "f")
    expect(
        "float* x",
        [x, x.data, x.data.ptr, np.uint64(x.data.ptr), np.array([x.data.ptr]), None],
        [
            (np.ones(4, "f"), "host memory", "cupy.asarray(x)"),
            (np.zeros(1, "q"), "host memory"),
            (2.0, "as an address"),
            (np.int32(4), "as an address"),
        ],
    )


@pytest.mark.parametrize(
    ("parameter", "passing", "refused"),
    [
        ("float* x", ["float32", "complex64"], ["float64", "int32", "float16"]),
        ("int* x", ["int32", "uint32"], ["int64", "float32", "bool"]),
        ("bool* x", ["bool", "uint8"], ["int32"]),
        ("void* x", ["float64"], []),
        ("unsigned char* x", ["float64", "bool"], []),
        ("uint4* x", ["float32"], []),
        ("float2* x", ["float32", "complex64"], ["complex128"]),
        ("float4* x", ["float32", "float16"], ["float64"]),
        ("half* x", ["float16", "uint16"], ["float32"]),
        ("complex<double>* x", ["complex128", "float64"], ["complex64"]),
        ("float** x", ["uint64"], []),
    ],
)
def test_an_arrays_dtype_must_suit_the_pointer(cp, expect, parameter, passing, refused):
    expect(
        parameter,
        [cp.empty(8, dtype) for dtype in passing],
        [(cp.empty(8, dtype), f"array of {dtype}", "x.astype(") for dtype in refused],
    )


def test_a_view_passes_unless_it_has_gaps_repeats_or_runs_backwards(cp, expect):
    x = cp.empty((4, 5, 6), "f")
    dense = [x[1:], x.T, x.transpose(1, 0, 2), x[:, None], x[:0, ::2], x[::2].data]
    strided = [x[::2], x[:, :, 0], x[:, :3], x[::-1], cp.broadcast_to(x[0], x.shape)]
    expect("float* x", dense, [(view, "cupy.ascontiguousarray(x)") for view in strided])


@pytest.mark.gpus(2)
def test_another_devices_array_is_refused_unless_every_device_reaches_it(cp, expect):
    there = cp.empty(4, "f")
    pinned = cp.cuda.alloc_pinned_memory(16)
    memory = cp.cuda.UnownedMemory(pinned.ptr, 16, pinned, device_id=0)
    mapped = cp.ndarray(4, "f", cp.cuda.MemoryPointer(memory, 0))
    with gm.device(1):
        passing = [cp.empty(4, "f"), mapped, there.data]
        expect("float* x", passing, [(there, "on cuda:0, but the launch is on cuda:1")])


def test_an_unreadable_signature_leaves_the_limits_and_the_sizes_to_check(cp, build, refusal):
    for kernel, value in [
        (build("real a", "typedef double real;"), 2.0),
        (build("float a", options=("-DWIDE",), before="#if WIDE\n#define a a, int b\n#endif"), 2.0),
        (build("Pair p", "struct Pair { float a; int b; };"), np.ones(1, "f,i")),
    ]:
        assert "argument" in refusal(kernel, (1,), (1,), (value, 1, 1))
        assert "2048" in refusal(kernel, (1,), (2048,), (value, 1))


def test_a_modules_kernels_are_checked_and_its_templates_pass(cp, refusal):
    code = """template <class T> __global__ void fill(T a) {}
    extern "C" __global__ void scale(float a) {}"""
    module = cp.RawModule(code=code, name_expressions=["fill<double>"])
    assert refusal(module.get_function("fill<double>"), (1,), (1,), (2.0,)) is None
    plain = cp.RawModule(code=code).get_function("scale")
    assert "`float a`" in refusal(plain, (1,), (1,), (2.0,))


def test_a_repeated_check_asks_the_driver_nothing(cp, build, model, monkeypatch):
    kernel, call = build("float* x, int n"), ((1,), (32,), (cp.empty(4, "f"), 4))
    asked, attempt = [], driver.attempt
    monkeypatch.setattr(driver, "attempt", lambda *args: asked.append(args[0]) or attempt(*args))
    gm.launch(kernel, *call)
    assert "cuFuncGetAttribute" in asked
    asked.clear()
    before = model and model.calls.copy()
    check(kernel, gm.Device("cuda:0"), call, {})
    assert not asked
    assert model is None or model.calls == before


def test_checks_leave_a_graph_capture_intact(cp, build, launched, model):
    kernel, stream = build("float a"), cp.cuda.Stream(non_blocking=True)
    flag = cp.asarray(np.zeros(1, "B"))
    cp.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        with pytest.raises(gm.LaunchError, match="float a"):
            gm.launch(kernel, (1,), (1,), (2.0,))
        gm.launch(kernel, (1,), (1,), (np.float32(2),), shared_mem=64)
        flag.data.memset_async(1, 1, stream)
        graph = stream.end_capture()
        assert [each.handle for each in launched] == [stream.ptr]
        assert flag.get()[0] == 0
        assert model is None or not model.launches
        graph.launch()
        assert flag.get()[0] == 1
    assert model is None or len(model.launches) == 1
