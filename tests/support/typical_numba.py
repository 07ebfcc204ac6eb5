"""Kernels as people write them for Numba, each of which can be built with a typical slip."""

import math

from numba import cuda, float32


def _kernels(slip):
    def product(a, b, c, n):
        left = cuda.shared.array((16, 16), float32)
        right = cuda.shared.array((16, 16), float32)
        (column, row), x, y = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y
        total = float32(0)
        for start in range(0, n, 16):
            left[y, x] = a[row, start + x] if row < n and start + x < n else 0
            right[y, x] = b[start + y, column] if (slip or start + y < n) and column < n else 0  # !
            cuda.syncthreads()
            for k in range(16):
                total += left[y, k] * right[k, x]
            cuda.syncthreads()
        if row < n and column < n:
            c[row, column] = total

    def reduction(x, sums, n):
        partial = cuda.shared.array(256, float32)
        t, i, step = cuda.threadIdx.x, cuda.grid(1), cuda.blockDim.x // (1 if slip else 2)
        partial[t] = x[i] if i < n else 0
        cuda.syncthreads()
        while step > 0:
            if t < step:
                partial[t] += partial[t + step]  # !
            cuda.syncthreads()
            step //= 2
        if t == 0:
            sums[cuda.blockIdx.x] = partial[0]

    def stencil(u, out, n):
        i = cuda.grid(1)
        if 1 <= i < n - 1 + slip:
            out[i] = u[i - 1] - 2 * u[i] + u[i + 1]  # !

    def histogram(x, bins, n):
        for i in range(cuda.grid(1), n, cuda.gridsize(1)):
            at = int(x[i] * 10)
            cuda.atomic.add(bins, at if slip else min(at, 9), 1)  # !

    @cuda.jit(device=True)
    def largest(row, n):
        top = row[0]
        for i in range(n + slip):
            top = max(top, row[i])  # !
        return top

    def softmax(x, out, n):
        row, total = x[cuda.blockIdx.x], float32(0)
        top = largest(row, n)
        for i in range(n):
            total += math.exp(row[i] - top)
        for i in range(cuda.threadIdx.x, n, 32):
            out[cuda.blockIdx.x, i] = math.exp(row[i] - top) / total

    return {each.__name__: each for each in (product, reduction, stencil, histogram, softmax)}


def launcher(name, slip, grid, block):
    """Returns the function that launches the kernel on some arrays and a size."""
    kernel = cuda.jit(_kernels(int(slip))[name])
    return lambda *arrays, n: kernel[grid, block](*arrays, n)


def to_gpu(array):
    return cuda.to_device(array)


def to_host(array):
    return array.copy_to_host()
