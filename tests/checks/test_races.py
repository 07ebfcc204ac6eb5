"""--races finds races, divergent barriers and unwritten shared memory, in any order of threads."""

import os
import pickle
import signal

import numpy as np
import pytest
from cuda.bindings import nvjitlink

import gpumagic as gm
from gpumagic import ptx
from gpumagic.checks import coverage, inside, instrumented
from racing_kernels import KERNELS


@pytest.fixture
def orders(request):
    """Yields once for each of several orders of threads. On a GPU, that is the GPU's choice."""
    is_real = request.config.getoption("--gpu")
    machine = None if is_real else request.getfixturevalue("machine")

    def orders():
        for seed in range(20 if is_real else 4):
            if machine is not None:
                machine.thread_order = seed
            yield seed

    return orders


@pytest.fixture
def launch(cp):
    """Launches a kernel's body on `x`, which counts from 0, and `out`, and returns `out`."""
    gm.watch(races=True)

    def launch(body, grid=1, block=64, before="", out=None, **options):
        source = f'{before}\nextern "C" __global__ void k(float* x, float* out) {{\n'
        source += f"int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n{body}\n}}"
        x = cp.arange(256, dtype="f")
        out = cp.zeros(256, "f") if out is None else out(x)
        cp.RawKernel(source, "k", **options)((grid,), (block,), (x, out))
        return out.get()

    return launch


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_silent_as_it_is_and_caught_without_anything_that_it_needs(cp, orders, name):
    kernel = KERNELS[name]
    gm.watch(races=True)
    for _ in orders():
        np.testing.assert_allclose(kernel.run(cp), kernel.answer, rtol=1e-4)
        assert coverage.describe() == ["checked fully: k"]
        for without in range(kernel.needed):
            with pytest.raises(gm.RaceError, match="two threads access"):
                kernel.run(cp, without)


@pytest.mark.parametrize("name", KERNELS)
def test_the_assembler_accepts_it_for_each_architecture(cp, name):
    for number in (75, 80, 90):
        program = cp.cuda.compiler._NVRTCProgram(KERNELS[name].source(), "k.cu", method="ptx")
        text = program.compile(("-lineinfo", f"-arch=compute_{number}"))[0].decode()
        options = ptx.Options([ptx.Pointer(0), ptx.Pointer(1)], races=True, registers=64)
        code = ptx.instrument(text, "k", options).text.encode() + b"\0"
        linker = nvjitlink.create(1, [f"-arch=sm_{number}"])
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, code, len(code), "k.ptx")
        nvjitlink.complete(linker)
        assert nvjitlink.get_linked_cubin_size(linker)


