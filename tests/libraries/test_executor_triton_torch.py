"""Triton's kernels give the numbers of PyTorch's CPU kernels on the simulator."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.gpus(1)


@triton.jit
def softmax_and_scan(x, out, sums, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    start, inside = tl.program_id(0) * columns, at < columns
    row = tl.load(x + start + at, inside, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + start + at, powers / tl.sum(powers), inside)
    tl.atomic_add(sums + at, tl.cumsum(tl.where(inside, row, 0)), inside)


def test_reductions_a_scan_and_atomics():
    x = torch.randn(5, 300, generator=torch.Generator().manual_seed(0))
    out, sums = torch.zeros_like(x).cuda(), torch.zeros(300).cuda()
    softmax_and_scan[(5,)](x.cuda(), out, sums, 300, BLOCK=512)
    torch.testing.assert_close(out.cpu(), x.softmax(1))
    torch.testing.assert_close(sums.cpu(), x.cumsum(1).sum(0), atol=1e-4, rtol=1e-4)


@triton.jit
def product(a, b, out, depth, SIZE: tl.constexpr):
    at, total = tl.arange(0, SIZE), tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, depth, SIZE):
        left = tl.load(a + at[:, None] * depth + start + at[None, :])
        total += tl.dot(left, tl.load(b + (start + at[:, None]) * SIZE + at[None, :]))
    tl.store(out + at[:, None] * SIZE + at[None, :], tl.trans(total.to(out.dtype.element_ty)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_pipelined_product_on_tensor_cores(dtype):
    chance = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-2, 3, size, generator=chance) for size in [(32, 128), (128, 32)])
    out = torch.zeros(32, 32, dtype=dtype).cuda()
    ptx = product[(1,)](a.to(dtype).cuda(), b.to(dtype).cuda(), out, 128, SIZE=32).asm["ptx"]
    assert "mma.sync" in ptx and "cp.async" in ptx
    assert out.cpu().tolist() == (a @ b).T.tolist()


@triton.jit
def sum_under_a_lock(x, total, lock):
    at = tl.arange(0, 32)
    part = tl.load(x + tl.program_id(0) * 32 + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(lock + 1) == 0:  # every lane must read that before one of them sets it
        tl.atomic_xchg(lock + 1, 1)
    else:
        part += tl.load(total + at)
    tl.store(total + at, part)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_warp_stays_together_at_an_atomic():
    x, total = torch.ones(3, 32), torch.full((32,), 100.0).cuda()
    lock = torch.zeros(2, dtype=torch.int32).cuda()
    sum_under_a_lock[(3,)](x.cuda(), total, lock, num_warps=1)
    torch.testing.assert_close(total.cpu(), x.sum(0))
