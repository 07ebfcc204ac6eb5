"""What a user sees when PyTorch asserts in the middle of training."""

import itertools
import re
from collections.abc import Iterator

from .markdown import Failure, block
from .processes import describe, fresh, require, side_by_side
from .settings import save, some
from .variants import VARIANTS, Shell

# It has no optimizer, whose import would take seconds in every trial.
DEFINITIONS = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok = nn.Embedding(100, 10)
        self.head = nn.LayerNorm(10)

    def forward(self, ids):
        h = self.tok(ids)
        return self.head(h.mean(1))

def train(net, batches):
    losses = []
    for ids, labels in batches:
        logits = net(ids.cuda())
        loss = nn.functional.cross_entropy(logits, labels.cuda())
        net.zero_grad()
        loss.backward()
        for weight in net.parameters():
            weight.data -= 0.01 * weight.grad
        losses.append(loss.item())
    return losses

net = Net().cuda()
batches = [(torch.randint(100, (32, 64)), torch.randint(10, (32,))) for _ in range(8)]
"""
TRAINING = "losses = train(net, batches)"
BUGS = {"embedding index": "batches[5][0][3, 17] = 100", "label": "batches[5][1][3] = 10"}
_SCREEN_STARTS = "---- the failing cell ----\n"


def trial(variant: str, bug: str) -> Iterator[str]:
    shell = Shell(variant)
    shell.run(DEFINITIONS)
    shell.run(BUGS[bug])
    print(_SCREEN_STARTS, end="")
    error = shell.attempt(shell.with_header(TRAINING))
    yield "" if error is None else describe(error)


def in_training() -> Iterator[str]:
    """What does a PyTorch fault look like?

    A function trains on eight batches, of which the sixth has one bad value. Each entry is all that
    its cell printed.
    """
    require("torch", "IPython")
    for (variant, bug), outcome in side_by_side(
        lambda case: fresh(trial, *case, seconds=50, env=VARIANTS[case[0]].env),
        some(itertools.product(VARIANTS, BUGS)),
    ):
        yield f"\n### A bad {bug}: {variant}\n"
        if outcome.problem:
            yield outcome.judge(f"The trial {outcome.problem}")
            continue
        screen = outcome.printed.partition(_SCREEN_STARTS)[2]
        link = save(re.sub(r"\W+", "-", f"training {bug} {variant}") + ".txt", screen)
        (error,) = outcome.values
        yield f"It raised `{error}` ({link})." if error else Failure("The cell did not fail.")
        yield block(screen, most=45)
