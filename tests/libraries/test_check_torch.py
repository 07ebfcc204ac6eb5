"""Under --check, a bad index is an IndexError at the user's line, and CUDA survives."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gpumagic as gm
from gpumagic.libraries.torch import tensors
from notebook import Notebook
from shells import Shell

pytestmark = pytest.mark.gpus(1)

NET = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok = nn.Embedding(100, 8)
    def forward(self, ids):
        return self.tok(ids)
net, ids = Net().cuda(), torch.randint(100, (32, 64))
ids[3, 17] = ids[9, 0] = 100
"""


def gpu(values):
    """By a copy, since PyTorch's kernels compute nothing on the simulator."""
    return torch.as_tensor(values).cuda()


def ones(*shape):
    return gpu(torch.ones(shape))


@pytest.fixture
def looks(monkeypatch):
    """The kinds of value that each check looked at."""
    seen, look = [], tensors.first_violation
    monkeypatch.setattr(
        tensors, "first_violation", lambda found: seen.append(found[0].kind) or look(found)
    )
    return seen


@pytest.mark.unforked
def test_a_bad_token_is_an_ordinary_exception_and_the_next_cell_works(child_env):
    with Notebook(child_env()) as notebook:
        notebook.run(f"%load_ext gpumagic\n{NET}\n%device 0 --check")
        result = notebook.run("net(ids.cuda())")
        assert result.text.strip().splitlines() == [
            "BoundsError: index 100 is outside the 100 rows of Net.tok (Embedding)",
            "  at position (3, 17) of the indices, whose shape is (32, 64); "
            "2 values are out of range",
            "",
            "  In[1], line 9, in forward",
            "        8      def forward(self, ids):",
            "  --->  9          return self.tok(ids)",
            "  raised by In[2], line 1:  net(ids.cuda())",
            "",
            "help: valid indices are 0 to 99. If the tokenizer has grown, or is another model's, "
            "resize the embedding.",
            "note: nothing was launched, and CUDA is still usable.",
        ]
        whole = notebook.run("%tb").text
        assert "_call_impl" in whole and "gpumagic/" not in whole
        assert "100" in notebook.run("%debug", answers=["p input[3, 17].item()", "q"]).text
        assert notebook.run("net(ids.clamp(max=99).cuda()).shape").ok


