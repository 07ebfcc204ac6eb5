"""--nan names where a NaN began, and stays silent on programs that are healthy."""

import gc
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import gpumagic as gm
from gpumagic.nan import probes, switch
from shells import Shell

SETUP = """\
import math, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
def on(*values, **options): return torch.tensor(values, device=DEVICE, **options)
def leaf(*values): return on(*values, requires_grad=True)
def rand(*shape): return torch.randn(shape).to(DEVICE)
def mlp(): return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).to(DEVICE)
def fit(net, loss_of, steps=3, kind=torch.optim.AdamW, **options):
    optimizer = kind(net.parameters() if isinstance(net, nn.Module) else [net], **options)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
def scaled(net, loss_of, steps, scale=2.0**16, **options):
    optimizer = torch.optim.AdamW(net.parameters(), **options)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=scale)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16): loss = loss_of()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()
def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(DEVICE)
net, x, y = mlp(), rand(6, 4), on(0, 1, 2, 0, 1, 2)
"""
# The line that the report must lead with ends in `# !`. Then come words of the report.
BUGS = {
    "the log of a negative": (
        "w = leaf(-0.3, 1.)\nloss = w.log().sum()  # !\nloss.backward()",
        "log(-0.3)",
    ),
    "the log of a softmax": (
        "p = (net(x) * 1e4).softmax(1)\nlogs = p.log()  # !\n(p * logs).sum().backward()",
        "log_softmax",
    ),
    "a distance of zero": (
        "w = leaf(1., 2.)\nd = (w - on(1., 2.)).square().sum().sqrt()  # !\nfit(w, lambda: d, 1)",
        "gradient is infinite at 0",
    ),
    "acos at 1": (
        "w = leaf(1.)\na = w.acos()  # !\nfit(w, lambda: a.sum(), 1)",
        "between -1 and 1",
    ),
    "a fractional power": ("w = leaf(-2.)\nz = w**0.5  # !\nz.sum().backward()", "pow(-2, 0.5)"),
    "the branch not taken": (
        "w = leaf(0., 1.)\nz = w.log()  # !\nloss = torch.where(w > 0, z, 0).sum()\n"
        "fit(w, lambda: loss, 1)",
        "branch of where()",
    ),
    "float16 overflow": (
        "h = leaf(300., 1.).half()\nh = h * h  # !\nF.layer_norm(h, [2]).sum().backward()",
        "float16 ends at 65,504",
    ),
    "a row that is all padding": (
        "s = net(x).masked_fill(y[:, None] == 0, -math.inf)  # !\ns.softmax(1).sum().backward()",
        "every score in a row is -inf",
    ),
    "all labels ignored": (
        "loss = F.cross_entropy(net(x), y * 0 - 100)  # !\nloss.backward()",
        "ignored -100",
    ),
    "an empty mean": ("loss = net(x)[y > 5].mean()  # !\nloss.backward()", "mean of no elements"),
    "one sample's deviation": ("s = net(x[:1]).std(0)  # !\ns.sum().backward()", "of one element"),
    "Adam in float16": (
        "w = nn.Parameter(on(1., 1.).half())\n(w[0] * 1).backward()\n"
        "torch.optim.Adam([w], foreach=True).step()  # !",
        "eps",
    ),
    "a sum over no labels": (
        "total = F.cross_entropy(net(x), y * 0 - 100, reduction='sum')\n"
        "loss = total / (y < 0).sum()  # !\nloss.backward()",
        "divides 0 by 0",
    ),
    "an optimizer of one's own": (
        "class Mine(torch.optim.Optimizer):\n    @torch.no_grad()\n    def step(self):\n"
        "        w.sub_(w.grad / w.grad.abs())  # !\n"
        "w = leaf(1., 1.)\nfit(w, lambda: w[0] * 1, kind=Mine, defaults={})",
        "div(0, 0)",
    ),
    "a short CTC input": (
        "p = leaf([0., 0., 0.], [0., 0., 0.]).log_softmax(1)\n"
        "loss = F.ctc_loss(p, on(1, 1, 2), (2,), (3,))  # !\nloss.backward()",
        "too short",
    ),
    "uninitialised memory": (
        "torch.use_deterministic_algorithms(True)  # which fills empty tensors with NaN\n"
        "w = nn.Parameter(torch.empty(4, device=DEVICE))  # !\n(w * x).sum().backward()",
        "never initialised",
    ),
    "a high learning rate": (
        "w = leaf(1.)\ndef loss():\n    return (w * w).sum()  # !\n"
        "fit(w, loss, 99, torch.optim.SGD, lr=50)",
        "Lower the learning rate",
    ),
    "a NaN in the data": (
        "data = torch.from_numpy(torch.ones(6, 4).numpy() * [1, 1, math.nan, 1]).to(DEVICE)\n"
        "data = data.float() if data.is_cuda else data\n"
        "(net.double()(data.double())).sum().backward()",
        "already in",
    ),
    "sampling": (
        "logits = net(x) / 0  # !\ntorch.multinomial(logits.softmax(1), 1)",
        "probabilities to sample from",
    ),
    "BatchNorm's statistics": (
        "h = x / (x * 0)  # !\nnn.BatchNorm1d(4).to(DEVICE)(h)",
        "running statistics",
    ),
    "behind a GradScaler": (
        "def loss():\n    return (net(x) * 0).float().sqrt().sum()  # !\nscaled(net, loss, 30)",
        "scale fell to 1",
    ),
    "under a checkpoint": (
        "def block(h):\n    return (h * 0).sqrt()  # !\n"
        "fit(net, lambda: checkpoint(block, net(x), use_reentrant=False).sum())",
        "the gradient of net.0.weight",
    ),
    "one of two filled columns": (
        "t = x.clone()\nt[:, 0] = (-x[:, 0].abs()).log()  # !\nt[:, 1] = (-x[:, 1].abs()).sqrt()\n"
        "t[:, 1] = t[:, 1].nan_to_num()\nnet(t).sum().backward()",
        "a logarithm",
    ),
    "the later of two filled columns": (
        "t = x.clone()\nt[:, 0] = (-x[:, 0].abs()).log()\nt[:, 1] = (-x[:, 1].abs()).sqrt()  # !\n"
        "(leaf(1.) * t[:, 1]).sum().backward()",
        "a square root",
    ),
    "a clamp that float16 rounds away": (
        "z = leaf(0.).half().clamp(min=1e-12).pow(-0.5)  # !\nz.sum().backward()",
        "min=1e-4",
    ),
    "a Python number": ("z = leaf(1.) * math.nan  # !\nz.backward()", "nan as a Python number"),
    "label smoothing over a mask": (
        "s = net(x).masked_fill(on(False, False, True), -math.inf)  # !\n"
        "F.cross_entropy(s, y * 0, label_smoothing=0.1).backward()",
        "label smoothing",
    ),
    "with no optimizer": ("w = leaf(0.)\nz = w.sqrt()  # !\nz.sum().backward()", "gradient of w"),
}
CLASSES = "lambda: F.cross_entropy(net(x), y)"
HEALTHY = {
    "a parameter's data": "net[0].weight.data[2, 3] = 1\nnet[0].bias.data.zero_()",
    "a plain subclass": "class Mine(torch.Tensor): pass\nx.as_subclass(Mine).data.detach().exp()",
    "a causal mask": "mask = torch.full((3, 3), -math.inf, device=DEVICE).triu(1)\n"
    "fit(net, lambda: (net(x[:3]) + mask).softmax(1)[1, 0])",
    "padding": "e = encoder()\npad = on([False, False, True], [False, False, False])\n"
    "fit(e, lambda: e(rand(2, 3, 8), src_key_padding_mask=pad).square().mean())",
    "fused attention": "fit(net, lambda: F.scaled_dot_product_attention("
    "*[net(x)[None, None]] * 3, is_causal=True).sum())",
    "empty, then filled": "torch.use_deterministic_algorithms(True)\n"
    "b = torch.empty(6, 4, device=DEVICE)\nb[:3] = x[:3]\nfit(net, lambda: net(b[:3]).sum())",
    "nan_to_num": "fit(net, lambda: net((x / 0 * 0).nan_to_num()).sum())",
    "nanmean": "fit(net, lambda: net(x).sum() * (y / y).nanmean())",
    "a masked softmax": "s = x.masked_fill(y[:, None] == 0, -math.inf).softmax(1)\n"
    "fit(net, lambda: net(s.masked_fill(s.isnan(), 0)).sum())",
    "the norm at zero": "w = leaf(0., 0.)\nfit(w, lambda: w.norm(), 1)",
    "a NaN in an unused column": "t = torch.cat([x, x[:, :1] * math.nan], 1)\n"
    "fit(net, lambda: net(t[:, :4]).sum())",
    "a best loss that starts at inf": "best = on(math.inf)\nbest = best.minimum(net(x).sum())\n"
    "best.sum().backward()",
    "top-k sampling": "s = net(x)\ns = s.masked_fill(s < s.topk(2).values[:, 1:], -math.inf)\n"
    "torch.multinomial(s.softmax(1), 1)",
    "a GradScaler's overflow": f"assert scaled(net, {CLASSES}, 12, 2.0**24) < 2.0**24",
    "the same, fused": f"assert scaled(net, {CLASSES}, 12, 2.0**24, fused=True) < 2.0**24",
    "forward-mode autodiff": "torch.func.jvp(lambda v: v * x, (x,), (x,))\n"
    "torch.func.hessian(lambda v: net(v).square().sum())(x[0])",
    "a gradient penalty under a GradScaler": "s = torch.amp.GradScaler(DEVICE, 2.0**24)\n"
    "with torch.autocast(DEVICE, torch.float16): loss = net(x).float().square().mean()\n"
    "g, = torch.autograd.grad(s.scale(loss), net[2].weight, create_graph=True)\n"
    "assert not g.isfinite().all()\ns.scale(loss + (g / 2**24).norm()).backward()",
    "foreach": f"fit(net, {CLASSES}, foreach=True)",
    "a mask among the weights": "net.mask = nn.Parameter(on(0., 0., -math.inf))\n"
    "net.fixed = nn.Parameter(on(math.nan), requires_grad=False)\n"
    "fit(net, lambda: (net(x) + net.mask).softmax(1)[0, 0])",
    "LBFGS": "o = torch.optim.LBFGS(net.parameters(), max_iter=3)\ndef closure():\n"
    "    o.zero_grad(); loss = net(x).square().sum(); loss.backward(); return loss\n"
    "o.step(closure)",
    "CTC with zero_infinity": "F.ctc_loss(leaf([0., 0.]).log_softmax(1), on(1, 1), (1,), (2,), "
    "zero_infinity=True).backward()",
    "a large finite sum": "w = leaf(3e38, 3e38)\n(w * 1).max().backward()",
    "BatchNorm, vmap": "b = nn.BatchNorm1d(4).to(DEVICE)\nfit(b, lambda: b(x).square().sum())\n"
    "torch.func.vmap(torch.func.grad(lambda v: v.sin().sum()))(x)",
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def shell(request):
    if request.param == "cuda":
        request.getfixturevalue("computing")
    made = Shell(f"DEVICE = {request.param!r}\n{SETUP}")
    made.header = f"%%device {request.param} --nan\n"
    return made


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_named_with_its_line(shell, capsys, name):
    cell, words = BUGS[name]
    error = shell.fails(shell.header + cell)
    shown = capsys.readouterr().out.strip()
    assert isinstance(error, gm.NanError) and isinstance(error, FloatingPointError), shown
    assert words in shown and len(shown.splitlines()) <= 25, shown
    if "# !" in cell:
        assert gm.last_error().stack[0].text.endswith("# !"), shown
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_left_alone(shell, capsys, name):
    shell.ok(shell.header + HEALTHY[name])
    assert gm.last_error() is None and "gpumagic:" not in capsys.readouterr().err


def test_the_screen_tells_of_the_inf_and_then_the_nan(shell, capsys):
    shell.ok(
        "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.fc, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)\n"
        "    def forward(self, x):\n        h = self.fc(x)\n        return self.norm(h)\n"
        "half = Net().to(DEVICE).half()\nnn.init.ones_(half.fc.weight)\n"
        "batches = iter([x, x, x * 0 + 3e4])\n%gpu check nan"
    )
    shell.fails("fit(half, lambda: half(next(batches).half()).sum(), kind=torch.optim.SGD)")
    shown = capsys.readouterr().out
    assert "NanError: the loss became NaN at optimizer step 3\n" in shown
    assert "It began as inf in addmm, in Net.fc (Linear), In[2], line 6\n" in shown
    assert "24 of 24 float16 outputs are infinite. The finite inputs ranged from" in shown
    assert "It became NaN in native_layer_norm, in Net.norm (LayerNorm), In[2], line 7\n" in shown


def test_a_nan_that_was_in_a_weight_is_named_with_its_position(shell):
    shell.ok("net[2].weight.data[1, 5] = math.nan")
    error = shell.fails(f"{shell.header}net(x).sum().backward()")
    assert "already in Sequential.2.weight" in str(error) and "position (1, 5)" in str(error)


def test_a_nan_in_an_unused_row_is_not_blamed_on_the_optimizer(shell):
    shell.ok("table = nn.Embedding(5, 2).to(DEVICE)\ntable.weight.data[4, 1] = math.nan")
    error = shell.fails(f"{shell.header}fit(table, lambda: table(y).sum())")
    assert "already in table.weight" in str(error) and "position (4, 1)" in str(error)


def test_a_cell_with_no_header_fails_for_a_gradient_that_no_optimizer_takes(shell):
    bug = BUGS["with no optimizer"][0]
    for cell in (f"%gpu check nan\n{bug}", bug):
        assert "the gradient of w" in str(shell.fails(cell))
        assert gm.last_error().stack[0].text.endswith("# !")


def test_other_modes_see_an_optimizers_update_and_a_failed_one_leaves_it_on():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **(kwargs or {}))

    seen, weight = [], torch.ones(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.Adam([weight])
    with gm.device("cpu", nan=True):
        with Names():
            optimizer.step()
        optimizer.state[weight]["exp_avg"] = torch.ones(3, 2).long()
        with pytest.raises(RuntimeError, match=r"lerp|dtype"):
            optimizer.step()
        with pytest.raises(gm.NanError, match=r"log\(-"):
            (-weight).log().sum().backward()
    assert "aten::addcdiv_" in seen


def test_results_are_bit_identical_and_nothing_is_kept(shell):
    cell = "torch.manual_seed(1)\ne = encoder()\nfit(e, lambda: e(rand(2, 3, 8)).square().mean())\n"
    shell.ok(f"{cell}plain = e")
    shell.ok("%gpu check nan")
    shell.ok(cell)
    pairs = zip(*(shell.variables[name].parameters() for name in ("plain", "e")), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)
    masked = torch.zeros(3, requires_grad=True) - torch.inf
    left = weakref.ref(masked.untyped_storage())
    del masked
    assert left() is None


def test_its_memory_is_flat_over_a_thousand_steps():
    gm.watch(nan=True)
    weight, mask = torch.zeros(3, requires_grad=True), torch.tensor([0, 0, -torch.inf])
    optimizer, counts = torch.optim.SGD([weight], 0.01), []
    for step in range(1000):
        optimizer.zero_grad()
        mask = mask + 0
        (weight + mask).softmax(0)[0].backward()
        optimizer.step()
        if step in (300, 999):
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 50


def test_it_is_off_until_it_is_turned_on_and_leaves_no_hook(capsys):
    shell, original = Shell(f"DEVICE = 'cpu'\n{SETUP}"), torch.autograd._engine_run_backward
    bug = "leaf(-1.).log().sum().backward()"
    shell.ok(f"{bug}\n%gpu check nan\n%gpu check")
    assert "--nan is on" in capsys.readouterr().out and not probes.waits
    assert isinstance(shell.fails(bug), gm.NanError)
    shell.ok(f"%gpu check off\n{bug}")
    assert switch.hooks is None and torch.autograd._engine_run_backward is original
    assert not torch._C._len_torch_dispatch_stack()


def test_what_it_cannot_follow_gets_a_notice(capsys):
    with gm.device("cpu", nan=True):
        torch.ones(2, dtype=torch.complex64) * 2
        thread = threading.Thread(target=torch.ones((), requires_grad=True).backward, name="mine")
        thread.start()
        thread.join()
        with pytest.raises(gm.NanError, match=r"log\(-1\)"):
            compiled = torch.compile(lambda v: v.log().sum(), backend="aot_eager")
            compiled(torch.tensor([-1.0], requires_grad=True)).backward()
    said = capsys.readouterr().err
    assert all(words in said for words in ("complex64", 'thread "mine"', "runs eagerly"))


@pytest.mark.gpus(1)
def test_a_graph_capture_gets_no_probe_and_replays(machine, capsys):
    x, graph = torch.ones(4).cuda(), torch.cuda.CUDAGraph()
    with gm.device(0, nan=True):
        with torch.cuda.graph(graph):
            before = probes.waits
            x.log()
            assert probes.waits == before
        launched = len(machine.launches)
        graph.replay()
    assert sum("log_kernel" in each.name for each in list(machine.launches)[launched:]) == 1
    assert "sees nothing in a graph's capture" in capsys.readouterr().err


@pytest.mark.gpus(1)
def test_a_triton_kernel_is_an_operation(computing):
    import triton
    import triton.language as tl

    @triton.jit
    def root(x, out):
        tl.store(out, tl.sqrt(tl.load(x)))

    x, weight = torch.tensor([-1.0]).cuda(), torch.ones(1).cuda().requires_grad_()
    with pytest.raises(gm.NanError, match="It began as NaN in kernel root"), gm.device(0, nan=True):
        out = torch.empty_like(x)
        root[(1,)](x, out)
        (out * weight).sum().backward()


@pytest.mark.gpus(1)
def test_it_works_with_check_and_step_and_check_leads_to_it(computing):
    shell = Shell(f"DEVICE = 'cuda'\n{SETUP}")
    cell = BUGS["sampling"][0]
    assert "%gpu check nan names" in str(shell.fails(f"%%device 0 --check\n{cell}"))
    for name in ("sampling", "a distance of zero"):
        error = shell.fails(f"%%device 0 --check --step --nan\n{BUGS[name][0]}")
        assert isinstance(error, gm.NanError) and gm.last_error().stack[0].text.endswith("# !")


@pytest.mark.unforked
def test_a_script_needs_no_gpu(child_env, tmp_path):
    (script := tmp_path / "a.py").write_text(f"DEVICE = 'cpu'\n{SETUP}{BUGS['acos at 1'][0]}")
    command = [sys.executable, "-m", "gpumagic", "run", "--nan", script]
    done = subprocess.run(command, env=child_env(gpus=0), capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("NanError: the gradient of w became")
    assert "AcosBackward0, the backward pass of this line" in done.stderr


def test_a_wrapper_subclass_is_followed_inside():
    from torch.testing._internal.two_tensor import TwoTensor

    with gm.device("cpu", nan=True), pytest.raises(gm.NanError, match=r"log\(-1\)"):
        inner = TwoTensor(torch.ones(1), -torch.ones(1)).log().b
        (inner * nn.Parameter(torch.ones(1))).sum().backward()
