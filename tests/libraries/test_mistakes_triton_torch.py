"""What --check says of tensors that are strided, elsewhere, tuned on, or bare addresses."""

import pytest

import gpumagic as gm
from gpumagic.checks import coverage
from shells import Shell

pytestmark = [pytest.mark.gpus(1), pytest.mark.needs("triton", "3.5")]
SETUP = """\
import torch, triton, triton.language as tl, cupy as cp
@triton.jit
def copy(x, y, n, step=1, other=None, B: tl.constexpr = 8):
    i = tl.arange(0, B)
    tl.store(y + i, tl.load(x + i * step, i < n), i < n)
x, y = torch.arange(24.).cuda(), torch.zeros(24).cuda()
%gpu check on
"""


@pytest.fixture
def shell():
    return Shell(SETUP)


@pytest.mark.parametrize(
    ("arguments", "stride"),
    [
        ("x[::2], y, 4", 2),
        ("x.view(4, 6)[:, :3], y, 3", 6),
        ("x.view(4, 6).t(), y, 4", 6),
        ("x[:1].expand(4), y, 1", 0),
        ("x[::2], y, 4, step=2", None),
        ("x.view(4, 6).t(), y, 4, 1, (6,)", None),
        ("x.view(2, 2, 6)[..., :3], y, 3, other=6", None),
        ("x.view(4, 6)[1:3, None], y, 4", None),
    ],
)
def test_a_strided_tensor_gets_a_notice_unless_it_has_its_stride(shell, capsys, arguments, stride):
    shell.ok(f"for _ in range(2): copy[(1,)]({arguments})")
    notices = capsys.readouterr().err
    assert notices.count("gpumagic:") == (stride is not None), notices
    assert stride is None or f"stride of {stride}. Pass x.contiguous()" in notices


def test_a_write_into_a_sibling_view_gets_a_notice(shell, capsys):
    shell.ok("q, k = y[:8].view(2, 4)\ncopy[(1,)](x, q, 8)")
    assert "writes y[4], outside a view of 4 elements, in copy, In[1]" in capsys.readouterr().err
    assert shell.ok("k.cpu().tolist()") == [4, 5, 6, 7]


TUNED = """\
def bench(run, quantiles):
    run(), run()
    return [1.0] * 3
@triton.autotune([triton.Config({{"B": 4}}), triton.Config({{"B": 8}})], [], do_bench=bench, {})
@triton.jit
def k(x, y, B: tl.constexpr):
    i = tl.arange(0, 4)
    {}
"""
ADDS = "tl.store(y + i, tl.load(x + i) + 1)"


@pytest.mark.parametrize(
    ("options", "body", "arguments", "is_said"),
    [
        ("", "tl.atomic_add(y + i, tl.load(x + i))", "x, y", True),
        ("", "tl.store(y + i, tl.load(y + i) + 1)", "x, y", True),
        ("", ADDS, "y, y", True),
        ("", ADDS, "x, y", False),
        ("", "tl.atomic_max(y + i, tl.load(x + i))", "x, y", False),
        ("restore_value=['y']", ADDS, "y, y", False),
        ("reset_to_zero=['y']", "tl.atomic_add(y + i, tl.load(x + i))", "x, y", False),
    ],
)
def test_trials_that_repeat_an_update_get_a_notice_and_no_more_runs(
    computing, shell, capsys, options, body, arguments, is_said
):
    cell = TUNED.format(options, body) + f"y.zero_(); k[(1,)]({arguments}); y.tolist()"
    checked, notices = shell.ok(cell), capsys.readouterr().err
    assert notices.count("gpumagic:") == is_said, notices
    assert not is_said or ("updates y in place" in notices and "restore_value=['y']" in notices)
    assert shell.ok(f"%gpu check off\n{cell}") == checked


def test_do_bench_gets_a_notice(shell, capsys):
    shell.ok("triton.testing.do_bench(lambda: copy[(1,)](x, y, 4), 1, 1)")
    assert capsys.readouterr().err.count("is being timed under --check") == 1