MISTAKES = {
    "functional.cross_entropy(ones(3, 3), gpu([1, 3, 2]))": "These seem to start at 1",
    "nn.CrossEntropyLoss()(ones(1, 3, 1, 2), gpu([[[0, 255]]]))": "pass ignore_index=255",
    "functional.cross_entropy(ones(2, 3), gpu([0, 7]))": "label 7 is outside the 3 classes",
    "nn.BCELoss()(gpu([0.5, -2.5]), ones(2))": "Give logits to BCEWithLogitsLoss",
    "nn.BCELoss()(ones(2), gpu([0.0, 255.0]))": "target 255 of binary_cross_entropy",
    "nn.Embedding(4, 2).cuda()(gpu(range(6)))": "longer than the position table: cut it by 2",
    "nn.Embedding(4, 2).cuda()(gpu([3, 4]))": "valid indices are 0 to 3",
    "functional.cross_entropy(ones(1, 5), gpu([5]))": "valid labels are 0 to 4",
    "functional.cross_entropy(ones(1, 5), gpu([-100]), ignore_index=0)": "ignore_index=-100",
    "functional.cross_entropy(ones(2, 3, 2), gpu([[0, 0], [0, 9]]))": "(1, 1) of the labels",
    "functional.cross_entropy(ones(1, 3, 2), gpu([[0, 9]]))": "must be in dimension 1",
    "functional.embedding(gpu([0, -100]), ones(4, 2))": "If -100 marks padding",
    "torch.multinomial(gpu([0.5, float('nan')]), 1)": "it is NaN",
    "torch.multinomial(gpu([[1.0, 0], [0, 0]]), 1)": "at position 1 of the rows",
    "functional.one_hot(gpu([0, 4]), 3)": "class 4 is outside the 3 classes of a one-hot",
    "ones(2, 3)[gpu([0]), gpu([-4])]": "index -4 is outside dimension 1, of size 3, in indexing",
    "ones(3)[torch.tensor([3, 0])]": "valid indices are -3 to 2",
    "ones(3).gather(0, gpu([0, 9, 1, 9, 3, 9])[::2])": "at position 2 of the indices",
    "functional.embedding_bag(gpu([0, 1]), ones(3, 2), gpu([0, 2, 1]))": "a bag has the length -1",
    "ones(3).masked_scatter_(gpu([True] * 3), ones(2))": "selects 3 elements, but the source has",
    "torch.gather(ones(3), 0, gpu([3]), out=ones(1))": "in gather",
    "torch.vmap(lambda i: ones(3)[i])(gpu([[0], [3]]))": "index 3",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_each_mistake_is_named_with_its_fix(line):
    with pytest.raises(gm.BoundsError) as refused, gm.device(0, check=True):
        eval(line, {**globals(), "nn": torch.nn})
    assert MISTAKES[line] in str(refused.value), str(refused.value)
    assert isinstance(refused.value, IndexError) and not gm.last_error().sticky
    assert str(pickle.loads(pickle.dumps(refused.value))) == str(refused.value)


def test_a_sparse_tensor_may_be_selected_from_its_end():
    sparse = gpu(torch.eye(3).to_sparse())
    with gm.device(0, check=True):
        assert sparse.index_select(0, gpu([-1])).shape == (1, 3)


def test_nested_indices_may_be_embedded():
    ids = gpu(torch.nested.nested_tensor([torch.tensor([0, 1]), torch.tensor([3])]))
    with gm.device(0, check=True):
        assert functional.embedding(ids, ones(4, 2)).is_nested


def test_the_dense_values_inside_a_jagged_tensor_are_checked():
    ids = gpu(torch.nested.nested_tensor([[0, 1], [4]], layout=torch.jagged))
    with pytest.raises(gm.BoundsError, match="index 4"), gm.device(0, check=True):
        functional.embedding(ids, ones(4, 2))


if hasattr(torch.jit, "script"):  # PyTorch 2.16 has dropped it

    def test_torchscript_wraps_the_error_but_keeps_its_words():
        scripted = torch.jit.script(torch.nn.Embedding(4, 2).cuda())
        with pytest.raises(RuntimeError, match="5 is outside the 4 rows"), gm.device(0, check=True):
            scripted(gpu([5]))


def test_a_thread_that_has_no_context_yet_is_checked_like_any_other():
    x, good, bad = ones(3), gpu([2]), gpu([3])
    gm.watch(check=True)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        assert first.submit(lambda: x[good]).result().shape == (1,)
        assert isinstance(second.submit(lambda: x[bad]).exception(), gm.BoundsError)


def test_nothing_is_launched_and_a_good_call_waits_once(machine):
    x, good, bad = ones(3, 3), gpu([0, 2]), gpu([0, 3])
    gm.watch(check=True)
    with pytest.raises(IndexError):
        x[good, bad]
    assert not machine.launches
    machine.calls.clear()
    x[good, good]
    waits = [count for name, count in machine.calls.items() if "Synchronize" in name]
    assert waits == [1] and len(machine.launches) == 1


def test_a_large_index_is_reduced_on_the_gpu(machine):
    x, many = ones(3), gpu(torch.zeros(tensors.MOST_COPIED + 1).long())
    gm.watch(check=True)
    x[many]
    assert "reduce" in machine.launches[0].name.lower()


@pytest.mark.parametrize("again", [False, True])
def test_each_operation_is_checked_once_and_not_in_backward(looks, again):
    table, ids = ones(4, 3).requires_grad_(), gpu([0, 2])

    def forward(table):
        return functional.embedding(ids, table).gather(0, gpu([[1]]))[gpu([0])].sin()

    gm.watch(check=True)
    loss = checkpoint(forward, table, use_reentrant=False) if again else forward(table)
    loss.sum().backward()
    assert looks == ["row", "index", "index"]


def test_it_stands_back_during_a_capture(looks):
    x, index = ones(3), gpu([0])
    gm.watch(check=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x[index]
    graph.replay()
    assert not looks


def refused_on_a_thread():
    errors = []

    def work():
        try:
            ones(3)[gpu([3])]
        except IndexError as error:
            errors.append(error)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    return bool(errors)


def test_it_holds_in_every_thread_while_it_is_on(machine):
    shell = Shell()
    shell.variables["refused"] = refused_on_a_thread
    assert shell.ok("%%device 0 --check\nrefused()") and not shell.ok("refused()")
    shell.ok("%device 0 --check")
    assert refused_on_a_thread() and not shell.ok("%%device 0\nrefused()")
    assert shell.ok("refused()")
    shell.ok("%device off\n%config GPUMagic.check = True")
    assert shell.ok("%%device 0\nrefused()") and refused_on_a_thread()
    shell.ok("%unload_ext gpumagic")
    assert not refused_on_a_thread()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_a_checks_wait_is_not_taken_for_the_programs_own():
    table, good, bad = ones(4, 2), gpu([3]), gpu([4])
    torch.cuda.set_sync_debug_mode("error")
    with gm.device(0, check=True):
        functional.embedding(good, table)
        with pytest.raises(gm.BoundsError):
            functional.embedding(bad, table)
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            good.cpu()
