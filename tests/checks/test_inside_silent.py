"""Under --check a correct kernel stays silent, and one that cannot be copied runs as it is."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpumagic as gm
from gpumagic import ptx
from gpumagic.checks import instrumented

HALF = "#include <cuda_fp16.h>"
WORD_OF_A_HALF = """
__device__ void set(short* p, short value) {
    unsigned* word = (unsigned*)((char*)p - ((size_t)p & 2));
    atomicOr(word, (unsigned)value << 8 * ((size_t)p & 2));
}"""
MANY_REGISTERS = """
float v[48];
#pragma unroll
for (int i = 0; i < 48; i++) v[i] = x[(threadIdx.x + i * n) % 64];
__syncthreads();
#pragma unroll
for (int i = 0; i < 48; i++) if (!threadIdx.x) x[i] = v[i] * v[47 - i];"""


@pytest.fixture
def make(cp):
    gm.watch()

    def make(parameters, body, before="", **options):
        source = f'{before}\nextern "C" __global__ void k({parameters}) {{\n{body}\n}}'
        return cp.RawKernel(source, "k", **options)

    return make


@pytest.fixture
def checked(cp, capsys):
    """Runs some work under --check, and returns the notices."""

    def checked(work):
        with gm.device(0, check=True):
            work()
        return capsys.readouterr().err

    return checked


CORRECT = {
    "a view that reads its base": (
        "float* x",
        "x[0] = x[-3] + x[5];",
        "",
        "f4",
        10,
        slice(4, 6),
    ),
    "half atomics": ("__half* x", "atomicAdd(x + 2, __float2half(1));", HALF, "f2", 3, ...),
    "the word around a half": ("short* x", "set(x + 2, 8);", WORD_OF_A_HALF, "i2", 3, ...),
    "a rounded pointer": ("char* x", "*x = *(int*)((size_t)(x + 4) & ~3) & 7;", "", "i1", 5, ...),
    "a widened load": (
        "float* x",
        "float* p = (float*)__builtin_assume_aligned(x, 16); x[0] = p[0] + p[1] + p[2];",
        *("", "f4", 3, ...),
    ),
    "denormals": ("float* x", "x[1] = x[1] * 1e-40f + x[2] * 1e-39f;", "", "f4", 3, ...),
    "a slow path of sin": (
        "double* x",
        "x[1] = sin(x[2] * 1e30) + pow(x[3], x[2]);",
        "",
        "f8",
        4,
        ...,
    ),
    "recursion": (
        "int* x",
        "x[0] = total(x, 9);",
        "__device__ __noinline__ int total(int* p, int n) "
        "{ return n < 2 ? p[n] : total(p, n - 1) + total(p, n - 2); }",
        *("i4", 2, ...),
    ),
    "full constant memory": (
        "float* x",
        "x[0] = full[(int)x[1]];",
        "__constant__ float full[16384] = {5, 6};",
        *("f4", 2, ...),
    ),
}


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_kernel_is_silent_and_gives_the_same_bits(cp, make, checked, case):
    parameters, body, before, dtype, size, part = CORRECT[case]
    kernel, (plain, x) = (
        make(parameters, body, before),
        (cp.arange(size).astype(dtype) for _ in "ab"),
    )
    kernel((1,), (1,), (plain[part],))
    assert not checked(lambda: kernel((1,), (1,), (x[part],)))
    assert x.get().tobytes() == plain.get().tobytes() != np.arange(size).astype(dtype).tobytes()


@pytest.mark.parametrize(
    "body", ["x[y - x] = 7;", "*(float*)((size_t)x ^ (size_t)x ^ (size_t)y) = 7;"]
)
def test_a_pointer_that_is_made_of_two_is_the_one_it_equals(cp, make, checked, body):
    x, y = cp.zeros(1, "f"), cp.zeros(1, "f")
    assert not checked(lambda: make("float* x, float* y", body)((1,), (1,), (x, y)))
    assert y.tolist() == [7]


def test_a_block_of_1024_threads_is_still_launched(cp, make, checked):
    kernel, x = make("float* x, int n", MANY_REGISTERS), cp.ones(64, "f")
    assert kernel.max_threads_per_block == 1024
    assert not checked(lambda: kernel((1,), (1024,), (x, 3)))


def test_module_variables_are_the_originals(cp, checked):
    gm.watch()
    module = cp.RawModule(
        code="""__device__ int calls, *where = &calls; __constant__ int step;
        extern "C" __global__ void k(int* x) {
            calls += step; x[0] += 100; x[1] = where == &calls; }"""
    )
    calls, step = (cp.ndarray(1, "i", module.get_global(name)) for name in ("calls", "step"))
    kernel, x = module.get_function("k"), cp.zeros(2, "i")
    for value in (1, 20):
        step.set(np.int32([value]))
        assert not checked(lambda: kernel((1,), (1,), (x,)))
    kernel((1,), (1,), (x,))
    assert (calls.tolist(), x.tolist()) == ([41], [300, 1])


def test_threads_and_streams_each_get_their_own_bounds(cp, make, capsys):
    kernel = make("int* x, int n", "for (int i = 0; i < n; i++) x[i] += 1;")
    gm.watch(check=True)

    def work(size):
        with cp.cuda.Stream(non_blocking=True):
            x = cp.zeros(size, "i")
            for _ in range(10):
                kernel((1,), (1,), (x, size))
            with pytest.raises(gm.BoundsError, match=rf"x\[{size}\]"):
                kernel((1,), (1,), (x, size + 1))
            return set(x.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [10, 2000, 30, 50_000])) == [{11}] * 4
    assert not capsys.readouterr().err


def test_a_graph_captures_the_original(cp, make, checked, machine):
    kernel, x, stream = make("float* x", "x[4] = 1;"), cp.zeros(8, "f")[:4].copy(), cp.cuda.Stream()

    def capture():
        with stream:
            stream.begin_capture()
            kernel((1,), (1,), (x,))
            stream.end_capture().launch()

    assert not checked(capture) and [work.kind for work in machine.captured] == ["kernel"]


def test_a_transposed_view_gets_a_notice_and_is_launched(cp, make, checked):
    x = cp.zeros((2, 3), "f")
    assert "ascontiguousarray" in checked(lambda: make("float* x", "x[1] = 1;")((1,), (1,), (x.T,)))
    assert x.sum() == 1


def test_an_access_that_cannot_be_traced_gets_one_notice(cp, make, checked):
    x, kernel = cp.zeros(1, "f"), make("float** table", "**table += 1;")
    table = cp.asarray([x.data.ptr], "u8")
    said = checked(lambda: [kernel((1,), (1,), (table,)) for _ in range(2)])
    assert said.count("cannot trace") == 1 and "**table += 1;" in said and x.tolist() == [2]


def refuse_to_launch(monkeypatch):
    original = ptx.instrument

    def instrument(*arguments):
        made = original(*arguments)
        made.text = made.text.replace(".maxnreg 64", ".maxntid 1")
        return made

    monkeypatch.setattr(ptx, "instrument", instrument)


@pytest.mark.parametrize(
    "why", ["binary", "pointer", "refused the instrumented code", "could not be launched"]
)
def test_without_a_copy_the_original_runs_once_with_its_redzones(
    cp, make, capsys, monkeypatch, tmp_path, why
):
    before = "__device__ int a(int n) { return n; } __device__ int (*f[])(int) = {a};"
    index = "f[n / 9](n)" if why == "pointer" else "n"
    kernel = make("int* x, int n", f"if (!threadIdx.x) x[{index}] += 1;", before)
    if why == "binary":
        cubin = cp.cuda.compiler._NVRTCProgram(kernel.code, method="cubin").compile(
            ("-arch=sm_90",)
        )
        (tmp_path / "k.cubin").write_bytes(cubin[0])
        kernel = cp.RawModule(path=str(tmp_path / "k.cubin")).get_function("k")
    elif why == "refused the instrumented code":
        monkeypatch.setattr("gpumagic.ptx.record.STATE", "no such instruction;")
    elif why == "could not be launched":
        refuse_to_launch(monkeypatch)
    gm.watch(check=True)
    x = cp.zeros(4, "i")
    for _ in range(2):
        kernel((1,), (2,), (x, 0))
    with pytest.raises(gm.BoundsError, match="wrote 4 bytes past the end"):
        kernel((1,), (2,), (x, 4))
    (notice,) = capsys.readouterr().err.splitlines()
    assert "cannot look inside kernel k" in notice and why in notice and x[0] == 2


def test_ptx_that_is_newer_than_the_driver_is_lowered(cp, make, checked, monkeypatch):
    monkeypatch.setattr("testbed.compilers._NEWEST_PTX", (8, 5))
    monkeypatch.setattr(instrumented.detect, "driver_cuda_version", lambda: 12060)
    kernel, x = make("float* x", "x[4] = 1;"), cp.zeros(4, "f")
    with pytest.raises(gm.BoundsError, match=r"writes x\[4\]"):
        checked(lambda: kernel((1,), (1,), (x,)))


def test_a_later_launch_makes_few_more_driver_calls(cp, make, machine):
    kernel = make("float* x", "extern __shared__ float s[]; *s = 1; __syncthreads(); *x = *s;")
    arrays = [cp.zeros(4, "f") for _ in range(2)]
    cp.cuda.Stream().use()

    def calls():
        for x in arrays:
            machine.calls.clear()
            kernel((1,), (1,), (x,), shared_mem=64)
        del machine.calls["cuStreamQuery"]
        return machine.calls.copy()

    plain = calls()
    gm.watch(check=True)
    assert (extra := calls() - plain).total() <= 8, extra


def test_a_script_prints_the_report_alone(cp, child_env, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import cupy\n"
        """k = cupy.RawKernel('extern "C" __global__ void k(int* x) { x[4] = 1; }', "k")\n"""
        "k((1,), (1,), (cupy.zeros(4, 'i'),))\n"
    )
    command = [sys.executable, "-m", "gpumagic", "run", "--check", script]
    done = subprocess.run(command, env=child_env(), capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("BoundsError: kernel k writes x[4]")
    assert (
        "job.py, line 2, in kernel k" in done.stderr and "queued by job.py, line 3" in done.stderr
    )