SHARED = "__shared__ float s[64];\n"
WRONG = {
    "a plain sum": ("out[i % 4] += x[i];", 1, "for a sum, atomicAdd(&out[i], value)"),
    "an in-place stencil": (
        "x[i + 1] = x[i] + x[i + 2];",
        2,
        "Write the results to a second array",
    ),
    "no block number": ("out[t] = x[i];", 2, "does not depend on blockIdx.x"),
    "one element for all": ("out[0] = x[i];", 1, "they store different values"),
    "a zero that atomics race with": (
        "if (i == 0) out[0] = 0;\n__syncthreads();\natomicAdd(out, x[i]);",
        3,
        "no barrier orders blocks",
    ),
    "a tile that is overwritten": (
        SHARED + "for (int j = 0; j < x[3]; j++) {\ns[t] = x[i] + j;\n__syncthreads();\n"
        "out[i] += s[63 - t];\n}",
        1,
        "If a loop returns to line 6, put another after line 8",
    ),
    "a scan in one line": (
        SHARED + "s[t] = x[t]; __syncthreads();\nif (t) s[t] += s[t - 1];\n"
        "__syncthreads(); out[t] = s[t];",
        1,
        "read into a variable",
    ),
    "lanes of one warp": (SHARED + "s[t] = x[t];\nout[t] = s[t ^ 1];", 1, "between lines 5 and 6"),
    "a shared scalar": (
        "__shared__ float z;\nif (!t) z = x[5];\nout[t] = z + t;",
        1,
        "access z with",
    ),
    "a sum over a loop": (
        SHARED + "s[t] = x[t];\nif (!t) { float a = 0;\n"
        "for (int j = 0; j < blockDim.x; j++) a += s[j];\n*out = a; }",
        1,
        "between lines 5 and 7",
    ),
    "an unrolled tile that is overwritten": (
        SHARED + "float a = 0; for (int n = 0; n < x[3]; n++) {\ns[t] = x[t + n]; __syncthreads();"
        '\n_Pragma("unroll") for (int j = 0; j < 64; j++) a += rsqrtf(s[j] + t);\n}\nout[t] = a;',
        1,
        "access s[",
    ),
    "a filter with a ragged edge": (
        SHARED + "if (t < 3) s[t] = x[t];\nfloat a = 0;\n"
        "for (int j = 0; j < 3; j++) if (t + j < x[60]) a += s[j] * x[t + j];\nout[t] = a;",
        1,
        "between lines 5 and 7",
    ),
    "a barrier in a branch that is not taken": (
        SHARED + "s[t] = x[t];\nif (x[0]) __syncthreads();\nout[t] = s[63 - t];",
        1,
        "the barrier at line 6 is not enough. If it is in a branch, move it",
    ),
    "a second warp sync": (
        SHARED + "for (int j = 0; j < x[3]; j++) {\ns[t] = x[i] + j;\n__syncwarp();\n"
        "out[i] += s[t ^ 1];\n}",
        1,
        "put another after line 8",
    ),
    "a shared counter": (
        "__shared__ int n; if (!t) n = 0; __syncthreads();\nn++;\n__syncthreads(); out[t] = n;",
        1,
        "atomicAdd(&n, value)",
    ),
    "an unwritten halo in a mean of integers": (
        "__shared__ int s[66]; s[t + 1] = t; __syncthreads();\n"
        "((int*)out)[t] = (s[t] + s[t + 1] + s[t + 2]) / 3;",
        1,
        "nothing has written it",
    ),
    "an unwritten element that is copied": (
        SHARED + "if (t) s[t] = x[t]; __syncthreads(); out[t] = s[63 - t];",
        1,
        "s[0] is read, but nothing has written it",
    ),
    "bytes": ("((char*)out)[t / 2] = t;", 1, "access out["),
    "vectors": ("((float4*)out)[t] = {1, 2, 3, x[t]};\nif (!t) out[7] = 9;", 1, "access out[7]"),
    "a module's array": ("table[t / 2 + 3] = x[t];", 1, "access table["),
    "through a call": (SHARED + "put(s + t, x[t]);\nout[t] = s[63 - t];", 1, "called "),
    "an asynchronous copy": (
        SHARED + "__pipeline_memcpy_async(s + t, x + t, 4); __pipeline_commit();\n"
        "__pipeline_wait_prior(0); out[t] = s[63 - t];",
        1,
        "access s[",
    ),
    "two barriers in a warp": (
        "if (t < 9) { out[t] = 1;\n__syncthreads(); x[t] = 2; }\n__syncthreads(); out[t] += 1;",
        1,
        "only some threads of a block reach a barrier",
    ),
    "a barrier that one warp skips": (
        "if (t < 32) { out[t] = 1;\n__syncthreads(); x[t] = 2; }\n__syncthreads(); out[t] += 1;",
        1,
        "only some threads of a block reach a barrier",
    ),
    "a shuffle that would hang": (
        "if (t < 16) out[t] = __shfl_down_sync(~0u, x[t], 1);\n__syncthreads(); x[t] = 1;",
        1,
        "waits for its whole warp",
    ),
    "an edge that is not filled": (
        SHARED + "if (t < 60) s[t] = x[t]; __syncthreads();\nfloat sum = 0;\n"
        "for (int j = 0; j < x[64]; j++) sum += s[j];\nif (!t) *out = sum;",
        1,
        "is read, but nothing has written it",
    ),
    "counts that start anywhere": (
        SHARED + "atomicAdd(s + t / 2, 1); __syncthreads();\nif (t == 7) atomicAdd(out, s[t]);",
        1,
        "s[7] is read, but nothing has written it",
    ),
    "unwritten, through a shuffle and shared memory": (
        SHARED + "__shared__ float r[64]; if (t != 40) s[t] = x[t]; __syncthreads();\n"
        "r[t] = __shfl_down_sync(~0u, s[t] * 2, 1); __syncthreads(); if (t == 1) *out = r[38 + t];",
        1,
        "s[40] is read",
    ),
}
HELPERS = (
    "__device__ float table[64]; __device__ int lock; __device__ __noinline__ void wait() "
    "{ __syncthreads(); } __device__ __noinline__ void put(float* p, float v) { *p = v; }"
)
INCLUDES = {"__pipeline": "cuda_pipeline_primitives.h", "cg::": "cooperative_groups.h"}


