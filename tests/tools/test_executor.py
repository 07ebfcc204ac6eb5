"""The simulator runs CuPy's kernels, and a fault comes from what a kernel does."""

import ctypes
import time

import numpy as np
import pytest

ONE = (1,), (1,)
HEAD = ".version 8.0\n.target sm_90\n.address_size 64\n"


@pytest.fixture
def driver(cp, machine):
    from cuda.bindings import driver

    cp.cuda.Device(0).use()
    return driver


@pytest.fixture
def kernel(cp):
    def make(parameters, body, before="", **options):
        source = f'{before}\nextern "C" __global__ void k({parameters}) {{\n{body}\n}}'
        return cp.RawKernel(source, "k", **options)

    return make


def test_cupys_own_kernels_agree_with_numpy(cp):
    chance = np.random.default_rng(0)
    x, index = chance.random((37, 53), "f") * 9 + 1, chance.integers(-37, 37, 100)

    def results(xp, x, index):
        yield xp.sin(x) * x.T[:1, :1]
        yield x.sum(axis=1)
        yield x.argmax()
        yield x[index]
        yield x[x > 5]
        yield index.cumsum()
        yield xp.bincount(index + 37)
        yield x.astype("e") * x.astype("e")

    on_gpu = results(cp, cp.asarray(x), cp.asarray(index))
    for got, wanted in zip(on_gpu, results(np, x, index), strict=True):
        np.testing.assert_allclose(got.get(), wanted, rtol=1e-5, atol=1e-5)


def test_threads_meet_in_shared_memory_barriers_shuffles_and_votes(cp, kernel):
    body = """
    extern __shared__ int dynamic[];
    __shared__ int fixed[96];
    int t = threadIdx.x, v = x[blockIdx.x * 96 + t], *row = out + (blockIdx.x * 96 + t) * 7;
    fixed[t] = v; dynamic[t] = -v;
    row[0] = __syncthreads_count(v & 1);
    row[1] = fixed[95 - t] * 1000 + dynamic[(t + 1) % 96];
    row[2] = __shfl_up_sync(~0u, v, 3, 16);
    row[3] = __popc(__ballot_sync(~0u, v > 50));
    row[4] = __popc(__match_any_sync(~0u, v % 3));
    row[5] = __reduce_max_sync(~0u, v);
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
    row[6] = v;"""
    x, out = np.random.default_rng(1).integers(0, 100, (2, 96), "i"), cp.zeros((2, 96, 7), "i")
    kernel("int* x, int* out", body)((2,), (96,), (cp.asarray(x), out), shared_mem=384)
    warps, halves = x.reshape(2, 3, 32), x.reshape(2, 6, 16)
    wanted = [
        (x % 2).sum(1).repeat(96),
        x[:, ::-1] * 1000 - np.roll(x, -1, 1),
        np.concatenate([halves[..., :3], halves[..., :-3]], 2),
        (warps > 50).sum(2).repeat(32),
        (warps[..., None] % 3 == warps[:, :, None] % 3).sum(3),
        warps.max(2).repeat(32),
        warps.sum(2).repeat(32),
    ]
    assert out.get().reshape(-1, 7).T.tolist() == [each.ravel().tolist() for each in wanted]


def test_atomics_and_a_spin_lock_lose_no_update(cp, kernel):
    body = """
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    atomicAdd(f, 0.5f); atomicAdd(h + 1, __float2half(1)); atomicMax(n, i); atomicInc((unsigned*)n + 1, 9);
    while (atomicCAS(n + 2, 0, 1));
    ((volatile int*)n)[3] += 2;
    atomicExch(n + 2, 0);"""  # noqa: E501
    f, h, n = cp.zeros(1, "f"), cp.zeros(2, "e"), cp.zeros(4, "i")
    kernel("float* f, __half* h, int* n", body, "#include <cuda_fp16.h>")((3,), (64,), (f, h, n))
    assert (f.tolist(), h.tolist(), n.tolist()) == ([96], [0, 192], [191, 2, 0, 384])


def test_calls_recursion_local_arrays_and_module_variables(cp):
    module = cp.RawModule(
        code="""
        __device__ int counter = 5, table[4] = {1, 2}, *second = table + 1;
        __constant__ float weights[2];
        __device__ __noinline__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
        __device__ __noinline__ int first(int n) { return n + table[0]; }
        __device__ __noinline__ void fill(int* p) { for (int i = 0; i < 9; i++) p[i] = i * i; }
        __device__ int (*choices[])(int) = {fib, first};
        extern "C" __global__ void k(int* out, int n) {
            int local[9]; fill(local);
            out[threadIdx.x] = choices[threadIdx.x](n) + local[n % 9] + *second + weights[1];
            atomicAdd(&counter, 1);
        }"""
    )
    cp.ndarray(2, "f", module.get_global("weights")).set(np.float32([0, 1000]))
    out = cp.zeros(2, "i")
    module.get_function("k")((1,), (2,), (out, np.int32(12)))
    assert out.tolist() == [144 + 9 + 2 + 1000, 13 + 9 + 2 + 1000]
    assert cp.ndarray(1, "i", module.get_global("counter")).tolist() == [7]


