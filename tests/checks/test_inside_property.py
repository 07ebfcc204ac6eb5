"""Seeded random kernels: a copy agrees with its original, and finds one corrupted index."""

import random

import numpy as np
import pytest

import gpumagic as gm
from gpumagic import ptx

THREADS, SIZE = 32, 64
TYPES = {"a": "float", "b": "int", "c": "double", "d": "short"}
SHARED, CONSTANT = {"s": "float"}, {"w": "float"}
HEAD = f"""__constant__ float w[{SIZE}] = {{1, 2, 3}};
template <typename T> __device__ __noinline__ T far(const T* p, int i) {{ return p[i]; }}
template <typename T> __device__ T near(const T* p, int i) {{ return p[i]; }}
extern "C" __global__ void k(float* a, int* b, double* c, short* d, float* out, int n, int by) {{
__shared__ float s[{SIZE}]; int t = threadIdx.x; float sum = 0; s[t] = s[t + {THREADS}] = t;
"""
# Each is in bounds, for any thread `t`, with `n` equal to SIZE.
INDICES = {
    "t": lambda t: t,
    "n - 1 - t": lambda t: SIZE - 1 - t,
    "2 * t + 1": lambda t: 2 * t + 1,
    "t * 7 % n": lambda t: t * 7 % SIZE,
    "t ^ 5": lambda t: t ^ 5,
}
READS = [
    "sum += {x}[{i}];",
    "sum += *({x} + n + ({i}) - n);",
    "sum += far({x}, {i});",
    "sum += near({x}, {i});",
    "for (int j = 0; j < n / 20; j++) sum = sum * 0.5f + {x}[{i}];",
    "{{ auto p = {x} + n; while (p != {x}) p--; sum += p[{i}]; }}",
]
WRITES = ["{x}[{i}] = (int)sum % 50;", "{{ auto p = &{x}[{i}]; *p += 1; }}"]


def generate(chance):
    """Returns a kernel in which one line's index is moved by `by`, and what that line accesses."""
    count = chance.randint(3, 7)
    corrupted, lines = chance.randrange(count), []
    for number in range(count):
        name, index = chance.choice([*TYPES, *SHARED, *CONSTANT]), chance.choice(list(INDICES))
        forms = (
            READS + WRITES * (name not in CONSTANT) + ["atomicAdd(&{x}[{i}], 1);"] * (name in "ab")
        )
        moved = f"({index}) + by" if number == corrupted else index
        lines.append("__syncthreads(); " + chance.choice(forms).format(x=name, i=moved))
        if number == corrupted:
            found = name, INDICES[index], HEAD.count("\n") + number + 1
    end = "\n__syncthreads(); out[t] = sum + s[t] + s[n - 1 - t];\n}"
    return HEAD + "\n".join(lines) + end, *found


def run(cp, kernel, by):
    arrays = [cp.asarray(np.arange(SIZE, dtype=kind)) for kind in "fidhf"]
    kernel((1,), (THREADS,), (*arrays, SIZE, by))
    return [each.get().tobytes() for each in arrays]


@pytest.mark.stress
def test_a_copy_agrees_with_its_original_and_finds_a_corrupted_index(cp, size, monkeypatch, capsys):
    from cuda.bindings import nvjitlink

    texts, instrument = [], ptx.instrument
    monkeypatch.setattr(ptx, "instrument", lambda *a: texts.append(made := instrument(*a)) or made)
    gm.watch()
    for seed in range(size(20, 400)):
        source, name, index_of, line = generate(chance := random.Random(seed))
        kernel, by = cp.RawKernel(source, "k"), chance.choice([-40, 40, 1000, -100_000])
        plain = run(cp, kernel, 0)
        bad = [(t, index_of(t) + by) for t in range(THREADS) if not 0 <= index_of(t) + by < SIZE]
        with gm.device(0, check=True):
            assert run(cp, kernel, 0) == plain, source
            if not bad:
                continue
            with pytest.raises(gm.BoundsError) as caught:
                run(cp, kernel, by)
        text = str(caught.value)
        assert f" {name}[{bad[0][1]}]," in text and f"thread ({bad[0][0]}, 0, 0)" in text, source
        assert f"in k, line {line} of its source" in text, source
        assert len(bad) == 1 or f", and {len(bad) - 1:,} more" in text, source
    assert not capsys.readouterr().err
    for made in texts:
        for target in ("sm_75", "sm_80", "sm_90"):
            handle = nvjitlink.create(1, [f"-arch={target}"])
            code = made.text.replace(".target sm_90", f".target {target}").encode() + b"\0"
            nvjitlink.add_data(handle, nvjitlink.InputType.PTX, code, len(code), "copy.ptx")
            nvjitlink.complete(handle)
            assert nvjitlink.get_linked_cubin_size(handle)
            nvjitlink.destroy(handle)
