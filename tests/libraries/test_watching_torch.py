"""PyTorch's operations that take indices, and Triton's kernels, are watched calls."""

import sys
import sysconfig
import types
import weakref

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional

import gpumagic as gm
from shells import Shell
from training import TRAIN

pytestmark = pytest.mark.gpus(1)

NO_COPIES = "get_ipython().run_line_magic('config', 'GPUMagic.keep_indices = False'); "


def ones(*shape):
    return torch.ones(shape, device="cuda")


def indices(*shape, value=0):
    return torch.full(shape, value, dtype=torch.long, device="cuda")


def marks(machine):
    return machine.calls["cuStreamWriteValue32"] + machine.calls["cuStreamWriteValue64"]


def test_a_bad_token_is_named_with_its_frames_and_its_step(computing, shell, surfacing):
    error = shell.fails(NO_COPIES + "loader[137][0][3, 5] = 100\ntrain(net, loader)")
    record = gm.last_error()
    assert isinstance(error, RuntimeError) and not isinstance(error, gm.Error)
    assert record.messages[1:5] == [
        "while running embedding, on a table of 100 rows (the 138th time this line ran)",
        "in forward, model.py, line 7: h = self.tok(ids)",
        "in train, In[2], line 4: logits = net(ids.to(net.tok.weight.device))",
        "queued by In[3], line 2: train(net, loader)",
    ]
    assert record.notes[-2].startswith("help: an index was outside the table")


def test_a_bad_label_is_explained_in_plain_words(computing, shell, surfacing):
    shell.fails(NO_COPIES + "loader[2][1][0] = 10\ntrain(net, loader)")
    record = gm.last_error()
    assert (
        record.messages[1] == "while running nll_loss, with 10 classes (the 3rd time this line ran)"
    )
    assert [(frame.function, frame.line) for frame in record.stack[:1]] == [("train", 5)]
    assert record.notes[-2].startswith("help: a label was negative, or not below")


def test_a_loop_inside_an_installed_package_keeps_its_frames(computing, shell, surfacing):
    file = f"{sysconfig.get_path('purelib')}/trainer/loops.py"
    package = sys.modules["trainer"] = types.ModuleType("trainer")
    exec(compile("import torch\n" + TRAIN, file, "exec"), vars(package))
    shell.fails("import trainer\nloader[1][0][0, 0] = 100\ntrainer.train(net, loader)")
    assert gm.last_error().messages[5:7] == [
        "in train, trainer/loops.py, line 5",
        "queued by In[3], line 3: trainer.train(net, loader)",
    ]


@pytest.mark.gpus(2)
def test_a_model_on_another_gpu_than_the_guards_names_its_own(computing, shell, surfacing):
    shell.fails("%%device 1 --stream s\nloader[0][0][0, 0] = 100\ntrain(net, loader)")
    record = gm.last_error()
    assert (record.device, record.stream) == (gm.Device("cuda:0"), "default")
    assert record.stack[0].function == "forward"


OPERATIONS = {
    "indexing": ("ones(9)[indices(4, value=9)]", "of shape (9,)"),
    "index_put": ("ones(9)[indices(4, value=9)] = ones(4)", "of shape (9,)"),
    "gather": ("ones(2, 9).gather(1, indices(2, 2, value=9))", "of size 9"),
    "scatter": ("functional.one_hot(indices(4, value=9), 9)", "of size 9"),
    "index_select": ("ones(9, 3).index_select(0, indices(2, value=9))", "size 9"),
    "embedding_bag": (
        "functional.embedding_bag(indices(2, 2, value=9), ones(9, 4))",
        "9 rows",
    ),
    "binary_cross_entropy": (
        "functional.binary_cross_entropy(2 * ones(4), ones(4))",
        "(4,)",
    ),
    "multinomial": ("torch.multinomial(-ones(9), 1)", "(9,)"),
}


