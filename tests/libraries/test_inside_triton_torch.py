"""Under --check, a fault inside a Triton kernel is an ordinary exception that names its line."""

import pytest
import torch
import triton
from test_executor_triton_torch import product

import gpumagic as gm
import typical
import typical_triton
from gpumagic.checks import copies
from shells import Shell

pytestmark = pytest.mark.gpus(1)
SETUP = """\
import torch, triton, triton.language as tl
%config GPUMagic.check = True
@triton.jit
def fetch(p, at):
    return tl.load(p + at)
@triton.jit
def add(x, one, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, fetch(x, at) + one, at < n)
x, out = torch.ones(100).cuda(), torch.zeros(100).cuda()
"""


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("product", "reads b["),
        ("reduction", "reads x[1000], past the end of its 1,000 elements"),
        ("stencil", "reads u[-1], before the start of its 1,000 elements"),
        ("histogram", "updates bins[10], past the end of its 10 elements"),
        ("softmax", "reads x[150], past the end of its 150 elements"),
    ],
)
def test_typical_kernels(capsys, name, said):
    typical.assert_silent_when_right_and_caught_with_a_slip(typical_triton, name, said, capsys)


def test_an_access_with_no_mask_is_told_so():
    shell = Shell(SETUP)
    shell.ok("add[(1,)](x[10:20], 1, out, 10, 64)")
    error = shell.fails("add[(2,)](x, 1, out, 100, 64)")
    lines = [
        "kernel add reads x[100], past the end of its 100 elements",
        "in fetch, In[1], line 6: return tl.load(p + at)",
        "in add, In[1], line 10: tl.store(out + at, fetch(x, at) + one, at < n)",
    ]
    if triton.__version__.startswith("3.6"):  # which does not say where a function was inlined
        lines.pop()
    assert error.messages[: len(lines)] == lines and "has no mask" in error.notes[-1]


def test_an_expanded_tensor_is_called_so():
    error = Shell(SETUP).fails("add[(1,)](torch.ones(1).cuda().expand(64), 1, out, 64, 64)")
    assert "reads x at offset 1, past the end of the memory" in str(error)
    assert "expanded view of 64 elements" in error.notes[-1]


def test_a_pipelined_product_is_silent_until_it_reads_too_far(capsys):
    gm.watch(check=True)
    a, b, out = (torch.ones(size).half().cuda() for size in [(32, 128), (128, 32), (32, 32)])
    product[(1,)](a, b, out, 128, SIZE=32)
    assert out.cpu().eq(128).all() and not capsys.readouterr().err
    with pytest.raises(gm.BoundsError, match=r"reads b\[3072\]"):
        product[(1,)](a, torch.ones(96, 32).half().cuda(), out, 128, SIZE=32)


def test_the_autotuner_times_the_original_after_one_checked_launch(machine, monkeypatch):
    shell, read, reads = Shell(SETUP), copies.Copy.read, []
    monkeypatch.setattr(copies.Copy, "read", lambda *a: reads.append(a) or read(*a))
    shell.ok(
        "bench = lambda f, quantiles: triton.testing.do_bench(f, 1, 5, quantiles=quantiles)\n"
        "def tuned(*sizes):\n"
        "    configs = [triton.Config({'BLOCK': size}) for size in sizes]\n"
        "    return triton.autotune(configs, ['n'], do_bench=bench)(add)\n"
        "tuned(32, 64)[(1,)](x, 1, out, 100)"
    )
    assert len(reads) == 3 and sum(each.name == "add" for each in machine.launches) > 12
    assert isinstance(shell.fails("tuned(32, 128)[(1,)](x, 1, out, 100)"), gm.BoundsError)


def test_with_an_old_triton_a_kernel_runs_as_it_is_after_one_notice(monkeypatch, capsys):
    shell, compiled = Shell(SETUP), triton.compiler.CompiledKernel
    launcher = compiled.run

    class NotAProperty:
        def __get__(self, kernel, owner):
            return launcher.__get__(kernel, owner)

    monkeypatch.setattr(compiled, "run", NotAProperty())  # as before 3.5
    shell.ok("add[(1,)](x, 1, out, 64, 64)")
    assert shell.ok("add[(1,)](x, 1, out, 64, 64); out.cpu().tolist()") == [2] * 64 + [0] * 36
    notices = capsys.readouterr().err
    assert notices.count("gpumagic:") == 1 and "add: that needs Triton 3.5" in notices
