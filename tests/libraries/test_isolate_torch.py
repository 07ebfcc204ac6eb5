"""--isolate with PyTorch."""

import pytest

from notebook import extension_loaded

pytestmark = [pytest.mark.unforked, pytest.mark.gpus(2)]


@pytest.fixture(scope="module")
def notebook(child_env):
    with extension_loaded(child_env(), "import torch, numpy as np\n%device 1") as notebook:
        yield notebook


def ok(notebook, cell):
    result = notebook.run(cell)
    assert result.ok, result.text


def test_a_training_step_updates_the_parameters_in_place(notebook):
    ok(
        notebook,
        "model = torch.nn.Linear(2, 1, bias=False); weight = model.weight\n"
        "torch.nn.init.ones_(weight)\nsgd = torch.optim.SGD(model.parameters(), lr=0.25)",
    )
    ok(
        notebook,
        "%%device cpu --isolate\nloss = model(torch.ones(2)).sum(); loss.backward(); sgd.step()",
    )
    assert notebook.eval("weight.tolist(), weight.grad.tolist()") == ([[0.75, 0.75]], [[1, 1]])
    assert notebook.eval("model.weight is weight is sgd.param_groups[0]['params'][0]")
    assert notebook.eval("loss.item(), weight.requires_grad") == (2, True)


def test_memory_shared_between_libraries_stays_shared(notebook):
    ok(notebook, "host = np.zeros(4, 'f'); tail = torch.from_numpy(host)[2:]")
    ok(
        notebook,
        "%%device cpu --isolate\ntail += 1\nseen = host.tolist()\n"
        "head = torch.from_numpy(host)[:1]",
    )
    ok(notebook, "head += 5")
    assert notebook.eval("seen, host.tolist()") == ([0, 0, 1, 1], [5, 0, 1, 1])


def test_cuda_tensors_travel_and_keep_their_device(notebook):
    ok(notebook, "t = torch.arange(4.0).cuda(); part = t[2:]")
    ok(notebook, "%%device 1 --isolate\nt.copy_(torch.ones(4))\nnew = torch.arange(2).cuda()")
    assert notebook.eval("part.cpu().tolist(), new.cpu().tolist()") == ([1, 1], [0, 1])
    assert notebook.eval("str(new.device)") == "cuda:1"


def test_a_tensor_with_a_graph_and_a_generator_can_be_inputs(notebook):
    ok(notebook, "h = torch.ones(2, requires_grad=True) * 2; g = torch.Generator().manual_seed(0)")
    ok(notebook, "%%device cpu --isolate\nv = h.sum().item(); r = torch.rand(1, generator=g)")
    assert notebook.eval("v, r.item() != torch.rand(1, generator=g).item()") == (4, True)