def test_the_blocks_of_a_cooperative_launch_wait_for_each_other(cp, kernel):
    body = """atomicAdd(x, 1); while (*(volatile int*)x < gridDim.x);
    x[1 + blockIdx.x] = x[0];"""
    x = cp.zeros(4, "i")
    source = f'extern "C" __global__ void k(int* x) {{ {body} }}'
    function = cp.RawKernel(source, "k").kernel
    function((3,), (1,), (x,), enable_cooperative_groups=True)
    assert x.tolist() == [3] * 4


def test_printf_formats_its_arguments(cp, kernel, capfd):
    body = r'printf("%d %5.2f %s %lld%% %c\n", (int)threadIdx.x, 1.5, "ok", 1LL << 40, 120);'
    kernel("", body)((1,), (2,), ())
    cp.cuda.Device().synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "".join(f"{n}  1.50 ok {2**40}% x\n" for n in range(2))


def test_a_kernel_polls_the_host_while_other_streams_go_on(cp, kernel, surfacing):
    flag = np.frombuffer(cp.cuda.alloc_pinned_memory(4), "i", 1)
    flag[0], x, y = 0, cp.zeros(1, "i"), cp.zeros(1, "i")
    copy = kernel("int* x, volatile int* flag", "while (!*flag); *x = *flag;")
    with cp.cuda.Stream(non_blocking=True) as stream:
        copy(*ONE, (x, flag.ctypes.data))
    assert not stream.done
    y.set(np.int32([3]))
    time.sleep(0.05)
    assert y.tolist() == [3] and not stream.done
    flag[0] = 7
    stream.synchronize()
    assert x.tolist() == [7]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("x[n] = 1;", 0),
        ("x[n << 36] = 1;", 700),
        ("x[0] = x[-(n << 36)];", 700),
        ("atomicAdd(x + (n << 36), 1);", 700),
        ("__shared__ int s[4]; s[n << 16] = 1; __syncthreads(); x[0] = s[0];", 700),
        ("*(int*)((char*)x + n) = 1;", 716),
        ("assert(n == 0);", 710),
        ("if (n) __trap();", 719),
    ],
)
def test_a_fault_comes_from_what_the_kernel_does(cp, driver, kernel, surfacing, body, code):
    kernel("int* x, long long n", body)(*ONE, (cp.zeros(4, "i"), 1))
    assert driver.cuCtxSynchronize() == (code,)


def test_each_thread_that_fails_an_assert_prints_its_line(cp, driver, kernel, capfd):
    kernel("", "assert(threadIdx.x < 30);\n__syncthreads();")((2,), (32,), ())
    assert driver.cuCtxSynchronize() == (710,)
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == 4
    assert lines[-1].endswith("[1,0,0], thread: [31,0,0] Assertion `threadIdx.x < 30` failed.")


def test_a_fault_ends_an_endless_kernel_on_another_stream(cp, driver, kernel, machine):
    x, endless, bad = cp.zeros(1, "i"), cp.cuda.Stream(non_blocking=True), cp.cuda.Stream()
    kernel("volatile int* x", "while (!*x);")(*ONE, (x,), stream=endless)
    assert not endless.done
    kernel("", "__trap();")(*ONE, (), stream=bad)
    assert driver.cuStreamSynchronize(bad.ptr) == driver.cuCtxSynchronize() == (719,)


def load(driver, body, head=HEAD):
    code, module = driver.cuModuleLoadData(f"{head}.entry k() {{ {body} }}\0".encode())
    return code or driver.cuModuleGetFunction(module, b"k")[0]


def test_invalid_and_too_new_ptx_are_refused(driver):
    assert load(driver, "ret;") == 0
    assert load(driver, ".reg .b32 a; add.s64 a, a, 1;") == 218
    assert load(driver, "ret;", HEAD.replace("8.0", "9.9")) == 222
    assert driver.cuModuleLoadData(b"no image\0")[0] == 200


@pytest.mark.parametrize("lacking", ["pmevent 1", "prmt.b32.f4e a, a, a, a"])
def test_an_instruction_or_modifier_that_it_lacks_is_refused_by_name(
    driver, machine, capfd, lacking
):
    name = lacking.split()[0]
    assert load(driver, f".reg .b32 a; {lacking};") == 801
    assert machine.unsupported == {name} and f"needs {name}" in capfd.readouterr().err


def test_a_kernel_is_no_function_and_a_function_ends_with_its_module(driver):
    text = f"{HEAD}.entry k() .maxntid 64 {{ ret; }}\0".encode()
    most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
    library = driver.cuLibraryLoadData(text, None, None, 0, None, None, 0)[1]
    kernel = driver.cuLibraryGetKernel(library, b"k")[1]
    assert driver.cuFuncGetAttribute(most, int(kernel))[0] == 400
    assert driver.cuKernelGetAttribute(most, kernel, 0) == (0, 64)
    assert driver.cuLibraryGetKernel(library, b"other")[0] == 500
    module = driver.cuModuleLoadData(text)[1]
    function = driver.cuModuleGetFunction(module, b"k")[1]
    launches = [driver.cuLaunchKernel(function, 1, 1, 1, n, 1, 1, 0, 0, 0, 0) for n in (64, 65)]
    assert launches == [(0,), (1,)]
    driver.cuModuleUnload(module)
    assert driver.cuFuncGetAttribute(most, function)[0] == 400


def test_a_kernel_is_translated_once_for_all_processes(driver, monkeypatch):
    from gpumagic_simulator.executor import translation

    assert load(driver, "exit;") == 0
    monkeypatch.delattr(translation, "translate")
    assert load(driver, "exit;") == 0
