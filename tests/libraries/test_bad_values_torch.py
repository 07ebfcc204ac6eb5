"""With no check, a failed assert's report has its bad value, from a copy of the indices."""

import gc
import json
import pickle
import random
import weakref

import pytest
import torch

import gpumagic as gm
import testbed
from gpumagic.marks import snapshots
from gpumagic.watching import budget

pytestmark = pytest.mark.gpus(1)
GATHER = "vectorized_gather_kernel"
SPIN = "import sample_kernels\nsample_kernels.spin(500)((1,), (1,), ())\n"
TENSORS = """\
from torch.nn import functional as F
x = torch.ones(9, 64).cuda()
def on_gpu(*values): return torch.tensor(values).cuda()
"""


@pytest.mark.parametrize("header", ["", "%%device 0 --stream s\n", "%%device 0 --step\n"])
@pytest.mark.parametrize("marks_go_on", [False, True])
def test_a_bad_token_has_its_value_position_and_module(
    computing, shell, surfacing, request, header, marks_go_on
):
    if marks_go_on:
        request.getfixturevalue("machine").quirks.marks_after_assert = True
    shell.fails(f"{header}loader[20][0][3, 5] = 100\ntrain(net, loader)")
    record = gm.last_error()
    assert record.messages[1:5] == [
        "index 100 is outside the 100 rows of Net.tok (Embedding)",
        "at position (3, 5) of the indices, whose shape is (8, 16); 1 value is out of range",
        "while running embedding (the 21st time this line ran)",
        "in forward, model.py, line 7: h = self.tok(ids)",
    ]
    assert record.indices.tolist() == shell.variables["loader"][20][0].tolist()
    advice = "%gpu check on"
    assert advice in record.notes[-1] and "corrupt the file" in str(record)
    assert pickle.loads(pickle.dumps(record)) == record and json.dumps(gm.status().to_dict())


