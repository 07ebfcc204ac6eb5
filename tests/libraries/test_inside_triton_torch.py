"""Under --check, a fault inside a Triton kernel is an ordinary exception that names its line."""

import subprocess

import pytest
import torch
import triton
import triton.language as tl
from test_executor_triton_torch import product

import gpumagic as gm
import typical
import typical_triton
from gpumagic import ptx
from gpumagic.checks import instrumented
from shells import Shell

pytestmark = [pytest.mark.gpus(1), pytest.mark.needs("triton", "3.5")]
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
        ("reduction", "reads x[1000], but x has 1,000 elements"),
        ("stencil", "reads u[-1], before the start of its 1,000 elements"),
        ("histogram", "updates bins[10], but bins has 10 elements"),
        ("softmax", "reads x[3, 0], but x has shape (3, 50)"),
    ],
)
def test_typical_kernels(capsys, name, said):
    typical.assert_silent_when_right_and_caught_with_a_slip(typical_triton, name, said, capsys)


def test_an_access_with_no_mask_is_told_so():
    shell = Shell(SETUP)
    shell.ok("add[(1,)](x[10:20], 1, out, 10, 64)")
    error = shell.fails("add[(2,)](x, 1, out, 100, 64)")
    lines = [
        "kernel add reads x[100], but x has 100 elements",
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
    with pytest.raises(gm.BoundsError, match=r"reads b\[96, 0\]"):
        product[(1,)](a, torch.ones(96, 32).half().cuda(), out, 128, SIZE=32)


def test_the_autotuner_times_the_original_after_one_checked_launch(machine, monkeypatch):
    shell, read, reads = Shell(SETUP), instrumented.InstrumentedKernel.read, []
    monkeypatch.setattr(
        instrumented.InstrumentedKernel, "read", lambda *a: reads.append(a) or read(*a)
    )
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


def test_an_evicted_kernel_is_unloaded(machine, monkeypatch):
    monkeypatch.setattr(instrumented, "_MOST_KERNELS", 1)
    shell = Shell(SETUP)
    shell.ok("for block in (2, 4, 8): add[(1,)](x, 2.0, out, 100, BLOCK=block)")
    assert machine.calls["cuModuleUnload"] == 2


def test_a_cooperative_copy_that_does_not_fit_gives_way_to_the_original(
    machine, monkeypatch, capsys
):
    from testbed import driver_kernels

    shell, launch = Shell(SETUP), driver_kernels.KernelCalls.launch

    def refuse_a_copy(calls, handle, *others):
        if ptx.RECORD in calls._function_or_kernel(handle).module.code.ptx.variables:
            raise driver_kernels.Refusal(720)
        launch(calls, handle, *others)

    monkeypatch.setattr(driver_kernels.KernelCalls, "launch", refuse_a_copy)
    shell.variables["x"].copy_(torch.ones(100))
    shell.ok("add[(1,)](x, 2.0, out, 100, BLOCK=4, launch_cooperative_grid=True);")
    assert shell.variables["out"].cpu()[0] == 3
    assert "could not be launched: the cooperative launch" in capsys.readouterr().err


@triton.jit
def wide_product(a, b, out, depth):
    rows, inner = tl.arange(0, 128), tl.arange(0, 64)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, depth, 64):
        left = tl.load(a + rows[:, None] * depth + start + inner[None, :])
        total = tl.dot(left, tl.load(b + (start + inner[:, None]) * 128 + rows[None, :]), total)
    tl.store(out + rows[:, None] * 128 + rows[None, :], total)


def test_the_assembler_does_not_serialise_an_instrumented_wgmma(tmp_path):
    types = {"a": "*fp16", "b": "*fp16", "out": "*fp32", "depth": "i32"}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(4)}
    source = triton.compiler.ASTSource(wide_product, types, attrs=aligned)
    text = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ptx"]
    options = ptx.Options([ptx.Pointer(n) for n in range(3)], trust_shared=True)
    code = ptx.instrument(text, "wide_product", options)
    (tmp_path / "k.ptx").write_text(code.text)
    command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "k.ptx"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "wgmma" in text and code.can_be_stopped and "serialized" not in said
