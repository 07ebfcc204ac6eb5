"""The rules of --check against PyTorch's CPU kernels, on seeded inputs, good and bad."""

import contextlib
import random

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import gpumagic as gm
from gpumagic.libraries.hook_points import Operands
from gpumagic.libraries.torch import tensors
from gpumagic.libraries.torch.index_rules import RULES
from gpumagic.libraries.torch.operations import OPERATIONS


class Judge(TorchDispatchMode):
    """Gives each operation's arguments to its rule, and then to the CPU's kernel."""

    refused = False
    met = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function._schema.name.removeprefix("aten::")
        name = {"index_put_": "_index_put_impl_", "index_fill": "index_fill_"}.get(name, name)
        if name in RULES:
            names = [each.name for each in function._schema.arguments]
            operands = Operands(name, name, dict(zip(names, args, strict=False), **(kwargs or {})))
            self.met += 1
            self.refused |= tensors.first_violation(tensors.ranges_of(operands)) is not None
        return function(*args, **(kwargs or {}))


class Inputs:
    def __init__(self, seed):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.n = self.random.randint(2, 6)

    def laid_out(self, tensor):
        """The same values in a strided view of memory that also holds wild ones."""
        if self.random.random() < 0.6 or not tensor.dim():
            return tensor
        return torch.stack([tensor, torch.full_like(tensor, 99)], -1)[..., 0]

    def corrupted(self, tensor, *values):
        if self.random.random() < 0.6:
            tensor.view(-1)[self.random.randrange(tensor.numel())] = self.random.choice(values)
        return self.laid_out(tensor)

    def index(self, *shape, size=None):
        n = size or self.n
        return self.corrupted(torch.randint(n, shape), -n - 1, -n, -1, n - 1, n, n + 9, -100)

    def chances(self, *shape):
        return self.corrupted(torch.rand(shape), 0, 1, -0.01, 1.01, float("nan"), float("inf"))

    def data(self, *shape):
        return torch.rand(shape or (3, self.n))


CASES = {
    "embedding": lambda g: functional.embedding(g.index(2, 3), g.data(g.n, 2)),
    "embedding, int32": lambda g: functional.embedding(g.index(4).int(), g.data(g.n, 2)),
    "bags": lambda g: functional.embedding_bag(g.index(2, 3), g.data(g.n, 2)),
    "cross_entropy": lambda g: functional.cross_entropy(g.data(), g.index(3)),
    "one sample": lambda g: functional.nll_loss(g.data(g.n), g.index(1)[0]),
    "ignore_index": lambda g: functional.nll_loss(g.data(), g.index(3), ignore_index=g.n),
    "pixels": lambda g: functional.cross_entropy(g.data(2, g.n, 2, 2), g.index(2, 2, 2)),
    "multi_margin": lambda g: functional.multi_margin_loss(g.data(), g.index(3)),
    "index_select": lambda g: g.data().index_select(-1, g.index(4)),
    "gather": lambda g: g.data().gather(1, g.index(3, 2)),
    "gather, expanded": lambda g: g.data().gather(1, g.index(1, 2).expand(3, 2)),
    "gather, a scalar": lambda g: torch.tensor(1.0).gather(0, g.index(1, size=1)[0]),
    "scatter": lambda g: g.data().scatter(1, g.index(3, 2), g.data()),
    "scatter a value": lambda g: g.data().scatter_(-1, g.index(3, 1), 1),
    "scatter_add": lambda g: g.data().scatter_add_(1, g.index(3, 2), g.data()),
    "scatter_reduce": lambda g: g.data().scatter_reduce(1, g.index(3, 2), g.data(), "amax"),
    "index_add": lambda g: g.data().index_add(1, g.index(2), g.data(3, 2)),
    "index_copy": lambda g: g.data().index_copy_(1, g.index(2), g.data(3, 2)),
    "index_fill": lambda g: g.data().index_fill_(1, g.index(2), 0),
    "x[:, i]": lambda g: g.data()[:, g.index(2, 2)],
    "x[i, j]": lambda g: g.data()[g.index(2, size=3), g.index(2)],
    "x[mask, i]": lambda g: g.data(2, 2, g.n)[torch.eye(2).bool(), g.index(2)],
    "x[no mask, i]": lambda g: g.data()[torch.zeros(3).bool(), g.index(1)],
    "x[i] = v": lambda g: g.data().__setitem__((..., g.index(2)), 1.0),
    "take": lambda g: g.data().take(g.index(3, size=3 * g.n)),
    "put": lambda g: g.data().put_(g.index(2, size=3 * g.n), g.data(2)),
    "unpool": lambda g: functional.max_unpool2d(g.data(1, 2, 2), g.index(1, 2, 2, size=16), 2),
    "bce": lambda g: functional.binary_cross_entropy(g.chances(4), g.chances(4)),
    "multinomial": lambda g: torch.multinomial(g.chances(2, 1), 1),
    "with replacement": lambda g: torch.multinomial(g.chances(2, 3), 2, True),
    "bernoulli": lambda g: torch.bernoulli(g.chances(4)),
    "bernoulli_": lambda g: g.data(4).bernoulli_(g.chances(4)),
    "poisson": lambda g: torch.poisson(g.corrupted(g.data(), -1, 0, float("nan"))),
    "repeat_interleave": lambda g: torch.repeat_interleave(
        g.corrupted(torch.ones(3).long(), -1, 1, 2), output_size=3
    ),
    "masked_scatter": lambda g: g.data().masked_scatter_(g.data(g.n) > 0.5, g.data(3)),
}


