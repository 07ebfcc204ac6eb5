"""The account of PyTorch's memory: garbage, cuBLAS's workspace, and scripts."""

import re

import pytest
import torch

import gpumagic as gm
from children import run_python
from shells import Shell

SETUP = """\
import gc, torch
def new(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
class Model:
    def __init__(self): self.weights, self.callback = new(60), self.step
    def step(self): pass
def trial(): model = Model()
def two(first, second): a = new(first); b = new(second)
"""


@pytest.fixture
def shell(machine):
    machine.gpus[0].total = 100 << 20
    return Shell(SETUP)


def promised(text):
    return re.search(r"%gpu free releases the ([\d.]+ MiB)", text)[1]


@pytest.mark.parametrize("header", ["", "%%device 0\n"])
def test_garbage_is_named_and_its_advice_works(shell, header):
    shell.fails(f"{header}trial(); trial()")
    report = str(gm.last_error())
    assert "garbage that reference cycles kept alive (60.0 MiB)" in report
    assert "gc.collect()" in report and not re.search("smaller batch|the failed line", report)
    shell.ok(f"{header}trial(); gc.collect(); trial()")


@pytest.mark.parametrize(
    "cells",
    [
        ["two(60, 90)", "two(20, 90)"],
        ["two(60, 90)", "two(20, 90)", "two(30, 90)"],
        ["a = new(10); [new(20) for _ in range(9)]"],
    ],
)
def test_free_releases_what_was_promised(shell, capsys, cells):
    for cell in cells:
        shell.fails(cell)
        report = str(gm.last_error())
        capsys.readouterr()
        shell.ok("%gpu memory")
        table = capsys.readouterr().out
        assert "not traced" not in report + table
        assert ("the failed line" in report) == ("range" in cell)
        assert "%gpu free" not in report or promised(report) == promised(table)
    shell.ok("%gpu free")
    assert capsys.readouterr().out.startswith(f"{promised(table)} came back")


def test_cublas_workspace_is_distinguished_from_a_tensor_of_its_size(shell, capsys, monkeypatch):
    shell.ok("x = torch.empty(8, 8).cuda(); x @ x; del x")
    size = torch.cuda.memory_allocated()
    monkeypatch.setattr(re, "hidden", torch.empty(size, dtype=torch.uint8).cuda(), raising=False)
    shell.ok("%gpu memory")
    table = capsys.readouterr().out
    if size:  # from version 2.16, PyTorch keeps none
        assert f"{size / 2**20} MiB  cuda:0  cuBLAS's workspace" in table
        assert f"{size / 2**20} MiB  cuda:0  not traced" in table
    else:
        assert "workspace" not in table


def test_a_script_gets_the_account_too(machine, child_env):
    program = (
        "import gpumagic, testbed; gpumagic.watch(); testbed.machine.gpus[0].total = 100 << 20\n"
        f"{SETUP}saved = new(70)\nnew(50)"
    )
    report = run_python(program, child_env(), check=False).stderr
    assert (
        "70.0 MiB  saved" in report and "of 100.0 MiB are free" in report and "%gpu" not in report
    )


def test_a_gradient_of_a_workspaces_size_is_no_workspace(shell, capsys, monkeypatch):
    hidden = torch.ones(1 << 18, device="cuda", requires_grad=True)
    hidden.sin().sum().backward()
    monkeypatch.setattr(re, "hidden", hidden, raising=False)
    shell.ok("%gpu memory")
    assert "workspace" not in capsys.readouterr().out


@pytest.mark.gpus(2)
def test_the_gpu_that_pytorch_names_is_the_one_that_ran_out(shell):
    shell.ok("held = torch.empty(1 << 20, device='cuda:0')")
    shell.fails("torch.empty(1 << 40, device='cuda:1')")
    assert "on cuda:1, where" in str(gm.last_error())


def test_gradients_go_by_their_model_and_freeing_says_what_stays_in_a_block(shell, capsys):
    shell.ok(
        "net = torch.nn.Sequential(torch.nn.Linear(512, 512)).cuda()\n"
        "opt = torch.optim.SGD(net.parameters(), 0.1)\n"
        "for each in net.parameters(): each.grad = torch.empty_like(each)\n"
        "kept = torch.empty(2 << 20, dtype=torch.uint8, device='cuda')"
    )
    shell.ok("%gpu memory")
    assert "the gradients of net" in capsys.readouterr().out
    shell.fails("def f(): lost = kept.new_empty(4 << 20); 1 / 0\nf()")
    shell.ok("%gpu free")
    assert "4.0 MiB more can be reused, but shares a block" in capsys.readouterr().out