def before(body):
    headers = "".join(f"#include <{file}>\n" for word, file in INCLUDES.items() if word in body)
    return headers + ("namespace cg = cooperative_groups; " if "cg::" in body else "") + HELPERS


@pytest.mark.parametrize("case", WRONG)
def test_a_mistake_is_named_with_its_fix(launch, orders, case):
    body, grid, said = WRONG[case]
    for _ in orders():
        with pytest.raises(gm.RaceError) as raised:
            launch(body, grid, before=before(body))
        assert said in str(raised.value), raised.value
    assert isinstance(raised.value, gm.LaunchError) and not raised.value.sticky
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


RIGHT = {
    "atomics": "atomicAdd(out + t % 4, x[i]); atomicMax((int*)out + 9, i);",
    "a flag that many set": "if (x[i] > 3) out[0] = 1;",
    "a test before a store": "if (out[0] == 0) out[0] = 1;",
    "a table that each block fills": "out[t] = t; __syncthreads(); x[i] = out[63 - t];",
    "equal bytes in two widths": "if (t % 2) *(double*)out = 0; else out[1] = 0;",
    "an update in place": "x[i] = x[i] * 2 + 1;",
    "neighbouring bytes and halves": "((char*)out)[i] = i; ((short*)x)[i] += 1;",
    "a widened load": "float* p = (float*)__builtin_assume_aligned(x + 4 * (i / 4), 16);"
    "if (t % 4 == 0) out[i] = p[0] + p[1] + p[2]; else if (t % 4 == 3) p[3] = 1;",
    "a volatile warp reduction": "__shared__ volatile float s[64]; s[t] = x[i]; __syncthreads();"
    "if (t < 32) for (int h = 32; h; h /= 2) s[t] += s[t + h]; if (!t) out[blockIdx.x] = s[0];",
    "a warp sync": SHARED + "s[t] = x[i]; __syncwarp(); out[i] = s[t ^ 1];",
    "a sync of some lanes": SHARED
    + "s[t] = x[i]; if (t < 2) { __syncwarp(3); out[i] = s[1 - t]; }",
    "tiles of a group": SHARED + "auto g = cg::tiled_partition<8>(cg::this_thread_block());"
    "s[t] = x[i]; g.sync(); out[i] = s[t ^ 7];",
    "an early return": SHARED + "if (t >= 40) return; s[t] = x[i]; __syncthreads();"
    "out[i] = s[39 - t]; __syncthreads(); s[t] = 0;",
    "warps at their own barriers": SHARED
    + "if (t < 32) { s[t] = x[i];\n__syncthreads(); x[i] = 1; }"
    "else {\n__syncthreads(); out[i] = s[t - 32]; }",
    "a barrier in a call": SHARED + "put(s + t, x[i]); wait(); out[i] = s[63 - t];",
    "a lock": "if (!t) { while (atomicCAS(&lock, 0, 1)); __threadfence(); out[0] += x[i];"
    "__threadfence(); atomicExch(&lock, 0); }",
    "the last block's sum": "__shared__ bool last; if (!t) { out[blockIdx.x + 1] = x[i];"
    "__threadfence(); last = atomicInc((unsigned*)out + 9, 99) == gridDim.x - 1; } __syncthreads();"
    "if (last && !t) out[0] = out[1] + out[2] + out[3];",
    "a flag between warps": SHARED + "__shared__ volatile int ready; ready = 0; __syncthreads();"
    "if (t == 63) { s[0] = x[i]; __threadfence_block(); ready = 1; }"
    "if (t == 0) { while (!ready); out[i] = s[t]; }",
    "a scalar that one thread uses": "__shared__ float z; float v = 0; if (!t) z = x[i];"
    "if (!t) v = z; out[i] = v;",
    "a scalar that one thread uses in a loop": "__shared__ float z; if (!t) z = x[i]; float v = 0;"
    "for (int j = 0; j < x[9]; j++) { v += x[j]; if (!t) v += z * x[j + 1]; } out[i] = v;",
    "a scalar that one thread adds to": "__shared__ float z; if (!t) z = 0;"
    "for (int j = 0; j < x[9]; j++) if (!t) z += x[j]; __syncthreads(); out[i] = z;",
    "a tile that one thread uses": SHARED + "if (!t) for (int j = 0; j < 4; j++) s[j] = x[j];"
    "float v = x[i]; for (int n = 0; n < x[9]; n++) for (int j = 0; j < 4; j++) if (!t) v += s[j];"
    "out[i] = v;",
    **{
        f"the padding of {{{fields}}}": f"struct P {{ {fields}; }}; __shared__ P s[8]; if (t < 8) "
        "{ s[t].a = x[t]; s[t].b = t; } __syncthreads();"
        "if (t < 8) ((P*)out)[8 * blockIdx.x + t] = s[7 - t];"
        for fields in ("double a; int b", "char a; double b", "float a; short b")
    },
    "unwritten, and selected away": SHARED + "if (t < 9) s[t] = x[i]; __syncthreads();"
    "float v = s[t]; out[i] = t < 9 ? v : 0;",
    "unwritten upper lanes": SHARED + "if (t < 2) s[t] = x[i]; __syncthreads(); float v = s[t];"
    "v += __shfl_down_sync(~0u, v, 1); if (!t) out[i] = v;",
    "unwritten rows": SHARED + "if (t < 50) s[t] = x[i]; __syncthreads(); float v = s[t] * 2;"
    "__syncthreads(); s[t] = v; __syncthreads(); if (t < 50) out[i] = s[49 - t];",
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_correct_idiom_is_silent(launch, orders, capsys, case):
    for _ in orders():
        launch(RIGHT[case], 3, before=before(RIGHT[case]))
    assert "gpumagic:" not in capsys.readouterr().err
    is_a_protocol = "__threadfence" in RIGHT[case] or "volatile" in RIGHT[case]
    assert coverage.describe()[0].startswith("checked partly" if is_a_protocol else "checked fully")


def test_a_read_that_the_compiler_has_moved_is_given_its_own_line(launch):
    body = (
        "__shared__ float a[8][33], b[8][32]; float sums[4][4] = {};\n"
        "for (int start = 0; start < x[16]; start += 8) {\n"
        "for (int j = t; j < 256; j += 64) {\n"
        "a[j % 8][j / 8] = x[j] + start; b[j / 32][j % 32] = x[j];\n}\n"
        "for (int k = 0; k < 8; k++) for (int r = 0; r < 4; r++) for (int c = 0; c < 4; c++)\n"
        "sums[r][c] += a[k][t / 8 * 4 + r] * b[k][t % 8 * 4 + c];\n__syncthreads(); }\n"
        "for (int r = 0; r < 4; r++) for (int c = 0; c < 4; c++) out[t] += sums[r][c];"
    )
    with pytest.raises(gm.RaceError, match=r"read by .*: sums\[r\]\[c\] \+= a"):
        launch(body)


def test_a_counter_that_starts_anywhere_is_not_taken_for_an_ignored_label(launch, machine):
    with pytest.raises(gm.BoundsError, match="never initialised"):
        launch("__shared__ int count; out[atomicAdd(&count, 1)] = t;")


def test_a_grid_sync_is_silent(launch, orders):
    body = "out[i] = x[i]; cg::this_grid().sync(); x[i] = out[127 - i];"
    for _ in orders():
        launch(body, 2, before=before(body), enable_cooperative_groups=True)
    assert "races between blocks are not looked for" in coverage.describe()[0]


def test_arguments_that_overlap_share_their_shadow(launch):
    launch("out[t] = x[t + 1];")
    launch("out[t] = x[t + 1];", out=lambda x: x[65:])
    with pytest.raises(gm.RaceError):
        launch("out[t] = x[t + 1];", out=lambda x: x)


def test_a_bounds_fault_comes_before_a_barrier_and_that_before_a_race(launch):
    race, barriers = (
        "out[0] = x[t];",
        "if (t < 9) {\n__syncthreads(); x[t] = 2; }\n__syncthreads();",
    )
    with pytest.raises(gm.BoundsError):
        launch(f"{race} {barriers} x[t + 200] = 1;")
    with pytest.raises(gm.RaceError, match="reach a barrier"):
        launch(f"{race} {barriers} x[t + 100] = 1;")


def test_a_hang_at_a_counted_barrier_is_given_its_line(launch, machine, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(inside, "NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(instrumented, "_STOP_SECONDS", 0.1)
    monkeypatch.setattr(inside, "say", lambda text: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as raised:
        launch('if (t < 32) asm volatile("bar.sync 1, 64;");')
    assert "The last barrier reached was" in raised.value.__notes__[0]
    assert "bar.sync 1, 64;" in raised.value.__notes__[0]