@pytest.mark.parametrize("most_copied", [tensors.MOST_COPIED, 0], ids=["copied", "reduced"])
def test_each_rule_refuses_just_what_the_cpu_does(most_copied, monkeypatch):
    monkeypatch.setattr(tensors, "MOST_COPIED", most_copied)
    for case in CASES:  # in one process, since a mode's first use takes seconds
        compare(case)


def compare(case):
    verdicts = set()
    for seed in range(60):
        failed = False
        with Judge() as judge:
            try:
                CASES[case](Inputs(seed))
            except (IndexError, RuntimeError):
                failed = True
        assert judge.met and judge.refused == failed, (case, seed)
        verdicts.add(failed)
    assert verdicts == ({False} if case == "x[no mask, i]" else {False, True}), case


def refuses(operation, **arguments):
    return bool(tensors.first_violation(tensors.ranges_of(Operands(operation, "", arguments))))


@pytest.mark.parametrize(
    ("offsets", "last", "refused"),
    [
        ([0, 2, 4], False, False),
        ([1, 2], False, False),
        ([0, 2, 9], True, False),
        ([0, 5], False, True),
        ([0, 3, 2], False, True),
    ],
)
def test_offsets_follow_the_cuda_kernel_which_ignores_both_ends(offsets, last, refused):
    bags = {"weight": torch.ones(3, 2), "indices": torch.zeros(4).long()}
    offsets = torch.tensor(offsets)
    assert refuses("_embedding_bag", **bags, offsets=offsets, include_last_offset=last) == refused


def test_what_cuda_never_reads_is_not_refused():
    wild = torch.tensor([[0, -1, 9]])
    assert not refuses("multilabel_margin_loss_forward", self=torch.ones(1, 3), target=wild)
    assert refuses("multilabel_margin_loss_forward", self=torch.ones(1, 3), target=wild.flip(1))
    assert not refuses("index", self=torch.ones(2, 0), indices=[wild])
    assert refuses("index_add", self=torch.ones(2), dim=0, index=wild[0, :2])
    assert not refuses("embedding_renorm_", self=torch.ones(2, 2), indices=wild[0, :2])


WRITES = [
    "index_add_(0, i, v)",
    "index_copy_(0, i, v)",
    "scatter_(0, i, v)",
    "scatter_(0, i, 2.0)",
    "scatter_add_(0, i, v)",
    *(f"scatter_(0, i, v, reduce={how!r})" for how in ("add", "multiply")),
    *(f"scatter_reduce_(0, i, v, {how!r})" for how in ("sum", "mean", "amax", "amin")),
    "scatter_reduce_(0, i, v, 'sum', include_self=False)",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", WRITES)
def test_in_deterministic_mode_only_index_put_takes_a_negative_index(machine, write):
    """The kernels that PyTorch launches show which way the write takes."""
    names = {"x": torch.ones(4).cuda(), "v": torch.ones(1).cuda(), "i": torch.tensor([-1]).cuda()}
    torch.use_deterministic_algorithms(True, warn_only=True)
    with contextlib.suppress(RuntimeError):  # index_put sorts, which the simulator may lack
        eval(f"x.{write}", names)
    asserting = any("_scatter_gather_elementwise" in each.name for each in machine.launches)
    gm.watch(check=True)
    try:
        eval(f"x.{write}", names)
    except (gm.BoundsError, RuntimeError) as error:
        assert isinstance(error, gm.BoundsError) == asserting
    else:
        assert not asserting


OTHER_LAYOUTS = {
    "COO": lambda t: t.to_sparse(),
    "CSR": lambda t: t.to_sparse_csr(),
    "blocks": lambda t: t.to_sparse_bsc((1, 1)),
    "nested": lambda t: torch.nested.nested_tensor(list(t)),
    "jagged": lambda t: torch.nested.nested_tensor(list(t), layout=torch.jagged),
    "quantized": lambda t: torch.quantize_per_tensor(t.float(), 1.0, 0, torch.qint8),
    "meta": lambda t: t.to("meta"),
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_no_rule_holds_if_any_operand_has_another_layout(layout):
    x, bad, convert = torch.ones(2, 2), torch.full((2, 2), 9), OTHER_LAYOUTS[layout]
    calls = {
        "embedding": {"weight": x, "indices": bad},
        "scatter": {"self": x, "dim": 0, "index": bad, "src": x, "out": x},
        "_index_put_impl_": {"self": x, "indices": [bad, bad], "values": x},
        "binary_cross_entropy": {"self": x + 1, "target": x, "weight": x},
    }
    for operation, arguments in calls.items():
        assert refuses(operation, **arguments)
        for name in arguments.keys() - {"dim"}:
            value = arguments[name]
            other = [bad, convert(bad)] if isinstance(value, list) else convert(value)
            assert not refuses(operation, **arguments | {name: other}), (operation, name)


def test_an_expanded_index_costs_only_its_storage():
    huge = torch.tensor([[1], [2]]).expand(2, 1 << 50)
    assert not refuses("gather", self=torch.ones(2, 3), dim=1, index=huge)
    assert refuses("gather", self=torch.ones(2, 2), dim=1, index=huge)


def test_every_watched_operation_has_a_rule():
    assert RULES.keys() == OPERATIONS.keys()