@pytest.mark.gpus(2)
@pytest.mark.parametrize("switch", ["on", "off"])
def test_a_tensor_that_triton_refuses_is_named_with_its_device(shell, capsys, switch):
    shell.ok(f"%gpu check {switch}\nfar = torch.ones(8).to('cuda:1')")
    assert type(shell.fails("copy[(1,)](far, far, 4)")) is ValueError
    shown = capsys.readouterr().out
    assert "ValueError: x is on cuda:1, but the launch is on cuda:0" in shown
    assert "%%device 1" in shown and shell.run("%%device 1\ncopy[(1,)](far, far, 4)").success
    shell.fails("copy[(1,)](x, far, 4)")
    assert 'as in y.to("cuda:0")' in capsys.readouterr().out
    shell.fails("copy[(1,)](x, torch.ones(8), 4)")
    assert "y is on the CPU" in capsys.readouterr().out


@pytest.mark.gpus(2)
def test_with_peer_access_it_is_launched_after_a_notice(shell, capsys):
    shell.ok("far = torch.ones(8).to('cuda:1'); cp.cuda.runtime.deviceEnablePeerAccess(1)")
    assert shell.ok("copy[(1,)](far, y, 4); y.cpu().sum()") == 4
    assert "x is on cuda:1, but the launch is on cuda:0" in capsys.readouterr().err


NEIGHBOURS = """\
a, b = torch.ones(128).cuda(), torch.ones(128).cuda()
assert b.data_ptr() == a.data_ptr() + 512
total = cp.RawKernel('''extern "C" __global__ void total(float* p, int low, int high, float* y) {
    for (int i = low; i < high; i++) *y += p[i];
}''', "total")
def run(address, low, high):
    y = torch.zeros(1).cuda()
    total((1,), (1,), (address, low, high, y.data_ptr()))
    return y.item()
"""


def test_an_end_pointer_or_one_before_the_start_is_silent_and_an_overrun_is_not(shell, capsys):
    shell.ok(NEIGHBOURS)
    assert shell.ok("run(a.data_ptr() + 512, -128, 0)") == 128
    assert shell.ok("run(b.data_ptr() - 4, 1, 129)") == 128
    assert shell.ok("run(b.data_ptr() + 512, -128, 0)") == 128
    assert "gpumagic:" not in capsys.readouterr().err
    for call, said in {
        "run(a.data_ptr(), 0, 129)": "reads p[128], but p has 128 elements",
        "run(b.data_ptr(), -1, 128)": "reads p[-1], before the start of its 128 elements",
        "run(b.data_ptr() - 4, 0, 2)": "reads p[1], past the end of the allocation",
        "run(x.data_ptr(), 24, 25)": "reads p[24], but p has 24 elements",
        "run(b.data_ptr(), 1 << 28, (1 << 28) + 1)": "reads p[268435456], but p has 128 elements",
    }.items():
        error = shell.fails(call)
        assert isinstance(error, gm.BoundsError) and said in error.messages[0], error


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("tl.store(y + own, tl.load(y + own) + tl.load(x + own))", None),
        ("tl.atomic_add(y + i, tl.load(x + own))", None),
        ("tl.atomic_add(y, tl.sum(tl.load(x + own)))", None),
        ("tl.store(y + i, 1.0)", None),
        (
            "while tl.atomic_cas(y.to(tl.pointer_type(tl.int32)) + 9, 0, 1) == 1: pass\n"
            "    tl.store(y + i, tl.load(y + i) + 1); tl.debug_barrier()\n"
            "    tl.atomic_xchg(y.to(tl.pointer_type(tl.int32)) + 9, 0)",
            None,
        ),
        ("tl.store(y + i, tl.load(x + own))", "does not depend on tl.program_id(0)"),
        ("tl.store(y, tl.load(y) + tl.sum(tl.load(x + own)))", "tl.atomic_add(y + offsets, value)"),
    ],
)
def test_races_between_programs_are_found(shell, body, said):
    error = shell.run(
        "%gpu check races\n@triton.jit\ndef k(x, y):\n"
        f"    i = tl.arange(0, 8); own = tl.program_id(0) * 8 + i\n    {body}\nk[(3,)](x, y)"
    ).error_in_exec
    assert (isinstance(error, gm.RaceError) and said in str(error)) if said else error is None, (
        error
    )
    assert ("atomic_cas" in body) == coverage.describe()[0].startswith("checked partly")
