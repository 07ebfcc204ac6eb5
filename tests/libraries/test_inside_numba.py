"""Under --check, a fault inside a Numba kernel is an ordinary exception that names its line."""

import os
import signal
import subprocess
import sys

import pytest

import gpumagic as gm
import typical
import typical_numba
from gpumagic.checks import coverage, inside
from shells import Shell

pytestmark = pytest.mark.gpus(1)
SETUP = """\
import cupy as cp, numpy as np, gpumagic as gm
from numba import cuda
%config GPUMagic.check = True
OFFSET = 1
@cuda.jit(device=True)
def neighbour(x, i):
    return x[i + OFFSET]
@cuda.jit
def shift(out, x):
    i = cuda.grid(1)
    out[i] = neighbour(x, i)
"""


@pytest.fixture
def shell(cp):
    return Shell(SETUP)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("product", "reads b[20, 0], but b has shape (20, 20)"),
        ("reduction", "reads partial[256], but partial has 256 elements"),
        ("stencil", "reads u[1000], but u has 1,000 elements"),
        ("histogram", "updates bins[10], but bins has 10 elements"),
        ("softmax", "reads row[50], but row has 50 elements"),
    ],
)
def test_typical_kernels(capsys, name, said):
    typical.assert_silent_when_right_and_caught_with_a_slip(typical_numba, name, said, capsys)


@pytest.mark.parametrize("array", ["cuda.to_device(np.ones(8))", "np.ones(8)", "cp.ones(16)[::2]"])
@pytest.mark.parametrize("call", ["shift[1, 8](out, x)", "gm.launch(shift[1, 8], out, x)"])
def test_any_librarys_array_is_checked_through_a_device_function(shell, array, call):
    shell.ok(f"out, x = cuda.device_array(8), {array}\nshift[1, 7](out, x)")
    assert shell.fails(call).messages[:5] == [
        "kernel shift reads x[8], but x has 8 elements",
        "in neighbour, In[1], line 8: return x[i + OFFSET]",
        "in shift, In[1], line 12: out[i] = neighbour(x, i)",
        "by thread (7, 0, 0) of block (0, 0, 0), and no other",
        f"queued by In[3], line 1: {call}",
    ]


def test_a_global_that_changed_after_the_compile_changes_nothing(shell):
    shell.ok("%config GPUMagic.check = False\nout, x = np.zeros(2), np.arange(4.0)")
    shell.ok("shift[1, 2](out, x); out[:] = 0; OFFSET = 2\n%config GPUMagic.check = True")
    assert shell.ok("shift[1, 2](out, x); out.tolist()") == [1, 2]
    assert "reads x[4]" in str(shell.fails("shift[1, 4](np.zeros(4), x)"))


def test_tuples_complex_numbers_and_constant_arrays(shell, capsys):
    shell.ok("""TABLE = np.arange(3.0)
@cuda.jit
def k(z, pair, n):
    table = cuda.const.array_like(TABLE)
    pair[1][n % 10] = z.real + table[n // 10]""")
    shell.ok("pair = cuda.device_array(9), cuda.device_array(2); k[1, 1](1j, pair, 21)")
    assert "writes pair[1][2], but" in str(shell.fails("k[1, 1](1j, pair, 2)"))
    assert "reads table[3], but" in str(shell.fails("k[1, 1](1j, pair, 30)"))
    assert "gpumagic:" not in capsys.readouterr().err


def test_a_debug_kernel_still_raises_its_own_errors(shell):
    shell.ok("@cuda.jit(debug=True, opt=False)\ndef k(x):\n    assert x[0] > 0, 'not positive'")
    shell.ok("k[1, 1](np.ones(1))")
    assert "not positive" in str(shell.fails("k[1, 1](np.zeros(1))"))


