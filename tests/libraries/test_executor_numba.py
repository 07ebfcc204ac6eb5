"""Numba's kernels give the right numbers on the simulator."""

import math

import numpy as np
import pytest
from numba import cuda, float32

pytestmark = pytest.mark.gpus(1)


@cuda.jit
def product(a, b, out):
    left, right = cuda.shared.array((8, 8), float32), cuda.shared.array((8, 8), float32)
    (row, column), x, y = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], 8):
        left[x, y], right[x, y] = a[row, start + y], b[start + x, column]
        cuda.syncthreads()
        for k in range(8):
            total += left[x, k] * right[k, y]
        cuda.syncthreads()
    out[row, column] = math.tanh(total)


def test_a_tiled_product():
    a, b = np.random.default_rng(0).normal(size=(2, 16, 16)).astype("f")
    product[(2, 2), (8, 8)](a, b, out := np.zeros_like(a))
    np.testing.assert_allclose(out, np.tanh(a @ b), atol=1e-5)


def test_atomics_and_a_reduction():
    @cuda.jit
    def count(values, bins):
        cuda.atomic.add(bins, values[cuda.grid(1)], 1)

    values = np.random.default_rng(0).integers(0, 10, 512)
    count[4, 128](values, bins := np.zeros(10, "i"))
    assert bins.tolist() == np.bincount(values).tolist()
    assert cuda.reduce(lambda a, b: a + b)(values) == values.sum()


def test_a_debug_kernel_raises_through_its_module_variables():
    @cuda.jit(debug=True, opt=False)
    def fussy(x):
        if x[cuda.threadIdx.x] < 0:
            raise ValueError("negative")

    fussy[1, 2](np.array([1, 1]))
    with pytest.raises(ValueError, match=r"tid=\[0, 0, 1\].*negative"):
        fussy[1, 2](np.array([1, -1]))
