"""Under --check, a fault inside a CuPy kernel is an ordinary exception that names its line."""

import importlib

import pytest

import gpumagic as gm
import typical
from gpumagic.checks import inside
from notebook import extension_loaded
from shells import Shell

SETUP = """\
import cupy as cp, numpy as np, gpumagic as gm
def make(parameters, body, before=""):
    head = f'extern "C" __global__ void k({parameters})'
    return cp.RawKernel(f'{before}\\n{head} {{\\n{body}\\n}}', "k")
x, y, ONE = cp.zeros(100, "f"), cp.ones(100, "f"), ((1,), (1,))
%config GPUMagic.check = True
"""
SCALE = '''\
scale = cp.RawKernel(r"""
extern "C" __global__ void scale(float* x, long long stride) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    x[i * stride] *= 2;
}""", "scale")
def step(x):
    scale((5,), (256,), (x, np.int64(1)))
'''
REPORT = """\
BoundsError: kernel scale reads x[1024], but x has 1,024 elements

  In[2], line 4, in kernel scale
        3      int i = blockIdx.x * blockDim.x + threadIdx.x;
  --->  4      x[i * stride] *= 2;
        5  }\""", "scale")
  by thread (0, 0, 0) of block (4, 0, 0), and 255 more
  in step, In[2], line 7:  scale((5,), (256,), (x, np.int64(1)))
  queued by In[3], line 2:  step(x)

help: the grid has 1,280 threads for 1,024 elements. Test the index first, as in `if (i < n)`.
note: CUDA is still usable, but x may hold a partial result."""


@pytest.fixture
def shell(cp):
    return Shell(SETUP)


def launch(parameters, body, arguments, sizes="*ONE", before=""):
    return f"make({parameters!r}, {body!r}, {before!r})({sizes}, ({arguments},))"


@pytest.mark.unforked
def test_the_report_is_the_whole_screen_and_the_next_cell_works(cp, child_env):
    setup = "import cupy as cp, numpy as np\nx = cp.ones(1024, 'f')"
    with extension_loaded(child_env(), setup) as notebook:
        notebook.run(SCALE)
        assert notebook.run("%%device 0 --check\nstep(x)").text.strip() == REPORT
        stack = notebook.eval("[(f.function, f.cell, f.line) for f in gpumagic.last_error().stack]")
        assert stack == [("scale", 2, 4), ("step", 2, 7), ("<module>", 3, 2)]
        assert notebook.run("x.get().sum().item()").value == "2048.0"
        assert "Traceback" in notebook.run("%tb").text


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("product", "reads b[20, 0], but b has shape (20, 20)"),
        ("reduction", "reads partial[256], but partial has 256 elements"),
        ("stencil", "reads u[-1], before the start of its 1,000 elements"),
        ("histogram", "updates bins[10], but bins has 10 elements"),
        ("softmax", "reads x[3, 0], but x has shape (3, 50)"),
    ],
)
def test_typical_kernels(cp, capsys, name, said):
    library = importlib.import_module("typical_cupy")
    Shell()
    typical.assert_silent_when_right_and_caught_with_a_slip(library, name, said, capsys)


