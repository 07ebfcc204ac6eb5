"""Faults in work that is not watched: where they lie, and how --step finds them."""

import sys

import pytest
import torch

import gpumagic as gm

pytestmark = pytest.mark.gpus(1)
HEADERS = pytest.mark.parametrize("header", ["", "%%device 0\n"])
STEP = "%%device 0 --step\n"
EXTENSION = """\
import ctypes
runtime, x = ctypes.CDLL(f"libcudart.so.{torch.version.cuda[:2]}"), torch.ones(4).cuda()
def refused():
    assert runtime.cudaMemset(ctypes.c_void_p(16), 0, ctypes.c_size_t(8)) == 1
"""


@HEADERS
def test_it_lies_between_two_watched_calls(shell, plant, header):
    plant("reduce_kernel", 700, at=1)
    shell.ok("def f(x, i):\n    y = x[i]\n    y.sum()\n    return y.gather(0, i).cpu()")
    shell.ok("import sample_kernels\nx, i = torch.ones(4).cuda(), torch.tensor([0, 1]).cuda()")
    shell.fails(f"{header}sample_kernels.spin(300)((1,), (1,), ())\nf(x, i)")
    text = str(gm.last_error())
    assert gm.last_error().messages[1:3] == [
        "after indexing, in f, In[3], line 2: y = x[i]",
        "before gather, in f, In[3], line 4: return y.gather(0, i).cpu()",
    ]
    assert "--step waits after each PyTorch operation" in text
    assert not any(word in text for word in ("earlier cell", "--isolate", "compiled"))


def test_the_report_mentions_no_library_that_is_not_in_use(shell, plant):
    plant("nll_loss_backward", 700, at=1)
    shell.fails("train(net, loader)")
    assert "a backward pass, another PyTorch operation" in str(gm.last_error())
    assert ("CuPy" in str(gm.last_error())) == ("cupy" in sys.modules)


def test_an_earlier_cell_is_a_suspect_if_no_mark_rules_it_out(shell, plant):
    plant("reduce_kernel", 700, at=1)
    shell.ok("y = net(loader[0][0].cuda())")
    shell.fails("y.cpu()")
    assert "an earlier cell may have queued it" in str(gm.last_error())


def test_step_names_an_ordinary_operation_and_its_line(shell, plant, surfacing):
    plant("reduce_kernel", 700, at=1)
    shell.fails(f"{STEP}train(net, loader)")
    assert gm.last_error().messages[1:3] == [
        "while running mean",
        "in forward, model.py, line 8: return self.head(h.mean(1))",
    ]


def test_step_names_the_forward_line_of_a_backward_pass(shell, plant, surfacing):
    plant("nll_loss_backward", 700, at=2)
    shell.fails(f"{STEP}train(net, loader)")
    record = gm.last_error()
    assert record.kernel == "nll_loss_backward" and "backward pass of this line" in str(record)
    assert [(each.function, each.line) for each in record.stack[:2]] == [("train", 5), ("train", 6)]


@pytest.mark.parametrize(
    ("body", "kernel", "name"),
    [
        ("with torch.inference_mode(): w.to(torch.half)", "copy_kernel", "to"),
        ("w.as_subclass(type('S', (torch.Tensor,), {})).sum()", "reduce_kernel", "sum"),
        ("a = w[:, 1]\n    b = x + 1\n    a.backward(x[:2])", "copy_kernel", "select_backward"),
    ],
)
def test_step_misses_no_view_or_subclass(shell, plant, body, kernel, name):
    shell.ok("w, x = torch.ones(2, 4).cuda().requires_grad_(), torch.ones(4).cuda()")
    shell.ok(f"def f():\n    {body}")
    plant(kernel, 700, at=1)
    shell.fails(f"{STEP}f()")
    assert (gm.last_error().kernel, gm.last_error().stack[0].line) == (name, 2)


def test_a_mode_that_the_cell_leaves_open_is_the_one_that_stays(shell):
    shell.ok("from torch.utils import _python_dispatch as modes")
    shell.ok(f"{STEP}own = modes.BaseTorchDispatchMode().__enter__()")
    assert shell.ok("modes._get_current_dispatch_mode_stack() == [own]")


