"""PyTorch's everyday errors: each gets its cause, and a step that works."""

import pytest
import torch

import gpumagic as gm
from notebook import extension_loaded
from shells import Shell

pytestmark = pytest.mark.gpus(1)

MIB = 2**20
SETUP = """\
import torch
from torch import nn
new = lambda mib, **more: torch.empty(mib * 2**18, device="cuda", **more)
"""
HEADERS = pytest.mark.parametrize("header", ["%%device 0\n", ""], ids=["guarded", "plain"])


@pytest.fixture
def shell():
    return Shell(SETUP)


@pytest.fixture
def small(machine):
    machine.gpus[0].total = 400 * MIB
    return machine.gpus[0]


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


@HEADERS
@pytest.mark.needs("torch", "2.9")
def test_a_running_total_is_blamed_for_its_graph(shell, small, header):
    shell.ok("w = new(20, requires_grad=True)")
    loop = header + "total = 0\nfor _ in range(40):\n    loss = w.exp().sum()\n    total = total + "
    report = notes(shell.fails(loop + "loss"))
    assert "the largest holders: the autograd graph behind total (3" in report
    assert "loss.detach() or loss.item()" in report.partition("smaller batch")[0]
    shell.ok(loop + "loss.detach()")


@pytest.mark.needs("torch", "2.9")
def test_a_running_total_inside_a_function_is_named_too(shell, small):
    shell.ok(
        "def train(w):\n    total = 0\n    for _ in range(40):\n        total += w.exp().sum()"
    )
    report = notes(shell.fails("train(new(20, requires_grad=True))"))
    assert "holders: the autograd graph behind total in train (3" in report
    assert "loss.detach()" in report


def test_a_tensor_that_to_left_behind_is_named(shell):
    shell.ok("""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.offset = nn.Linear(4, 4), torch.ones(4)
    def forward(self, x):
        return self.head(x) + self.offset
net, xb = nn.Sequential(Net()).cuda(), torch.ones(3, 4).cuda()
""")
    report = notes(shell.fails("net(\n    xb,  # a batch\n)"))
    assert "net[0].offset is on the CPU, but xb is on cuda:0" in report
    assert "register_buffer()" in report
    shell.ok("net[0].offset = net[0].offset.cuda(); net(xb);")


@pytest.mark.needs("torch", "2.9")
def test_following_a_graph_runs_no_hook(shell, capsys):
    shell.ok("""
import torch.utils.checkpoint
unpacked = []
w = new(8, requires_grad=True)
with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: unpacked.append(1) or t):
    hooked = (w * 2).sin().sum()
kept = torch.utils.checkpoint.checkpoint(
    lambda t: unpacked.append(2) or t.sin().sum(), w * 2, use_reentrant=False
)
unpacked.clear()
""")
    shell.ok("%gpu memory")
    assert (
        "8.0 MiB  cuda:0  the autograd graph behind hooked  (at least)" in capsys.readouterr().out
    )
    assert shell.variables["unpacked"] == []


def test_a_small_tensor_in_a_large_block_is_named_and_nothing_is_promised(shell, small, capsys):
    shell.ok("big = new(300); del big; small = new(2)")
    report = notes(shell.fails("new(350)"))
    assert "free, but in one block with small (298.0 MiB)" in report and "releases" not in report
    shell.ok("del small\n%gpu free")
    shell.ok("x = new(350)")


# Each says that it is on the GPU, and has no memory there.
FAKES = """
from torch._subclasses.fake_tensor import FakeTensorMode
x = new(8)
with FakeTensorMode() as mode:
    fake, model = new(64), nn.Linear(64, 64, device="cuda")
    loss = model(fake.view(-1, 64)).exp().sum()
twin = mode.from_tensor(x)
"""
HOLLOW = """
class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs): return NotImplemented
hollow = torch.Tensor._make_subclass(
    Hollow, torch.empty(99, device="meta"), device_for_backend_keys=x.device
)
"""


def test_tensors_without_gpu_memory_are_no_holders(shell, small, capsys):
    shell.ok(FAKES + HOLLOW)
    shell.ok("%gpu memory")
    printed = capsys.readouterr().out
    assert "8.0 MiB  cuda:0  x\n" in printed
    assert not any(name in printed for name in ("fake", "model", "loss", "twin", "hollow"))
    assert "has 400.0 MiB: variables 8.0 MiB;" in notes(shell.fails("new(500)"))


