"""PyTorch's everyday errors get a short screen, whose advice works when it is followed."""

import re

import pytest

import gpumagic as gm
from shells import Shell

pytestmark = pytest.mark.gpus(1)
SETUP = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc, self.num_labels = nn.Linear(8, 8), nn.Linear(8, 3), 3
    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.fc(self.body(x)).view(-1, 3), labels.view(-1))
model = Net().cuda()
batch = {"x": torch.ones(4, 8).cuda(), "labels": torch.tensor([0, 1, 2, 2]).cuda()}
"""


@pytest.fixture
def shell(machine, capsys):
    return Shell(SETUP)


def screen_of(shell, capsys, cell):
    capsys.readouterr()
    shell.fails(cell)
    shown = capsys.readouterr().out.strip()
    assert len(shown.splitlines()) <= 25, shown
    return shown


MISPLACED = {
    "an entry": ('batch["labels"] = batch["labels"].cpu()', 'batch["labels"]', r"returns: (.*)\."),
    "a whole batch": (
        "batch = {k: v.cpu() for k, v in batch.items()}",
        'batch["x"]',
        r"entry: (.*)\.",
    ),
    "a new layer": ("model.fc = nn.Linear(8, 3)", "model.fc.weight", r"call (\S+) again"),
    "a whole model": ("model = Net()", "model.body.weight", r"call (\S+) first"),
}


@pytest.mark.parametrize("call", ["model(**batch)", 'model(batch["x"], labels=batch["labels"])'])
@pytest.mark.parametrize("case", MISPLACED)
def test_the_tensor_on_the_cpu_is_named_and_the_advice_moves_it(shell, capsys, case, call):
    mistake, name, advice = MISPLACED[case]
    shell.ok(f"{mistake}\ndef step(model, batch):\n    return {call}")
    cell = call if call.endswith("**batch)") else "step(model, batch)"
    shown = screen_of(shell, capsys, cell)
    assert shown.startswith(f"RuntimeError: {name} is on the CPU, but ")
    shell.ok(f"{re.search(advice, shown)[1]}\n{cell}")


def test_a_bad_label_names_the_models_classes_and_keeps_its_batch(shell, capsys):
    shell.ok('%gpu check on\nbatch["labels"] = torch.tensor([0, 7, 5, 2]).cuda()')
    shown = screen_of(shell, capsys, "model(**batch)")
    assert "built with 3 classes (num_labels=3)" in shown and "num_labels=8" in shown
    assert gm.last_error().indices.tolist() == [0, 7, 5, 2]


@pytest.mark.needs("torch", "2.9")
def test_activations_lead_to_a_smaller_batch(shell, machine, capsys):
    machine.gpus[0].total = 200 << 20
    shell.ok("deep = nn.Sequential(*[nn.GELU() for _ in range(30)])")
    shown = screen_of(shell, capsys, "deep(torch.empty(8192, 256).cuda().requires_grad_())")
    assert re.match(r"OutOfMemoryError: cannot allocate .* on cuda:0, where .* are free", shown)
    assert re.search(r"MiB  (.*)", shown)[1] == "the activations of the forward pass"
    assert re.search("help: (.*)", shown)[1].startswith(
        "use a smaller batch, gradient checkpointing"
    )


@pytest.mark.parametrize(("workers", "advice"), [(0, "num_workers"), (1, "profiler")])
def test_time_gives_a_next_step_when_the_gpu_has_waited(shell, capsys, workers, advice):
    shell.ok(
        "%%device 0 --time\nimport time\n"
        f"for x in torch.utils.data.DataLoader([1], num_workers={workers}):\n    time.sleep(0.3)"
    )
    said = capsys.readouterr().out
    assert "the GPU waited for the CPU" in said and advice in said.partition("help:")[2]


ADVICE = {
    "x = (torch.ones(8),)\nbatch['x'] + x[0]": 'where it is used: x[0].to("cuda")',
    "p = nn.Parameter(torch.ones(8))\nbatch['x'] * p": 'make p with device="cuda"',
    "b = dict(x=torch.ones(8), y=torch.ones(8), z='a')\nbatch['x'] + b['x']": 'b["x"] = b["x"].to',
    "batch['x'] + torch.ones(8)": "move one to the other's device",
    "%%device 1\nx = torch.ones(8)\nbatch['x'] + x": 'x = x.to("cuda:0")',
}


@pytest.mark.parametrize("cell", ADVICE)
def test_the_advice_fits_what_holds_the_tensor(computing, shell, capsys, cell):
    assert ADVICE[cell] in screen_of(shell, capsys, cell)
