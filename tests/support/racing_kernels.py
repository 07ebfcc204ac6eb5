"""Kernels as people write them, each of which needs every one of its barriers and atomics."""

import re
from typing import NamedTuple

import numpy as np


class Kernel(NamedTuple):
    body: str  # of a kernel with the parameters x, out and n
    grid: tuple
    block: tuple
    x: np.ndarray
    answer: np.ndarray

    def source(self, without=None):
        """Returns its source, with one barrier or atomic removed if `without` gives its number."""
        body = self.body
        if without is not None:
            found = list(_NEEDED.finditer(body))[without]
            plain = f"{found[1]} += {found[2]};" if found[1] else ""
            body = body[: found.start()] + plain + body[found.end() :]
        return f'extern "C" __global__ void k(const float* x, float* out, int n) {{{body}\n}}'

    @property
    def needed(self):
        return len(_NEEDED.findall(self.body))

    def run(self, cp, without=None):
        out = cp.zeros(self.answer.shape, "f")
        kernel = cp.RawKernel(self.source(without), "k")
        kernel(self.grid, self.block, (cp.asarray(self.x, "f"), out, self.x.shape[-1]))
        return out.get()


_NEEDED = re.compile(r"__syncthreads\(\);|atomicAdd\(&(.*?), (.*)\);")
_ROW = np.random.default_rng(0).random(150)
_SQUARE = np.random.default_rng(1).random((20, 20))
_ROWS = np.random.default_rng(2).random((3, 100))

KERNELS = {
    "product": Kernel(
        """
    __shared__ float a[8][8], b[8][8];
    int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * 8 + ty, col = blockIdx.x * 8 + tx;
    float sum = 0;
    for (int at = 0; at < n; at += 8) {
        a[ty][tx] = row < n && at + tx < n ? x[row * n + at + tx] : 0;
        b[ty][tx] = at + ty < n && col < n ? x[(at + ty) * n + col] : 0;
        __syncthreads();
        for (int j = 0; j < 8; j++) sum += a[ty][j] * b[j][tx];
        __syncthreads();
    }
    if (row < n && col < n) out[row * n + col] = sum;""",
        *((3, 3), (8, 8), _SQUARE, _SQUARE @ _SQUARE),
    ),
    "reduction": Kernel(
        """
    __shared__ float s[64];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    s[t] = i < n ? x[i] : 0;
    __syncthreads();
    for (int half = blockDim.x / 2; half; half /= 2) {
        if (t < half) s[t] += s[t + half];
        __syncthreads();
    }
    if (t == 0) atomicAdd(&out[0], s[0]);""",
        *((3,), (64,), _ROW, _ROW.sum(keepdims=True)),
    ),
    "scan": Kernel(
        """
    __shared__ float s[160];
    int t = threadIdx.x;
    s[t] = t < n ? x[t] : 0;
    for (int step = 1; step < blockDim.x; step *= 2) {
        __syncthreads();
        float before = t >= step ? s[t - step] : 0;
        __syncthreads();
        s[t] += before;
    }
    if (t < n) out[t] = s[t];""",
        *((1,), (160,), _ROW, _ROW.cumsum()),
    ),
    "transpose": Kernel(
        """
    __shared__ float tile[8][9];
    int tx = threadIdx.x, ty = threadIdx.y, left = blockIdx.x * 8, top = blockIdx.y * 8;
    if (top + ty < n && left + tx < n) tile[ty][tx] = x[(top + ty) * n + left + tx];
    __syncthreads();
    if (left + ty < n && top + tx < n) out[(left + ty) * n + top + tx] = tile[tx][ty];""",
        *((3, 3), (8, 8), _SQUARE, _SQUARE.T),
    ),
    "histogram": Kernel(
        """
    __shared__ float bins[10];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    if (t < 10) bins[t] = 0;
    __syncthreads();
    if (i < n) atomicAdd(&bins[int(x[i] * 10)], 1);
    __syncthreads();
    if (t < 10) atomicAdd(&out[t], bins[t]);""",
        *((3,), (64,), _ROW, np.histogram(_ROW, 10, (0, 1))[0]),
    ),
    "stencil": Kernel(
        """
    __shared__ float s[66];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    s[t + 1] = i < n ? x[i] : 0;
    if (t == 0) s[0] = i ? x[i - 1] : 0;
    if (t == 63) s[65] = i + 1 < n ? x[i + 1] : 0;
    __syncthreads();
    if (i < n) out[i] = s[t] + s[t + 1] + s[t + 2];""",
        *((3,), (64,), _ROW, np.convolve(_ROW, [1, 1, 1], "same")),
    ),
    "softmax": Kernel(
        """
    __shared__ float tops[2], sums[2];
    int t = threadIdx.x, lane = t % 32, warp = t / 32;
    const float* row = x + blockIdx.x * n;
    float top = -1e30f, sum = 0;
    for (int i = t; i < n; i += 64) top = fmaxf(top, row[i]);
    for (int by = 16; by; by /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, by));
    if (lane == 0) tops[warp] = top;
    __syncthreads();
    top = fmaxf(top, tops[1 - warp]);
    for (int i = t; i < n; i += 64) sum += expf(row[i] - top);
    for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
    if (lane == 0) sums[warp] = sum;
    __syncthreads();
    sum += sums[1 - warp];
    for (int i = t; i < n; i += 64) out[blockIdx.x * n + i] = expf(row[i] - top) / sum;""",
        *((3,), (64,), _ROWS, np.exp(_ROWS) / np.exp(_ROWS).sum(1, keepdims=True)),
    ),
}