def test_ctrl_c_stops_a_kernel_that_has_a_host_array(shell, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(inside, "NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(inside, "say", lambda text: os.kill(os.getpid(), signal.SIGINT))
    shell.ok("@cuda.jit\ndef k(x):\n    while x[0] < 1:\n        cuda.atomic.add(x, 1, 1)")
    error = shell.fails("k[2, 32](np.zeros(2))")
    assert isinstance(error, KeyboardInterrupt) and "in k, In[2], line 3: while" in str(error)
    assert shell.run("k[2, 32](np.ones(2))").success and gm.last_error().kernel == "k"


def test_with_an_old_cuda_core_a_kernel_runs_as_it_is_after_one_notice(shell, monkeypatch, capsys):
    # A launch through cuda.core, whose kernels have no `handle` before 0.6.
    dispatcher = sys.modules["numba.cuda.dispatcher"]
    monkeypatch.setattr(dispatcher, "launch", getattr(dispatcher, "launch", None), raising=False)
    monkeypatch.setattr(sys.modules["cuda.core"], "Kernel", object, raising=False)
    shell.ok("out, x = cp.zeros(2), cp.arange(4.0)\nshift[1, 2](out, x)")
    assert shell.ok("shift[1, 2](out, x); out.tolist()") == [1, 2]
    notices = capsys.readouterr().err
    assert notices.count("gpumagic:") == 1 and "shift: that needs Numba-CUDA 0.22" in notices
    assert isinstance(shell.fails("shift[1, 3](out, x)"), gm.BoundsError)


@pytest.mark.parametrize(
    ("before", "after"),
    [("math.floor(v)", "math.ceil(v)"), ("low(v) - high(v)", "high(v) - low(v)")],
)
def test_a_device_function_that_was_redefined_runs_as_it_was_compiled(shell, before, after):
    define = "@cuda.jit(device=True)\ndef {}(v): return {}\n".format
    shell.ok(
        "%config GPUMagic.check = False\nimport math\n"
        + define("low", "math.floor(v)")
        + define("high", "math.ceil(v)")
        + define("act", before)
        + "@cuda.jit\ndef k(x, i): x[i] = act(x[0])\n"
        "def run(i=0):\n    x = np.float32([1.5]); k[1, 1](x, i); return x[0]"
    )
    unchecked = shell.ok("run()")
    shell.ok(define("act", after) + "%config GPUMagic.check = True")
    assert shell.ok("run()") == unchecked
    assert isinstance(shell.fails("run(1)"), gm.BoundsError)


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_linked_file_runs_as_it_was_compiled(shell, tmp_path, capsys, is_edited):
    (header := tmp_path / "k.cuh").write_text("#define K 2")
    (file := tmp_path / "get.cu").write_text(
        f'#include "{header}"\nextern "C" __device__ int get(float* out) {{ *out = K; return 0; }}'
    )
    shell.ok(
        "%config GPUMagic.check = False\n"
        "get = cuda.declare_device('get', 'float32()')\n"
        f"@cuda.jit(lto=True, link=[{str(file)!r}])\ndef k(x): x[0] = get()\n"
        "x = np.float32([0]); k[1, 1](x)"
    )
    header.write_text(f"#define K {3 if is_edited else 2}")
    assert shell.ok("%config GPUMagic.check = True\nx[0] = 0; k[1, 1](x); x[0]") == 2
    assert ("a file that it links has changed" in capsys.readouterr().err) == is_edited


CACHED = """\
import gpumagic, numpy as np
gpumagic.watch(check=True)
from numba import cuda, float32
@cuda.jit(cache=True)
def far(x):
    tile = cuda.shared.array(0, float32)
    tile[0] = 1
    x[9] = tile[0]
far[1, 1, 0, 16](cuda.to_device(np.zeros(4, "f4")))
"""


def test_dynamic_shared_memory_keeps_the_line_and_a_cached_kernel_is_checked(child_env, tmp_path):
    (script := tmp_path / "a.py").write_text(CACHED)
    compiled, cached = (
        subprocess.run([sys.executable, script], env=child_env(), capture_output=True, text=True)
        for _ in range(2)
    )
    assert "a.py, line 8" in compiled.stderr
    assert "BoundsError: kernel far writes x[9]" in cached.stderr


AXES = {
    "a row's end": ("out[0] = a[1, n]", 4, "reads a[1, 4], but a has shape (3, 4): index 4 is "),
    "a write": (
        "a[0, n] = 1",
        5,
        "writes a[0, 5], but a has shape (3, 4): index 5 is outside",
    ),
    "too far below 0": ("out[0] = a[2, n]", -5, "a[2, -5]"),
    "the first axis": ("out[0] = a[n, 0]", 3, "index 3 is outside axis 0, of length 3"),
    "an atomic": ("cuda.atomic.add(a, (0, n), 1)", 4, "updates a[0, 4]"),
    "a row": ("out[0] = a[1][n]", 4, "reads element 4 of a view of a, but it has 4 elements"),
    "a device function": ("out[0] = neighbour(a[0], n - 1)", 4, "reads x[4], but x has 4 elements"),
    "a shared array": (
        "s = cuda.shared.array((2, 3), 'f8'); s[0, n] = 1; cuda.syncthreads(); out[0] = s[1, 0]",
        3,
        "writes s[0, 3], but s has shape (2, 3)",
    ),
    "a local array": (
        "p = cuda.local.array(4, 'f8'); q = cuda.local.array(4, 'f8')\n"
        "    p[n] = 1\n    q[n // 9] = 2; out[0] = p[0] + q[0]",
        4,
        "writes p[4], but p has 4 elements",
    ),
}


@pytest.mark.parametrize("case", AXES)
def test_an_index_must_stay_on_its_axis_also_in_a_kernel_that_was_compiled_before(shell, case):
    body, bad, said = AXES[case]
    shell.ok(
        f"%gpu check off\n@cuda.jit\ndef k(a, out, n):\n    {body}\n"
        "def run(n):\n    a, out = np.arange(12.).reshape(3, 4), np.zeros(1)\n"
        "    k[1, 1](a, out, n)\n    return a.tolist()"
    )
    plain = shell.ok("run(1), run(-1)")
    assert shell.ok("%gpu check on\nrun(1), run(-1)") == plain
    error = shell.fails(f"run({bad})")
    assert isinstance(error, gm.BoundsError) and said in error.messages[0], error
    assert coverage.describe() == ["checked fully: k"]


def test_views_that_are_never_read_are_silent_and_numba_is_left_as_it_was(shell):
    from numba.cuda import cgutils
    from numba.cuda.np import arrayobj as arrays

    before = arrays.basic_indexing, cgutils.do_boundscheck, cgutils.get_item_pointer
    source = (
        "@cuda.jit(lineinfo=True)\ndef k(a, out):\n    i = cuda.grid(1)\n"
        "    row, rest = a[i], a[i:, 4:]\n    if i < 3:\n"
        "        for value in row: out[i] += value + rest.size\n"
        "        out[i] += neighbour(row, 0) + max(a[i, -1], row[-4])\n"
    )
    shell.ok(source + "out = np.zeros(3); k[1, 8](np.ones((3, 4)), out)")
    assert shell.ok("out.tolist()") == [6, 6, 6] and coverage.describe() == ["checked fully: k"]
    assert (arrays.basic_indexing, cgutils.do_boundscheck, cgutils.get_item_pointer) == before
    shell.ok("%gpu check off\n" + source + "k[1, 8](np.ones((3, 4)), out)")
    assert "gpumagic_axes" not in shell.ok("k.inspect_asm(k.signatures[0])")


def test_a_kernel_that_would_compile_to_other_code_gets_flat_bounds_and_is_listed_so(shell):
    shell.ok("%gpu check off\n@cuda.jit\ndef k(a, n): a[0, n] = OFFSET\na = np.zeros((3, 4))")
    shell.ok("k[1, 1](a, 0); OFFSET = 2\n%gpu check on\nk[1, 1](a, 4)")
    assert shell.ok("a[1, 0]") == 1
    assert "checked partly: k (its arrays' axes are not checked" in coverage.describe()[0]
    assert "writes a[3, 0], but a has shape (3, 4)" in str(shell.fails("k[1, 1](a, 12)"))


RACES = """\
%gpu check races
@cuda.jit
def k(x, out):
    s, i = cuda.shared.array((2, 32), "f8"), cuda.grid(1)
    row, lane = cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
    {}
    {}
    {}
out = np.zeros(4); k[2, 64](np.arange(128.), out); out.sum()
"""
FILL, WAIT, ADD = (
    "s[row, lane] = x[i]",
    "cuda.syncthreads()",
    "cuda.atomic.add(out, i % 4, s[1 - row, lane])",
)


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ((FILL, "pass", ADD), "put cuda.syncthreads() between lines 6 and 8"),
        ((FILL, WAIT, "out[i % 4] += s[row, lane]"), "cuda.atomic.add(out, i, value)"),
        ((f"if lane: {FILL}", WAIT, ADD), ", 0] is read, but nothing has written it"),
        (("if x[i] < 9: cuda.syncwarp(); x[i] = 1", WAIT, FILL), "waits for its whole warp"),
    ],
)
def test_races_are_found_and_their_fixes_are_in_numbas_words(shell, lines, said):
    assert shell.ok(RACES.format(FILL, WAIT, ADD)) == 127 * 64
    assert coverage.describe() == ["checked fully: k"]
    error = shell.fails(RACES.format(*lines))
    assert isinstance(error, gm.RaceError) and said in str(error), error
