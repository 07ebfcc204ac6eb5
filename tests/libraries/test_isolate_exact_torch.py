"""Models, optimizers and PyTorch's global state after an isolated cell, against a plain one."""

import os

import pytest
import torch

import programs
from shells import Shell

MODELS = """\
import torch
torch.manual_seed(0); torch.set_default_dtype(torch.float32)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.Linear(2, 1))
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
w, log, noise = model[0].weight, [], None
row, schedule = w.detach()[0], torch.optim.lr_scheduler.StepLR(opt, 1)
def train():
    opt.zero_grad(); model(torch.randn(3, 2).to(w.dtype)).sum().backward(); opt.step()
train()
"""
ON_MODELS = [
    *("train()", "train(); train()", "model.double(); opt.state.clear()", "model.eval()"),
    *("w.register_hook(lambda g: log.append(1) or g * 2)", "row += 1", "row = w.detach()[1]"),
    *("opt.register_step_post_hook(lambda *_: log.append(2))", "schedule.step()"),
    *("noise = torch.rand(2)", "torch.manual_seed({n})", "model[2].requires_grad_({n} > 0)"),
    *("torch.set_default_dtype(torch.float64)", "log.append({any})"),
]


@pytest.mark.stress
def test_random_programs_leave_the_same_models(size):
    shell, names = Shell(), ["model", "opt", "w", "log", "noise", "row"]
    for seed in range(size(60, 600)):
        programs.compare(shell, MODELS, ON_MODELS, names, seed)


def test_a_write_to_a_read_only_map_is_refused_and_the_kernel_lives(tmp_path):
    (tmp_path / "data").write_bytes(bytes(8))
    shell = Shell("import numpy as np, torch")
    shell.ok(f"t = torch.from_numpy(np.memmap({str(tmp_path / 'data')!r}, mode='r'))")
    assert "wrote to t, whose memory is read-only" in str(
        shell.fails("%%device cpu --isolate\nt += 1")
    )


ISOLATED = "%%device cpu --isolate\n"


def test_a_hook_that_is_added_replaces_no_older_one():
    shell = Shell("import torch; m = torch.nn.Identity(); log = []")
    hook = "m.register_forward_hook(lambda *_: log.append({}));"
    for header, number in [("", 1), (ISOLATED, 2), ("", 3)]:
        shell.ok(header + hook.format(number))
    assert shell.ok("m(0); log") == [1, 2, 3]


@pytest.mark.parametrize("headers", [("", ISOLATED, ""), ("", "", ISOLATED), (ISOLATED, "", "")])
def test_a_scheduler_has_nothing_to_warn_of(headers, capsys, recwarn):
    shell = Shell("import torch; opt = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)")
    cells = ["s = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)", "opt.step()", "s.step()"]
    for header, cell in zip(headers, cells, strict=True):
        shell.ok(header + cell)
    assert shell.ok("opt.param_groups[0]['lr']") == 0.5
    assert not capsys.readouterr().err and not [w for w in recwarn if "step" in str(w.message)]


def test_a_write_in_place_invalidates_an_older_graph():
    shell = Shell(
        "import torch; x = torch.ones(2); y = (torch.ones(2, requires_grad=True) * x).sum()"
    )
    shell.ok(ISOLATED + "x.add_(1);")
    assert "modified by an inplace operation" in str(shell.fails("y.backward()"))


def test_lost_shared_memory_is_named(capsys):
    Shell("import torch").ok(ISOLATED + "t = torch.ones(2).share_memory_()")
    assert "t came back without its shared memory" in capsys.readouterr().err


def test_a_lost_graph_is_named(capsys):
    shell = Shell("import torch; w = torch.ones(2, requires_grad=True)")
    shell.ok("%%device cpu --isolate\nloss = w.sum()")
    assert "loss came back without an autograd graph" in capsys.readouterr().err


@pytest.mark.gpus(1)
def test_cudas_generator_travels_both_ways(child_env):
    os.environ.update(child_env())
    shell = Shell("import torch; torch.cuda.init(); torch.cuda.manual_seed(5)")
    shell.ok("%%device 0 --isolate\nseen = torch.cuda.initial_seed(); torch.cuda.manual_seed(6)")
    assert (shell.variables["seen"], torch.cuda.initial_seed()) == (5, 6)
