"""Whether PyTorch's CUDA graphs work under each variant."""

import itertools
from collections.abc import Iterator

from .markdown import Failure, heading
from .processes import fresh, require, side_by_side
from .settings import some
from .variants import VARIANTS, Shell

# It counts replays, since torch.compile goes on without graphs where it cannot have them.
SETUP = """\
import torch
from torch import nn

torch.set_grad_enabled(False)
net = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.GELU()).cuda()
ids, other_ids = torch.arange(32).cuda(), torch.arange(32, 64).cuda()
expected = net(other_ids).cpu()

replays = 0
def counted_replay(graph, replay=torch.cuda.CUDAGraph.replay):
    global replays
    replays += 1
    return replay(graph)
torch.cuda.CUDAGraph.replay = counted_replay
"""
# The capture holds several statements, so that --trace and --step act inside it.
CELLS = {
    "torch.cuda.graph": """\
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    net(ids)
torch.cuda.current_stream().wait_stream(side)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    hidden = net[0](ids)
    hidden = net[1](hidden)
    out = net[2](hidden)
ids.copy_(other_ids)
graph.replay()
result = out.cpu()
""",
    "torch.compile": """\
compiled = torch.compile(net, mode="reduce-overhead")
for batch in (ids, ids, ids, other_ids):
    torch.compiler.cudagraph_mark_step_begin()
    result = compiled(batch).cpu()
""",
}
# Several trials compile at once, so none needs a pool of workers.
_ONE_COMPILER = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def trial(kind: str, variant: str) -> Iterator[object]:
    shell = Shell(variant)
    shell.run(SETUP)
    shell.run(shell.with_header(CELLS[kind]))
    found = shell.variables
    yield "right" if found["result"].allclose(found["expected"], atol=1e-3) else "wrong"
    yield found["replays"]


def survival() -> Iterator[str]:
    """Do graphs survive?

    A cell captures a small network, by hand or by `torch.compile(mode="reduce-overhead")`, and
    replays it on new input. The result is compared with the network's own.
    """
    require("torch", "IPython")
    yield heading("Captured by", "Variant", "Result", "Replays")
    for case, outcome in side_by_side(
        lambda case: fresh(trial, *case, seconds=65, env=VARIANTS[case[1]].env | _ONE_COMPILER),
        some(itertools.product(CELLS, VARIANTS)),
    ):
        yield Failure(outcome.row(*case)) if "wrong" in outcome.values else outcome.row(*case)
