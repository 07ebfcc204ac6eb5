"""Compares "cuda" with the CPU. It runs under `gpumagic simulate`, or on a real GPU."""

import copy
import importlib.util
import itertools
import random
import re
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

# Their results are random or undefined, or their samples cannot be moved to another device.
NOT_COMPARABLE = re.compile(
    r"empty|rand|normal|uniform|cauchy|exponential|geometric|multinomial|bernoulli|dropout|rrelu"
    r"|attention|fractional|jiterator|sparse|partial_views|tensor_split|lowrank"
)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        self.body = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2))
        self.head = nn.Linear(32, 10)

    def forward(self, ids):
        return self.head(self.body(ids).mean(1))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def losses_of(model, inputs, labels, device, autocast=False):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scaler, losses = torch.amp.GradScaler(enabled=autocast), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=autocast):
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


def training():
    convolution = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2), nn.Flatten()]
    labels = torch.randint(10, (6,))
    for model, inputs in [
        (nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10)), torch.randn(6, 8)),
        (nn.Sequential(*convolution, nn.Linear(36, 10)), torch.randn(6, 3, 8, 8)),
        (Transformer(), torch.randint(50, (6, 7))),
        (Recurrent(8, 10, batch_first=True), torch.randn(6, 5, 8)),
    ]:
        wanted = losses_of(model, inputs, labels, "cpu")
        assert losses_of(model, inputs, labels, "cuda:1") == pytest.approx(wanted, rel=1e-4)
        assert losses_of(model, inputs, labels, "cuda", True) == pytest.approx(wanted, rel=1e-2)
    model = nn.Linear(3, 2)
    parallel, x = nn.DataParallel(copy.deepcopy(model).cuda()), torch.randn(8, 3)
    for each in (model, parallel):
        each(x).square().sum().backward()
    torch.testing.assert_close(parallel.module.weight.grad.cpu(), model.weight.grad)

    encoder, x, mask = Transformer().body[1].eval(), torch.randn(2, 3, 32), torch.eye(2, 3) > 0
    with torch.no_grad():
        wanted = encoder(x, src_key_padding_mask=mask)
        found = encoder.cuda()(x.cuda(), src_key_padding_mask=mask.cuda())
    torch.testing.assert_close(found.cpu(), wanted)


def to_gpu(value):
    if torch.is_tensor(value):
        return value.detach().cuda().requires_grad_(value.requires_grad)
    return "cuda" if isinstance(value, str) and value == "cpu" else value


def result_and_gradient(operation, first, args, kwargs):
    result = operation(first, *args, **kwargs)
    if not (torch.is_tensor(result) and result.requires_grad and torch.is_tensor(first)):
        return result
    if not first.requires_grad:
        return result
    return result, torch.autograd.grad(result, first, torch.ones_like(result), allow_unused=True)


def operations():
    """Takes a seeded sample of PyTorch's OpInfo inputs for each operation."""
    from torch.testing._internal.common_methods_invocations import op_db

    compared, wrong = 0, []
    for operation in (each for each in op_db if not NOT_COMPARABLE.search(each.full_name)):
        chance = random.Random(operation.full_name)
        dtypes = operation.supported_dtypes("cpu") & operation.supported_dtypes("cuda")
        for dtype in (each for each in (torch.float64, torch.int64) if each in dtypes):
            has_backward = operation.supports_autograd and dtype.is_floating_point
            samples = operation.sample_inputs("cpu", dtype, requires_grad=has_backward)
            samples = list(itertools.islice(samples, 20))
            for sample in chance.sample(samples, min(len(samples), 2)):
                on_cpu = sample.input, sample.args, sample.kwargs
                on_gpu = tree_map(to_gpu, on_cpu)
                wanted = result_and_gradient(operation, *on_cpu)
                try:
                    found = result_and_gradient(operation, *on_gpu)
                    torch.testing.assert_close(found, wanted, check_device=False, equal_nan=True)
                except Exception as error:
                    wrong.append(f"{operation.full_name}, {dtype}: {error!r:.150}")
                compared += 1
    assert compared > 1000 and not wrong, "\n".join(wrong)


def refusals():
    x = torch.ones(2, 2).cuda()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="same device"):
        x.add_(torch.ones(2, 2, device="cuda:1"))
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        x.long() @ x.long()
    with pytest.raises(NotImplementedError, match="cannot run aten::_to_sparse"):
        x.to_sparse()
    with pytest.raises(RuntimeError, match="same device"):
        nn.GRU(2, 3).cuda()(x, torch.zeros(1, 3))
    x[torch.tensor([0])] += 1  # indices may stay on the CPU
    assert x.tolist() == [[2, 2], [1, 1]]


def streams():
    torch.manual_seed(1)
    first, second = torch.rand(3, device="cuda"), torch.rand(3, device="cuda")
    torch.manual_seed(1)
    assert torch.equal(first, torch.rand(3, device="cuda")) and not torch.equal(first, second)
    pinned = torch.arange(1000.0).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert pinned.cuda(non_blocking=True)[::2].half().double().sum() == pinned[::2].sum()


def kernels():
    import triton
    import triton.language as tl

    @triton.jit
    def square(a, out):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(out + at, tl.dot(tl.load(a + at), tl.load(a + at)))

    a, out = torch.randn(64, 64).half(), torch.empty(64, 64, device="cuda")
    square[(1,)](a.cuda(), out)
    torch.testing.assert_close(out.cpu(), a.float() @ a.float(), atol=1e-3, rtol=1e-3)
    if importlib.util.find_spec("numba_cuda"):
        grid_sync()


def grid_sync():
    from numba import cuda

    @cuda.jit
    def rotate(x, y):
        i, grid = cuda.grid(1), cuda.cg.this_grid()
        x[i] = i
        grid.sync()
        y[i] = x[(i + 32) % x.size]
        grid.sync()
        x[i] = y[(i + 32) % x.size]

    x = np.zeros(96)
    rotate[3, 32](x, np.zeros(96))
    assert x.tolist() == np.roll(np.arange(96), -64).tolist()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
    print(f"{sys.argv[1]}: passed")
