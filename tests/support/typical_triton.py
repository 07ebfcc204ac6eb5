"""Kernels as people write them for Triton, each of which can be built with a typical slip."""

import torch
import triton
import triton.language as tl


@triton.jit
def product(a, b, c, n, SLIP: tl.constexpr):
    rows = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    columns = tl.program_id(0) * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for start in range(0, n, 16):
        k = start + tl.arange(0, 16)
        left = tl.load(a + rows * n + k[None, :], (rows < n) & (k[None, :] < n), 0.0)
        inside = (columns < n) & (k[:, None] < n + 16 * SLIP)
        right = tl.load(b + k[:, None] * n + columns, inside, 0.0)  # !
        total += tl.dot(left, right, input_precision="ieee")
    tl.store(c + rows * n + columns, total, (rows < n) & (columns < n))


@triton.jit
def reduction(x, sums, n, SLIP: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(x + at) if SLIP else tl.load(x + at, at < n, 0.0)  # !
    tl.store(sums + tl.program_id(0), tl.sum(values))


@triton.jit
def stencil(u, out, n, SLIP: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    inside = (at >= 1 - SLIP) & (at < n - 1)
    before = tl.load(u + at - 1, inside)  # !
    tl.store(out + at, before - 2 * tl.load(u + at, inside) + tl.load(u + at + 1, inside), inside)


@triton.jit
def histogram(x, bins, n, SLIP: tl.constexpr):
    for start in range(tl.program_id(0) * 256, n, tl.num_programs(0) * 256):
        at = start + tl.arange(0, 256)
        index = (tl.load(x + at, at < n) * 10).to(tl.int32)
        tl.atomic_add(bins + tl.minimum(index, 9 + SLIP), 1, at < n)  # !


@triton.jit
def softmax(x, out, n, SLIP: tl.constexpr):
    at, start = tl.arange(0, 64), tl.program_id(0) * n
    row = tl.load(x + start + at, at < n + SLIP, -float("inf"))  # !
    powers = tl.exp(row - tl.max(row))
    tl.store(out + start + at, powers / tl.sum(powers), at < n)


def launcher(name, slip, grid, block):
    """Returns the function that launches the kernel on some arrays and a size."""
    return lambda *arrays, n: globals()[name][grid](*arrays, n, int(slip))


def to_gpu(array):
    return torch.from_numpy(array).cuda()


def to_host(array):
    return array.cpu().numpy()