def test_step_names_a_custom_operation(shell, plant):
    shell.ok(
        "@torch.library.custom_op('mine::total', mutates_args=())\n"
        "def total(x: torch.Tensor) -> torch.Tensor: return x.sum()\n"
        "def f(x): return total(x + 1)"
    )
    plant("reduce_kernel", 700, at=1)
    shell.fails(f"{STEP}f(torch.ones(4).cuda())")
    assert (gm.last_error().kernel, gm.last_error().stack[0].function) == ("mine::total", "f")


def test_step_does_not_charge_an_extensions_fault_to_the_next_operation(shell, plant):
    shell.ok(
        "def extension(x):\n    with torch._C._DisableTorchDispatch(): x.sum()\n"
        "def f(x):\n    y = x + 1\n    extension(y)\n    return y * 2"
    )
    plant("reduce_kernel", 700, at=1)
    shell.fails(f"{STEP}f(torch.ones(4).cuda())")
    assert gm.last_error().messages[1:3] == [
        "after add, in f, In[3], line 4: y = x + 1",
        "before mul, in f, In[3], line 6: return y * 2",
    ]


def test_only_step_has_the_mode_and_the_check_still_works_under_it(shell):
    modes = "torch._C._len_torch_dispatch_stack()"
    assert [shell.ok(each + modes) for each in (STEP, "%%device 0 --trace\n", "")] == [1, 0, 0]
    error = shell.fails("%%device 0 --step --check\nnet(torch.tensor([[100]]).cuda())")
    assert isinstance(error, gm.BoundsError) and not shell.ok(modes)


def test_a_graph_is_captured_under_step(shell, machine):
    shell.ok("x, graph = torch.ones(4).cuda(), torch.cuda.CUDAGraph()")
    shell.ok(f"{STEP}with torch.cuda.graph(graph): y = x + 1")
    assert machine.captured


@pytest.mark.needs("torch", "2.9")
def test_compiled_code_stays_compiled_and_its_fault_says_how_not_to(shell, plant):
    shell.ok(
        "runs = []\n"
        "def backend(graph, inputs):\n"
        "    def run(*args):\n"
        "        runs.append(1)\n"
        "        with torch._C._DisableTorchDispatch(): return graph(*args)\n"
        "    return run\n"
        "f, x = torch.compile(lambda x: x.sum(), backend=backend), torch.ones(4).cuda()"
    )
    assert shell.ok(f"{STEP}f(x), f(x)\nlen(runs)") == 2
    plant("reduce_kernel", 700, at=1)
    shell.fails(f"{STEP}f(x) + 1")
    assert 'set_stance("force_eager")' in str(gm.last_error())


def test_an_extensions_refused_launch_gets_a_notice_and_stays(shell, machine, capsys):
    shell.ok(EXTENSION)
    shell.ok("%%device 0\nx + 1")
    assert not capsys.readouterr().err
    shell.ok("%%device 0\nrefused()")
    assert "a C++ extension's launch was refused" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="invalid"):
        shell.variables["x"] + torch.tensor(1)


def test_under_check_it_is_a_launch_error_of_its_own_cell(shell, machine, capsys):
    shell.ok(EXTENSION)
    error = shell.fails("%%device 0 --check\nrefused()")
    assert isinstance(error, gm.LaunchError) and not error.sticky
    shell.ok("%%device 0 --check\npass")
    assert "before this cell" in capsys.readouterr().err


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("kernel", "line"), [("tanh_backward", 4), ("cos_kernel", 3)])
def test_step_names_the_forward_line_under_a_checkpoint(shell, plant, reentrant, kernel, line):
    shell.ok(
        "from torch.utils.checkpoint import checkpoint\n"
        "def block(x):\n    a = x.sin()\n    return a.tanh()\n"
        "x = torch.ones(4).cuda().requires_grad_()"
    )
    plant(kernel, 700)
    shell.fails(
        f"{STEP}y = x.exp()\ny = y.neg()\ny = y.abs()\n"
        f"checkpoint(block, y, use_reentrant={reentrant}).sum().backward()"
    )
    blamed = gm.last_error().stack[0]
    assert (blamed.function, blamed.line) == ("block", line)


def test_step_names_the_forward_line_of_a_foreach_operation(shell, plant):
    shell.ok("x = torch.ones(4).cuda().requires_grad_()")
    plant("tanh_backward", 700)
    shell.fails(f"{STEP}y = [x.cos()]\ntorch._foreach_tanh_(y)\ny[0].sum().backward()")
    assert gm.last_error().stack[0].text == "torch._foreach_tanh_(y)"