@pytest.mark.parametrize("mode", ["contextlib.nullcontext", "torch.inference_mode"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_kind_of_operation_is_named_with_its_bounds(computing, name, mode):
    line, bounds = OPERATIONS[name]
    shell = Shell("import contextlib, torch")
    shell.variables.update(ones=ones, indices=indices, functional=functional)
    shell.fails(f"{NO_COPIES}pass\nwith {mode}():\n    {line}\ntorch.cuda.synchronize()")
    record = gm.last_error()
    assert (record.kernel, record.stack[0].text) == (name, line)
    assert record.messages[1].endswith(bounds)


def test_an_operation_between_two_watched_ones_is_charged_to_neither(shell, machine, surfacing):
    machine.plant("cublasLtMatmul", 700, at=2)
    shell.fails("train(net, loader)")
    record = gm.last_error()
    assert not record.stack and record.kernel is None
    assert "while running" not in str(record) and "after embedding" in str(record)


BACKWARD = """\
class Odd(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    @staticmethod
    def backward(ctx, gradient):
        fault_700[(1,)](gradient)
        return gradient
def step(x):
    Odd.apply(x).sum().backward()
"""


@triton.jit
def touch(x):
    tl.store(x, 1.0)


@triton.jit
def fault_700(x):
    tl.store(x + (1 << 40), 1.0)


@pytest.fixture
def kernels():
    shell = Shell("import torch, triton\nx = torch.ones(4, device='cuda', requires_grad=True)")
    shell.variables.update(touch=touch, fault_700=fault_700)
    shell.ok("touch[(1,)](x); fault_700.warmup(x, grid=(1,))._init_handles()")
    return shell


def test_a_launch_in_a_custom_backward_has_the_stack_that_waits_for_it(kernels, surfacing):
    kernels.ok(BACKWARD)
    kernels.fails("step(x)\ntorch.cuda.synchronize()")
    record = gm.last_error()
    assert [frame.function for frame in record.stack] == ["backward", "step", "<module>"]
    assert (record.kernel, record.cell, record.lines) == ("fault_700", 4, (1, 1))


def test_the_second_of_three_triton_launches_is_named_on_its_stream(kernels, surfacing):
    kernels.ok("def step():\n  touch[(1,)](x)\n  fault_700[(1,)](x)\n  touch[(1,)](x)")
    kernels.fails("side = torch.cuda.Stream()\nwith side: step()\nside.synchronize()")
    record = gm.last_error()
    assert (record.kernel, record.stream, record.code) == ("fault_700", "side", 700)
    assert [(frame.function, frame.line) for frame in record.stack] == [
        ("step", 3),
        ("<module>", 2),
    ]


def test_tritons_benchmark_is_not_slowed_by_marks(kernels, machine):
    before = marks(machine), len(machine.launches)
    kernels.ok("triton.testing.do_bench(lambda: touch[(1,)](x), warmup=1, rep=20)")
    assert marks(machine) - before[0] <= 4 < len(machine.launches) - before[1]


def compiled_graphs():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    def falls_back(table, ids):
        rows = functional.embedding(ids, table)
        torch._dynamo.graph_break()
        return rows[ids.flatten()[ids.flatten().tolist()]].sum()

    torch._dynamo.reset()
    torch.compile(falls_back, backend=backend)(ones(9, 4), torch.zeros(2, dtype=torch.long).cuda())
    return graphs


def test_compiled_graphs_are_as_without_it():
    plain = compiled_graphs()
    gm.watch()
    assert compiled_graphs() == plain and len(plain) > 1


def test_a_captured_graph_holds_only_the_users_work(machine):
    table, ids = ones(9, 32), indices(64)
    gm.watch()
    functional.embedding(ids, table)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        functional.embedding(ids, table)
    graph.replay()
    torch.cuda.synchronize()
    assert {work.kind for work in machine.captured} == {"kernel"}


def test_forked_workers_index_as_ever():
    gm.watch()
    ones(3)[indices(1)]
    data = torch.utils.data.TensorDataset(torch.arange(8))
    batches = torch.utils.data.BatchSampler(range(8), 4, False)
    loader = torch.utils.data.DataLoader(
        data, None, sampler=batches, num_workers=2, multiprocessing_context="fork"
    )
    assert [batch.tolist() for (batch,) in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def everyday_results():
    torch.manual_seed(0)
    net, ids, seen = nn.Embedding(9, 3), torch.tensor([[1, 2], [3, 8]]), []

    class Records(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x = net(ids).flatten(0, 1)
    x[ids[0]] = x[-1].clone().gather(0, ids[0, :1])
    x = x.scatter(1, ids[:1], 2.0).index_add(0, ids[0], x[:2], alpha=2)
    functional.cross_entropy(x, torch.tensor([0, 1, 2, -100])).backward()
    with Records():
        ones(9).gather(0, indices(2))
    with pytest.raises(IndexError) as refused:
        net(ids + 1)
    mapped = torch.vmap(lambda row: row[ids[0]])(x)
    return x.tolist(), net.weight.grad.tolist(), mapped.tolist(), seen, str(refused.value)


def test_results_errors_and_modes_are_as_without_it(machine):
    plain = everyday_results()
    gm.watch()
    assert everyday_results() == plain and marks(machine)


def test_no_tensor_is_kept_alive():
    gm.watch()
    table = ones(9, 4)
    functional.embedding(indices(2), table)
    kept = weakref.ref(table)
    del table
    assert kept() is None


def test_unloading_puts_tritons_launch_back():
    run, shell = triton.runtime.JITFunction.run, Shell()
    assert triton.runtime.JITFunction.run is not run
    shell.ok("%unload_ext gpumagic")
    assert triton.runtime.JITFunction.run is run


def test_a_version_that_lacks_the_seam_goes_unwatched_with_one_notice(monkeypatch, capsys):
    monkeypatch.delattr(torch._C, "_dispatch_has_kernel_for_dispatch_key")
    gm.watch()
    assert ones(9)[indices(2)].shape == (2,)
    assert "".join(capsys.readouterr()).count("PyTorch cannot be watched") == 1
