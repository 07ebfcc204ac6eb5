"""Kernels as people write them in CUDA C, each of which can be built with a typical slip."""

import cupy as cp
import numpy as np

SOURCE = r"""
extern "C" __global__ void product(const float* a, const float* b, float* c, int n) {
    __shared__ float left[16][16], right[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float sum = 0;
    for (int start = 0; start < n; start += 16) {
        left[y][x] = row < n && start + x < n ? a[row * n + start + x] : 0;
        right[y][x] = (SLIP || start + y < n) && column < n ? b[(start + y) * n + column] : 0; // !
        __syncthreads();
        for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    if (row < n && column < n) c[row * n + column] = sum;
}

extern "C" __global__ void reduction(const float* x, float* sums, int n) {
    __shared__ float partial[256];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    partial[t] = i < n ? x[i] : 0;
    __syncthreads();
    for (int step = blockDim.x / (SLIP ? 1 : 2); step > 0; step /= 2) {
        if (t < step) partial[t] += partial[t + step]; // !
        __syncthreads();
    }
    if (t == 0) sums[blockIdx.x] = partial[0];
}

extern "C" __global__ void stencil(const float* u, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= 1 - SLIP && i < n - 1)
        out[i] = u[i - 1] - 2 * u[i] + u[i + 1]; // !
}

extern "C" __global__ void histogram(const float* x, int* bins, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        int bin = x[i] * 10;
        atomicAdd(&bins[SLIP ? bin : min(bin, 9)], 1); // !
    }
}

__device__ float across_warp(float value, bool largest) {
    for (int step = 16; step; step /= 2) {
        float other = __shfl_xor_sync(~0u, value, step);
        value = largest ? fmaxf(value, other) : value + other;
    }
    return value;
}

extern "C" __global__ void softmax(const float* x, float* out, int n) {
    const float* row = x + blockIdx.x * n;
    float top = -1e30f, sum = 0;
    for (int i = threadIdx.x; i < n + SLIP; i += 32) top = fmaxf(top, row[i]); // !
    top = across_warp(top, true);
    for (int i = threadIdx.x; i < n; i += 32) sum += expf(row[i] - top);
    sum = across_warp(sum, false);
    for (int i = threadIdx.x; i < n; i += 32) out[blockIdx.x * n + i] = expf(row[i] - top) / sum;
}
"""


def launcher(name, slip, grid, block):
    """Returns the function that launches the kernel on some arrays and a size."""
    kernel = cp.RawKernel(SOURCE, name, (f"-DSLIP={int(slip)}",))
    return lambda *arrays, n: kernel(grid, block, (*arrays, np.int32(n)))


to_gpu, to_host = cp.asarray, cp.asnumpy