CALLS = {
    "a strided label": "F.nll_loss(x[:2], on_gpu(0, 99, 64, 99)[::2])",
    "an ignored label": "F.nll_loss(x[:3], on_gpu(-100, 1, -1))",
    "labels of rows": "F.nll_loss(x.view(2, 9, 32), rows)",
    "an index on the host": "x[:, torch.tensor([1, -65])]",
    "an expanded index": "x.gather(1, on_gpu(0, 64).expand(9, 2))",
    "an offset": "F.embedding_bag(on_gpu(1, 2), x, on_gpu(0, 3))",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_words_are_those_of_the_check(computing, shell, call):
    shell.ok(f"{TENSORS}rows = (torch.arange(64).view(2, 32) // 7).cuda()")
    refusal = shell.fails(f"%%device 0 --check\n{call}")
    shell.fails(f"{call}\ntorch.cuda.synchronize()")
    record = gm.last_error()
    assert record.messages[1:3] == refusal.messages[:2] and refusal.notes[-1] in record.notes


@pytest.mark.parametrize("code", [700, 710])
def test_a_value_that_is_written_after_the_call_is_not_its_own(shell, plant, code):
    plant(GATHER, code, at=1)
    shell.fails(
        f"{TENSORS}i, j = on_gpu(*[1] * 32), on_gpu(*[77] * 32)\n"
        f"{SPIN}F.embedding(i, x)\ni.copy_(j).cpu()"
    )
    assert "77" not in "".join(gm.last_error().messages) and gm.last_error().indices is None


def test_a_call_that_ended_well_or_never_began_is_not_blamed(shell, plant):
    plant("nll_loss_forward", 710, at=1)  # the simulator lets the other two pass
    shell.fails(
        f"{TENSORS}good, early, late = on_gpu(1, 2), on_gpu(55), on_gpu(77)\n"
        "F.embedding(early, x)\nF.nll_loss(x[:2], good)\nF.embedding(late, x)\nx.cpu()"
    )
    assert gm.last_error().kernel == "nll_loss" and gm.last_error().indices is None


def test_the_ring_gives_back_what_each_call_had(shell, monkeypatch):
    monkeypatch.setattr(snapshots, "RING_BYTES", 8192)
    chance, table, sent = random.Random(0), torch.ones(9, 64).cuda(), []
    for number in range(200):
        sent.append(torch.full((chance.choice([1, 40, 300, 1000]),), number))
        torch.embedding(table, sent[-1].cuda())
        torch.cuda.synchronize()
        copies = [spans[0] for _, spans in snapshots.arrived()]
        assert copies and copies == [each.numpy().tobytes() for each in sent[-len(copies) :]]


@pytest.mark.parametrize(
    ("before", "size", "reason"),
    [
        ("%config GPUMagic.keep_indices = False", 32, "keep_indices is False"),
        ("", 2**18, "they take 2.0 MiB, and at most 1 MiB is kept"),
        ("x.gather(0, wide)", 2**16, "filled the 1 MiB"),
        ("budget.EXACT_CALLS = 1\nx[i], x[i]", 32, "calls whose marks are coalesced get none"),
    ],
)
def test_the_report_says_why_no_copy_was_kept(shell, machine, monkeypatch, before, size, reason):
    monkeypatch.setattr(budget, "_TIME_PER_MARK_TIME", 1e9)
    shell.variables["budget"] = budget
    shell.ok(f"{TENSORS}i = torch.zeros({size}, dtype=int).cuda()")
    shell.ok("wide = torch.zeros(1500, 64, dtype=int).cuda()\nx.gather(0, wide[:1])")
    machine.plant(GATHER, 710, at=1 + before.count("x[i]"))
    shell.fails(f"{SPIN}{before}\nF.embedding(i, x)\nx.cpu()")
    assert any("no copy of the indices" in n and reason in n for n in gm.last_error().notes)


def test_a_copy_waits_for_nothing_and_keeps_nothing_alive(shell, machine):
    module, ids = torch.nn.Embedding(9, 64).cuda(), torch.zeros(4, dtype=int).cuda()
    machine.calls.clear()
    module(ids)
    assert machine.calls["cuMemcpyDtoHAsync"] == 1
    assert not [name for name in machine.calls if "Synchronize" in name or "Query" in name]
    left = [weakref.ref(each) for each in (module, module.weight, ids)]
    del module, ids
    gc.collect()
    assert not any(each() for each in left)


def test_a_graph_captures_no_copy(shell, machine):
    shell.ok(f"{TENSORS}i, graph = on_gpu(1), torch.cuda.CUDAGraph()\nF.embedding(i, x)")
    shell.ok("with torch.cuda.graph(graph): F.embedding(i, x)")
    assert {work.kind for work in machine.captured} == {"kernel"}


@pytest.mark.parametrize(
    ("name", "values", "hint"),
    [
        ("wpe", [5, 6, 7, 8, 9, 10], "longer than the position table: cut it by 2"),
        ("embed_positions", [6, 7, 8, 9, 1], "longer than the position table"),
        ("pos_tag_embedding", [3, 40, 2], None),
        ("keyword", [3, 40, 2], None),
        ("table", list(range(10)), "If these count positions"),
        ("embed_tokens", list(range(10)), "If the tokenizer has grown"),
        ("embed_tokens", [3, -100], "If -100 marks padding"),
        ("users", [1, 9, 4], "seem to start at 1"),
        ("purpose", [0, 40], None),
        ("token_type_embeddings", [0, 40], None),
    ],
)
def test_a_hint_fits_the_table(shell, name, values, hint):
    shell.ok(f"net = torch.nn.Sequential()\nnet.add_module({name!r}, torch.nn.Embedding(9, 4))")
    error = shell.fails(f"%%device 0 --check\nnet.cuda()(torch.tensor({values}).cuda())")
    assert hint in error.notes[-1] if hint else error.notes[-1] == "help: valid indices are 0 to 8."


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="it has only data_ptr()")
def test_copy_on_write_indices_stay_so(shell):
    shell.ok(f"{TENSORS}ids = torch._lazy_clone(base := on_gpu(1, 2))\nx.index_select(0, ids);")
    assert torch._C._is_cow_tensor(shell.variables["ids"])


@pytest.mark.parametrize(
    "call",
    [
        "torch.embedding_renorm_(x, on_gpu(-1), 1.0, 2.0)",
        "F.multilabel_margin_loss(x[:1, :2], on_gpu(2, -1).view(1, 2))",
        "torch.use_deterministic_algorithms(True)\nx.index_copy_(0, on_gpu(-1), x[:1].clone())\n"
        "torch.use_deterministic_algorithms(False)",
    ],
    ids=["renorm", "no assert", "the mode has changed since"],
)
def test_a_call_whose_kernel_takes_its_indices_is_not_blamed(shell, pytestconfig, call):
    shell.ok(f"{TENSORS}{call}\ntorch.cuda.synchronize()")
    if not pytestconfig.getoption("--gpu"):  # the CPU's kernels would refuse those indices
        testbed.machine.plant("_assert_async", 710, at=1)
    shell.fails("torch._assert_async(torch.tensor(False).cuda())\ntorch.cuda.synchronize()")
    assert gm.last_error().indices is None and "is outside" not in str(gm.last_error())