FLOATS = "float* x, const float* y, long long n"
FAULTS = {
    "into another argument": (
        launch(FLOATS, "x[n] = y[0];", "x, y, (y.data.ptr - x.data.ptr) // 4"),
        ["writes x[", "100 elements"],
    ),
    "through another name": (
        launch(FLOATS, "float* p = x + 1;\nfloat v = p[n];\nx[0] = v;", "x, y, 99"),
        ["reads x[100]", ": float v = p[n];"],
    ),
    "moved out of a loop": (
        launch(FLOATS, "for (int j = 0; j < n; j++)\nx[1] = x[1] / 3 + x[n];", "x, y, 100"),
        ["reads x[100]", ": x[1] = x[1] / 3 + x[n];"],
    ),
    "moved out of a loop, to a line that fills the array": (
        launch(
            FLOATS,
            "__shared__ float s[64]; int t = threadIdx.x; float sum = 0; s[t] = s[t + 32] = t;\n"
            "__syncthreads(); for (int j = 0; j < n / 20; j++) sum = sum * 0.5f + s[t + n];\n"
            "x[t] = sum;",
            "x, y, 70",
        ),
        ["reads s[70]", "sum = sum * 0.5f + s[t + n];"],
    ),
    "after another thread's": (
        launch(
            FLOATS,
            "__shared__ int s[4]; s[threadIdx.x] = y[n + threadIdx.x];\n"
            "__syncthreads(); x[s[3] - 1] = 1;",
            "x, y, 97",
            "(1,), (4,)",
        ),
        ["reads y[100]", "by thread (3, 0, 0)", "= y[n + threadIdx.x];"],
    ),
    "a block that is larger than its shared array": (
        launch(
            FLOATS,
            "__shared__ float s[16]; int t = threadIdx.x; s[t] = 1;\n"
            "__syncthreads(); x[t] = s[t + 16];",
            "x, y, 0",
            "(1,), (32,)",
        ),
        ["writes s[16]", "the block has 32 threads, but s has only 16 elements"],
    ),
    **{
        f"a shared tile{declared}": (
            launch(
                FLOATS,
                f"__shared__ float s{declared}; s[threadIdx.y][threadIdx.x] = *y;\n"
                "__syncthreads(); *x = s[n][n];",
                "x, y, 0",
                "(1,), (4, 8)",
                before="#define T 4\nconstexpr int U = T;\nenum { V = 4 };",
            ),
            [f"writes s[4, 0], but s has shape {shape}", "the block has 4 x 8 threads"],
        )
        for declared, shape in {"[4][4]": (4, 4), "[T][U + 1]": (4, 5), "[V][V]": (4, 4)}.items()
    },
    "an ignored label": (
        launch(FLOATS, "x[0] = y[n];", "x, y, -100"),
        ["reads y[-100]", "PyTorch's ignored label"],
    ),
    "an array of vectors": (
        launch("float4* x, int n", "x[n].y = 1;", "x, 25"),
        ["writes x[25], but x has 25 elements of float4", "the last valid index is 24"],
    ),
    "a Fortran-ordered array": (
        launch(FLOATS, "x[n] = 1;", "cp.zeros((3, 4), 'f', 'F'), y, 13"),
        ["writes x[1, 4], but x has shape (3, 4)"],
    ),
    "past the end, and misaligned": (
        launch(FLOATS, "*(float*)((char*)x + n) = 1;", "x, y, 402"),
        ["writes x[100]", "help: it is misaligned too"],
    ),
    "shared vectors": (
        launch(
            FLOATS, "__shared__ float4 s[8]; s[0].x = *y; __syncthreads(); *x = s[n].x;", "x, y, 8"
        ),
        ["reads s[8], but s has 8 elements"],
    ),
    "shared, at a fixed index": (
        launch(FLOATS, "__shared__ float s[8]; s[n] = *y; __syncthreads(); *x = s[8];", "x, y, 0"),
        ["reads s[8], but s has 8 elements"],
    ),
    "shared, below 0": (
        launch(FLOATS, "__shared__ float s[8]; s[0] = *y; __syncthreads(); *x = s[n];", "x, y, -3"),
        ["reads s[-3], before the start"],
    ),
    "in the last thread of all": (
        launch(
            FLOATS,
            "x[(threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z)"
            " / 18 * 100] = 1;",
            "x, y, 0",
            "(2, 3, 4), (6, 5, 4)",
        ),
        ["by thread (5, 4, 3) of block (1, 2, 3), and no other"],
    ),
    "unsigned": (launch(FLOATS, "x[threadIdx.x - 1] = 1;", "x, y, 0"), ["wrapped round"]),
    "far away": (launch(FLOATS, "x[0] = y[n];", "x, y, 1 << 40"), [f"reads y[{2**40}], but"]),
    "off by one": (
        launch(FLOATS, "if (threadIdx.x <= n) x[threadIdx.x] = 1;", "x, y, 100", "(1,), (128,)"),
        ["writes x[100]", "thread (100, 0, 0)", "and no other", "<= in place of <"],
    ),
    "below 0": (launch(FLOATS, "x[n - 1] = 1;", "x, y, 0"), ["x[-1], before the start", "below 0"]),
    "past a view's base": (
        launch(FLOATS, "x[n] = 1;", "x[90:95], y, 10"),
        ["writes x[10], past the end of the array that it is a view of"],
    ),
    "an empty array": (launch(FLOATS, "x[0] = 1;", "cp.zeros(0, 'f'), y, 0"), ["x has 0 elements"]),
    "a vector": (
        launch(FLOATS, "((float4*)x)[n] = make_float4(1, 2, 3, 4);", "cp.zeros(6, 'f'), y, 1"),
        ["writes x[6], but x has 6 elements", "takes several elements"],
    ),
    "either of two": (
        launch(FLOATS, "x[0] = (n % 2 ? x : y)[n];", "x, y, 100"),
        ["reads y[100]", "any of 2 arrays. This is the nearest"],
    ),
    **{
        f"{name}, of three that one function is given": (
            launch(
                FLOATS,
                "__shared__ float s[8]; s[n] = 1; __syncthreads();\n"
                f"*x = at(s, {by[0]}) + at(y, {by[1]}) + at(w, {by[2]});",
                "x, y, 1",
                before="__constant__ float w[4];\n"
                "__device__ __noinline__ float at(const float* p, int i) { return p[i]; }",
            ),
            [f"reads {name}[{max(by)}], but"],
        )
        for name, by in {"s": (9, 1, 0), "y": (1, 101, 0), "w": (1, 0, 5)}.items()
    },
    **{
        f"the shared array {name}, of two": (
            launch(
                FLOATS,
                "__shared__ __align__(64) float a[8]; __shared__ __align__(64) float b[8];\n"
                "int i = *x; a[i] = 1; b[i] = 2; __syncthreads(); *x = (n ? a : b)[i + 8];",
                f"x, y, {int(name == 'a')}",
            ),
            [f"reads {name}[8], but"],
        )
        for name in "ab"
    },
    "constant": (
        launch(FLOATS, "x[0] = weights[n];", "x, y, 4", before="__constant__ float weights[4];"),
        ["reads weights[4], but weights has 4 elements"],
    ),
    "a module's array": (
        launch(FLOATS, "table[n] = 1;", "x, y, 8", before="__device__ short table[8];"),
        ["writes table[8], but table has 8 elements"],
    ),
    "dynamic shared": (
        launch(
            FLOATS, "extern __shared__ float s[]; s[n] = 1; __syncthreads(); *x = *s;", "x, y, 0"
        ),
        ["writes s[0]", "dynamic shared memory has 0 bytes"],
    ),
    "local": (
        launch(
            FLOATS,
            "float own[8]; for (int i = 0; i < n; i++) own[i] = y[i]; *x = own[n / 2];",
            "x, y, 9",
        ),
        ["writes byte 32 of its local arrays"],
    ),
    "a loop that a skipped read makes endless": (
        launch(FLOATS, "while (y[n] != 7) n++; x[0] = n;", "x, y, 0"),
        ["reads y[100]"],
    ),
    "int overflow": (
        launch("char* big, int n", "big[n * 3] = 1;", "cp.empty(2**31 + 99, 'b'), 715827883"),
        ["writes big[-2147483647]", "32-bit index has overflowed"],
    ),
    "in three dimensions": (
        launch(FLOATS, "x[threadIdx.z * blockIdx.y * 100] = 1;", "x, y, 0", "(2, 3), (2, 2, 2)"),
        ["by thread (0, 0, 1) of block (0, 1, 0), and 15 more"],
    ),
}
OTHERS = {
    "null": (launch(FLOATS, "x[n] = 1;", "None, y, 3"), "writes a null pointer through x"),
    "a loaded null": (
        launch("float** p", "**p = 1;", "cp.zeros(1, 'u8')"),
        "writes a null pointer\n",
    ),
    "misaligned": (
        launch(FLOATS, "*(float2*)x = make_float2(1, 2);", "x[1:], y, 0"),
        "writes 8 bytes at byte 0 of x, which is misaligned",
    ),
    "misaligned at the end": (
        launch(FLOATS, "*(float*)((char*)x + n) = 1;", "x, y, 398"),
        "writes 4 bytes at byte 398 of x, which is misaligned",
    ),
    "assert": (launch(FLOATS, "assert(n > 0);\nassert(n > 5);", "x, y, 1"), "assert: `n > 5`"),
    "trap": (launch(FLOATS, "if (n) __trap();", "x, y, 1"), "kernel k traps"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_an_access_out_of_bounds_is_named_and_not_made(shell, case):
    cell, phrases = FAULTS[case]
    error = shell.fails(cell)
    assert isinstance(error, gm.BoundsError) and all(each in str(error) for each in phrases), str(
        error
    )
    assert shell.ok("y.get().tolist()") == [1] * 100
    assert str(shell.fails(cell)).splitlines()[:3] == str(error).splitlines()[:3]


@pytest.mark.parametrize("case", OTHERS)
def test_other_faults_are_ordinary_exceptions_too(shell, case):
    cell, said = OTHERS[case]
    error = shell.fails(cell)
    assert type(error) is gm.LaunchError and said in str(error) and not error.sticky, error
    assert "of its source: " in error.messages[1] and shell.ok("float(x.sum())") == 0


@pytest.mark.parametrize("kind", ["__noinline__", "__forceinline__"])
def test_lines_go_through_device_functions_and_templates(shell, kind):
    shell.ok(f'''module = cp.RawModule(name_expressions=["copy<float>"], code=r"""
template <typename T> __device__ {kind} T at(const T* p, int i) {{
    return p[i];
}}
template <typename T> __device__ {kind} T twice(const T* p, int i) {{
    return at(p, 0) + at(p, i);
}}
template <typename T> __global__ void copy(T* out, const T* values, int n) {{
    *out = twice(values, n);
}}""")''')
    error = shell.fails("module.get_function('copy<float>')(*ONE, (x, y, 100))")
    assert error.messages[:4] == [
        "kernel copy reads values[100], but values has 100 elements",
        "in at, In[2], line 3: return p[i];",
        "in twice, In[2], line 6: return at(p, 0) + at(p, i);",
        "in copy, In[2], line 9: *out = twice(values, n);",
    ]


def test_a_source_in_a_file_of_its_own_is_found(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.cu").write_text('extern "C" __global__ void k(float* x) {\n  x[100] = 1;\n}\n')
    error = shell.fails("gm.launch(cp.RawKernel(open('k.cu').read(), 'k'), *ONE, (x,))")
    assert error.messages[1] == "in k, k.cu, line 2: x[100] = 1;"


def test_an_elementwise_kernels_raw_arguments_are_checked(shell):
    shell.ok(
        'shift = cp.ElementwiseKernel("raw T a, int32 by", "T b", """\n'
        '    T value = a[i + by];\n    b = value;""", "shift")'
    )
    assert shell.ok("shift(y[::-2], 0, x[:50]).sum().item()") == 50
    error = shell.fails("shift(y[:50], 1, x[:50])")
    assert error.messages[:3] == [
        "kernel shift reads a[50], but a has 50 elements",
        "in shift, In[2], line 2: T value = a[i + by];",
        "by thread (49, 0, 0) of block (0, 0, 0), and no other",
    ]


def test_a_deep_stack_still_fits_the_screen(shell):
    shell.ok(
        "k = make('float* x', 'x[100] = 1;')\ndef deep(n): deep(n - 1) if n else k(*ONE, (x,))"
    )
    assert len(str(shell.fails("deep(30)")).splitlines()) <= 20
    assert len(gm.last_error().stack) == 33


@pytest.mark.unforked
def test_an_endless_loop_gets_a_notice_and_ctrl_c_names_its_line(cp, child_env):
    with extension_loaded(child_env(), SETUP) as notebook:
        notebook.run(
            f"import sys, {inside.__name__} as inside; inside.NOTICE_SECONDS = 0.2\n"
            "sys.stderr = sys.stdout\n"
            'k = cp.RawKernel("""extern "C" __global__ void k(volatile float* x) {\n'
            "    while (x[0] == 0);\n"
            '}""", "k")'
        )
        notebook.start("k((40,), (64,), (x,))")
        notebook.wait_for("kernel k has not ended after 0.2 seconds")
        notebook.interrupt()
        shown = notebook.finish().traceback.splitlines()
        assert shown[:3] == [
            "KeyboardInterrupt: kernel k was stopped in a loop",
            "",
            "  In[2], line 4, in kernel k",
        ]
        assert notebook.eval("gm.last_error().stack[0].text") == "while (x[0] == 0);"
        assert notebook.run("x[0] = 1; k((40,), (64,), (x,)); x.sum().item()").value == "1.0"


@pytest.mark.parametrize("body", ["x[n] = 1;", "assert(!n);"])
def test_an_unchecked_fault_advises_check(shell, body):
    shell.ok("%config GPUMagic.check = False")
    shell.fails(launch(FLOATS, body, "x, y, 1 << 40") + "\nx.get()")
    text = str(gm.last_error())
    assert (
        "%gpu check on looks for the bad line inside the kernel" in text and "--isolate" not in text
    )