def test_fake_tensors_are_not_lost_with_cuda(shell, machine):
    shell.ok(FAKES)
    machine.plant("elementwise", 700)
    shell.fails("%%device 0\nx.add_(1);")
    assert "Lost with it: x." in str(gm.last_error())


def test_what_is_promised_comes_back(shell, capsys):
    shell.ok("big = new(300); del big; small = new(2); a = new(400); del a")
    shell.ok("%gpu memory\n%gpu free")
    printed = capsys.readouterr().out
    assert "releases the 400.0 MiB" in printed and "400.0 MiB came back" in printed


@pytest.mark.parametrize(
    "status",
    ["CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"],
)
def test_a_library_that_cannot_start_on_a_full_gpu_is_out_of_memory(shell, small, status):
    failure = f"raise RuntimeError({status!r})"
    shell.ok("x = new(2)")
    assert "holders" not in notes(shell.fails(failure))
    shell.ok("hog = new(370)")
    assert "the largest holders: hog (370.0 MiB)" in notes(shell.fails(failure))


def test_a_model_is_split_and_its_optimizer_is_apart(shell, capsys):
    shell.ok("""
model = nn.Linear(2048, 1024, bias=False).cuda(); best = model
opt = torch.optim.Adam(model.parameters())
model(torch.empty(1, 2048, device="cuda")).sum().backward(); opt.step()
""")
    shell.ok("%gpu memory")
    printed = capsys.readouterr().out
    assert "16.0 MiB  cuda:0  the state of opt" in printed
    for part in ("parameters", "gradients"):
        assert f"8.0 MiB  cuda:0  the {part} of model, best" in printed


@HEADERS
def test_mixed_devices_are_told_by_variable(shell, header):
    shell.ok("net = nn.Linear(4, 2).cuda()\ndef step(net, xb):\n    return net(xb)")
    error = shell.fails(f"{header}step(net, torch.ones(3, 4, device='cpu'))")
    assert type(error) is RuntimeError
    assert "xb is on the CPU, but net.weight is on cuda:0" in notes(error)
    shell.ok(f"{header}step(net, torch.ones(3, 4, device='cpu').to('cuda'));")


@pytest.mark.unforked
def test_cuda_in_a_dataloader_worker_leads_to_spawn(child_env):
    with extension_loaded(child_env(), SETUP) as notebook:
        notebook.run(
            "%%writefile data.py\nimport torch\nclass Data:\n    def __len__(self): return 1\n"
            "    def __getitem__(self, i): return torch.empty(7, device='cuda').numel()"
        )
        started = notebook.run("import data\nx = new(1)").count
        cell = "list(torch.utils.data.DataLoader(data.Data(), num_workers=1{}))"
        shown = notebook.run(cell.format("")).traceback
        advice = 'multiprocessing_context="spawn"'
        assert f"CUDA started in In[{started}]" in shown and advice in shown
        assert notebook.run(cell.format(f", {advice}")).value == "[tensor([7])]"


@pytest.mark.parametrize(
    ("built", "words"),
    [
        ("sm_70 sm_80", "is sm_90, but this PyTorch is built for sm_70, sm_80"),
        ("sm_90", "LIST=9.0"),
    ],
)
def test_no_kernel_image_gets_the_gpus_architecture(shell, machine, monkeypatch, built, words):
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: built)
    shell.ok("x = new(1)")
    assert words in notes(
        shell.fails("raise RuntimeError('CUDA error: no kernel image is available')")
    )


@HEADERS
def test_an_extensions_refused_launch_is_not_charged_to_the_next_line(shell, machine, header):
    runtime = f"libcudart.so.{torch.version.cuda[:2]}"
    shell.ok(f"x = new(1)\nimport ctypes\nruntime = ctypes.CDLL({runtime!r})")
    shell.ok("assert runtime.cudaMemset(ctypes.c_void_p(16), 0, ctypes.c_size_t(8)) == 1")
    shell.fails(f"{header}y = x + 1")
    report = str(gm.last_error())
    assert "may be older" in report and "raised" not in report
    shell.ok(f"{header}y = x + 1")


def test_time_gives_the_peak_and_leaves_the_users_counter(shell, capsys):
    shell.ok("%%device 0 --time\nnew(64); x = new(8)")
    assert "GPU memory: +8.0 MiB; PyTorch's peak on cuda:0: 64.0 MiB" in capsys.readouterr().out
    shell.ok("%%device 0 --time\ny = new(8)")
    assert capsys.readouterr().out.endswith("GPU memory: +8.0 MiB\n")
    assert torch.cuda.max_memory_allocated() == 64 * MIB


