"""--check runs the code that was compiled, and instruments it once."""

import gc

import numpy as np
import pytest

import gpumagic as gm
from gpumagic.checks import instrumented
from gpumagic.marks import embedded
from shells import Shell

ONE = (1,), (1,)
SET = 'extern "C" __global__ void k(float* x, int i) { assert(i >= 0); x[i] = K; }'
HEADERS = {
    "a macro": "#define K {}",
    "a table": "__device__ float at(int i) {{ float t[] = {{{}, 7, 8, 9}}; return t[i & 3]; }}\n"
    "#define K at(i)",
}


@pytest.fixture(autouse=True)
def watching(cp):
    gm.watch()


def result_of(cp, kernel, index=0):
    x = cp.zeros(1, "f")
    kernel(*ONE, (x, np.int32(index)))
    return x.item()


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_header_counts_as_it_was_compiled(cp, tmp_path, capsys, header, is_edited):
    (tmp_path / "h.cuh").write_text(header.format(2))
    kernel = cp.RawKernel(f'#include "h.cuh"\n{SET}', "k", options=(f"-I{tmp_path}",))
    assert result_of(cp, kernel) == 2
    (tmp_path / "h.cuh").write_text(header.format(3 if is_edited else 2))
    gm.watch(check=True)
    assert result_of(cp, kernel) == 2
    assert ("a header has changed" in capsys.readouterr().err) == is_edited
    if not is_edited:
        with pytest.raises(gm.BoundsError, match=r"writes x\[1000\]"):
            result_of(cp, kernel, 1000)


def test_an_elementwise_kernels_header_counts_as_it_was_compiled(cp, tmp_path, capsys):
    (header := tmp_path / "h.cuh").write_text("#define K 2")
    kernel = cp.ElementwiseKernel(
        "raw float32 x", "float32 y", "y = x[i] * K", preamble=f'#include "{header}"'
    )
    x = cp.ones(1, "f")
    assert kernel(x, size=1).item() == 2
    header.write_text("#define K 3")
    gm.watch(check=True)
    assert kernel(x, size=1).item() == 2 and "a header has changed" in capsys.readouterr().err


def test_a_ptx_file_is_instrumented_as_it_was_loaded(cp, tmp_path):
    def write(value):
        program = cp.cuda.compiler._NVRTCProgram(f"#define K {value}\n{SET}")
        (tmp_path / "k.ptx").write_bytes(program.compile(("-arch=compute_90",))[0])

    def load():
        return cp.RawModule(path=str(tmp_path / "k.ptx")).get_function("k")

    write(2)
    kernel = load()
    write(3)
    gm.watch(check=True)
    assert result_of(cp, kernel) == result_of(cp, load()) == 2  # CuPy loads a path once
    with pytest.raises(gm.BoundsError, match="element 1000"):
        result_of(cp, kernel, 1000)


ADDRESSES = """
__constant__ float w[2];
extern "C" __global__ void keep(const float** p) { *p = w + 1; }
extern "C" __global__ void name(const char** p) { *p = "text"; }
extern "C" __global__ void use(const float** p, float* out) { out[0] = **p; out[1] = *p == w + 1; }
"""


def test_a_stored_address_of_a_constant_is_the_originals(cp):
    gm.watch(check=True)
    module, p, out = cp.RawModule(code=ADDRESSES), cp.zeros(1, "u8"), cp.zeros(2, "f")
    w = cp.ndarray(2, "f", module.get_global("w"))
    module.get_function("keep")(*ONE, (p,))
    w.set(np.float32([1, 2]))
    module.get_function("use")(*ONE, (p, out))
    assert p.item() == w.data.ptr + 4 and out.tolist() == [2, 1]


def test_a_kernel_that_stores_a_strings_address_runs_as_it_is(cp, capsys):
    kernel, p = cp.RawModule(code=ADDRESSES).get_function("name"), cp.zeros(2, "u8")
    kernel(*ONE, (p,))
    gm.watch(check=True)
    kernel(*ONE, (p[1:],))
    assert p[0] == p[1] and "stores the address of a string" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["get_function", "RawKernel", "RawModule"])
def test_a_kernel_that_is_looked_up_at_each_launch_is_instrumented_once(cp, machine, way):
    source = f"#define K 1\n{SET}"
    module = cp.RawModule(code=source)
    get = {
        "get_function": lambda: module.get_function("k"),
        "RawKernel": lambda: cp.RawKernel(source, "k"),
        "RawModule": lambda: cp.RawModule(code=source).get_function("k"),
    }[way]
    gm.watch(check=True)
    result_of(cp, get())
    machine.calls.clear()
    assert [result_of(cp, get()) for _ in range(3)] == [1, 1, 1]
    assert not machine.calls["cuModuleLoadData"]
    with pytest.raises(gm.BoundsError, match=r"writes x\[9\]"):
        result_of(cp, get(), 9)


def test_the_least_recently_used_kernel_is_unloaded(cp, machine, monkeypatch):
    monkeypatch.setattr(instrumented, "_MOST_KERNELS", 2)
    first, second, third = (cp.RawKernel(f"#define K {n}\n{SET}", "k") for n in (1, 2, 3))
    gm.watch(check=True)
    gc.disable()
    assert [result_of(cp, each) for each in (first, second, first, third)] == [1, 2, 1, 3]
    assert machine.calls["cuModuleUnload"] == 1
    machine.calls.clear()
    assert result_of(cp, first) == 1 and not machine.calls["cuModuleLoadData"]


def test_a_kernels_cell_is_found_without_reading_the_others(cp, monkeypatch):
    shell = Shell("import cupy as cp\n%config GPUMagic.check = True")
    for number in range(100):
        shell.ok(f"x = {number}")
    read, texts = [], embedded._texts
    monkeypatch.setattr(embedded, "_texts", lambda *a: (read.append(t) or t for t in texts(*a)))
    shell.ok("""k = cp.RawKernel('extern "C" __global__ void k(int* x) { x[7] = 1; }', "k")""")
    for number in range(100):
        shell.ok(f"y = {number}")
    error = shell.fails("k((1,), (1,), (cp.zeros(1, 'i'),))")
    assert "In[102], line 1" in str(error) and {cell for _, cell, _ in read} == {102}


ROWS = """
__constant__ float v[2] = {7, 8};
__constant__ float w[2][2] = {{1, 2}, {3, 4}};
__device__ __noinline__ float sum(const float* p, const float* end) {
    float total = 0;
    for (; p != end; p++) total += *p;
    return total;
}
extern "C" __global__ void k(float* out, int row, int at) {
    out[at] = sum(w[row], w[row] + 2) + 100 * sum(v, v + row + 1);
}"""


def test_a_part_of_a_constant_may_be_passed_to_a_function(cp):
    gm.watch(check=True)
    kernel, out = cp.RawKernel(ROWS, "k"), cp.zeros(1, "f")
    kernel(*ONE, (out, np.int32(1), np.int32(0)))
    assert out.item() == 3 + 4 + 100 * (7 + 8)
    with pytest.raises(gm.BoundsError, match=r"out\[9\]"):
        kernel(*ONE, (out, np.int32(1), np.int32(9)))


def test_an_elementwise_kernel_with_an_assert_and_an_include_path_is_checked(cp, tmp_path):
    gm.watch(check=True)
    kernel = cp.ElementwiseKernel(
        "raw float32 x", "float32 y", "y = x[i + 4]; assert(i < 99)", options=(f"-I{tmp_path}",)
    )
    with pytest.raises(gm.BoundsError, match=r"x\[4\]"):
        kernel(cp.ones(4, "f"), size=1)