@pytest.mark.parametrize(
    ("gather", "what", "advice"),
    [
        ("kept.append(new(20))", "kept, a list of 20 tensors in evaluate", "move each result"),
        (
            "kept = torch.cat([*kept, new(20)])[None]",
            "kept, a tensor of shape (1, ",
            "use a smaller",
        ),
    ],
)
def test_what_an_evaluation_gathers_is_named(shell, small, gather, what, advice):
    shell.ok(f"def evaluate():\n    kept = []\n    while True: {gather}")
    report = notes(shell.fails("evaluate()"))
    assert f"holders: {what}" in report and f"help: {advice}" in report, report


GATHERING = {
    "preds = []\nwhile True: preds.append(new(20))": ("preds, a list of 20", "move each result"),
    "net = nn.Module(); net.outputs = []\nwhile True: net.outputs.append(new(20))": (
        "net.outputs, a list of 20",
        "move each result",
    ),
    "def f(w, kept):\n  while True: kept.append(w.exp().sum())\n"
    "f(new(20, requires_grad=True), [])": (
        "the autograd graph behind kept in f",
        "torch.no_grad()",
    ),
    "torch.cat([new(20) for _ in range(99)])": ("arrays that the failed line", "in a list"),
    "def evaluation_loop(kept):\n  while True: kept.append(new(20))\nevaluation_loop([])": (
        "kept, a list of 20 tensors in evaluation_loop",
        "eval_accumulation_steps",
    ),
}


@pytest.mark.parametrize("cell", GATHERING, ids=[name for name, _ in GATHERING.values()])
@pytest.mark.needs("torch", "2.9")
def test_other_ways_of_gathering_are_named_with_advice_that_fits(shell, small, cell):
    holder, advice = GATHERING[cell]
    report = notes(shell.fails(cell))
    assert f"holders: {holder}" in report and advice in report, report


def test_a_huge_older_traceback_does_not_hide_the_new_ones_locals(shell, small):
    shell.fails(
        "def old():\n  many = [[[] for _ in range(500)] for _ in range(500)]\n  1 / 0\nold()"
    )
    report = notes(shell.fails("def f():\n  kept = []\n  while True: kept.append(new(20))\nf()"))
    assert "holders: kept, a list of 20 tensors in f " in report


def test_a_local_keeps_its_name_once_the_traceback_has_been_drawn(shell, small, capsys):
    shell.ipython.InteractiveTB.set_mode("Verbose")
    shell.fails("def f():\n  kept = []\n  while True: kept.append(new(20))\nf()")
    capsys.readouterr()
    shell.ok("%gpu memory")
    assert "kept, a list of 20 tensors in f" in capsys.readouterr().out


def test_a_request_beyond_the_whole_gpu_can_never_fit(shell, small):
    report = notes(shell.fails("x = new(10)\nnew(2048)"))
    assert "that can never fit in 400.0 MiB" in report and "delete" not in report


def test_a_model_that_a_trainer_holds_is_listed_once(shell, capsys):
    shell.ok(
        "import types\nnet = nn.Linear(1024, 1024).cuda()\n"
        "opt = torch.optim.SGD(net.parameters(), 0.1)\n"
        "t = types.SimpleNamespace(model=net, wrapped=[net], weights=[net.weight], opt=opt)\n"
        "%gpu memory"
    )
    rows = [
        row.split(maxsplit=3)[3] for row in capsys.readouterr().out.splitlines() if "  cu" in row
    ]
    assert [row for row in rows if not row.startswith(("free", "PyTorch"))] == [
        "the parameters of net"
    ]


@pytest.mark.gpus(2)
def test_a_split_model_is_called_so_with_the_tensors_that_met(shell):
    shell.ok(
        "import types\nnet = nn.Sequential(nn.Linear(4, 4).cuda(0), nn.Linear(4, 4).cuda(1))\n"
        "trainer = types.SimpleNamespace(model=net, train=lambda: net(torch.ones(2, 4).cuda()))"
    )
    report = notes(shell.fails("trainer.train()"))
    assert "net[1].weight is on cuda:1, but input is on cuda:0" in report
    assert "a Sequential, is split over cuda:0 and cuda:1" in report
    assert "inside Sequential.1 (Linear)" in report
    report = notes(shell.fails("nn.DataParallel(net, [0, 1])(torch.ones(2, 4).cuda())"))
    assert "a Sequential, is split" in report and "DataParallel needs the whole model" in report
