"""Whether PyTorch's CUDA kernels accept just the values that `--check` does."""

import contextlib
import importlib
import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .markdown import Failure, heading, row, yes_or_no
from .processes import at_once, describe, ending, fresh, require, side_by_side
from .settings import some

ACCEPTS, REFUSES = "accepts", "refuses"
_CASE_SECONDS = 30

# Every tensor gets to the GPU by a copy, so that `--check` sees its values on the simulator too.
SETUP = """\
import torch
from torch.nn import functional as F
ints = lambda values: torch.tensor(values).cuda()
floats = lambda values: torch.tensor(values, dtype=torch.float32).cuda()
ones = lambda *shape: torch.ones(shape).cuda()
"""


class Case(NamedTuple):
    """A call, and two values for its `v`: the last that its rule allows, and the first beyond."""

    call: str
    good: float
    bad: float


_FROM_ZERO = (0, -1), (3, 4)
_FROM_EITHER_END = (-4, -5), (3, 4)
# The bad values are the nearest that a float32 can hold as a normal number.
_BELOW_ZERO = 0, -1.2e-38
_PROBABILITY = _BELOW_ZERO, (1, 1.0000001)
_EDGES: dict[str, Sequence[tuple[float, float]]] = {
    "F.embedding(ints([v]), ones(4, 2))": _FROM_ZERO,
    # A long list of indices gets another kernel.
    "F.embedding(ints([v] * 32), ones(4, 32))": _FROM_ZERO,
    "torch.embedding_renorm_(ones(4, 2), ints([v]), 1, 2)": _FROM_EITHER_END,
    "F.embedding_bag(ints([[0, v]]), ones(4, 2))": _FROM_ZERO,
    "F.embedding_bag(ints([0, 1, 2]), ones(4, 2), ints([0, v]))": _FROM_ZERO,
    "F.embedding_bag(ints([0, 1, 2]), ones(4, 2), ints([0, 2, v]))": [(2, 1)],
    "F.nll_loss(ones(1, 4), ints([v]))": [*_FROM_ZERO, (-100, -101)],
    "F.nll_loss(ones(1, 4, 1, 1), ints([[[v]]]))": _FROM_ZERO,
    "F.multi_margin_loss(ones(1, 4), ints([v]))": _FROM_ZERO,
    "F.multilabel_margin_loss(ones(1, 4), ints([[v, -1, 9, 0]]))": [(3, 4)],
    "ones(4).index_select(0, ints([v]))": _FROM_ZERO,
    "ones(4).gather(0, ints([v]))": _FROM_ZERO,
    "ones(4).index_reduce_(0, ints([v]), ones(1), 'amax')": _FROM_ZERO,
    "ones(4).index_add_(0, ints([v]), ones(1))": _FROM_ZERO,
    "ones(4).index_copy_(0, ints([v]), ones(1))": _FROM_ZERO,
    "ones(4).scatter_(0, ints([v]), ones(1))": _FROM_ZERO,
    "ones(4).scatter_(0, ints([v]), 2.0)": _FROM_ZERO,
    "ones(4).scatter_add_(0, ints([v]), ones(1))": _FROM_ZERO,
    "ones(4).scatter_reduce_(0, ints([v]), ones(1), 'amax')": _FROM_ZERO,
    "torch.use_deterministic_algorithms(True); ones(4).index_add_(0, ints([v]), ones(1))": (
        _FROM_EITHER_END
    ),
    "ones(4).index_fill_(0, ints([v]), 2)": _FROM_EITHER_END,
    "ones(4)[ints([v])]": _FROM_EITHER_END,
    "ones(4)[ints([v, 0])] = ones(2)": _FROM_EITHER_END,
    "ones(4).take(ints([v]))": _FROM_EITHER_END,
    "ones(4).put_(ints([v]), ones(1))": _FROM_EITHER_END,
    "F.max_unpool2d(ones(1, 1, 1), ints([[[v]]]), 2)": _FROM_ZERO,
    "F.max_unpool3d(ones(1, 1, 1, 1), ints([[[[v]]]]), 2)": [(0, -1), (7, 8)],
    "F.binary_cross_entropy(floats([v]), ones(1))": [*_PROBABILITY, (0.5, float("nan"))],
    "F.binary_cross_entropy(ones(1), floats([v]))": _PROBABILITY,
    "torch.multinomial(floats([1, v]), 1)": [_BELOW_ZERO, (3.4e38, float("inf"))],
    "torch.multinomial(floats([1, v]), 2, True)": [_BELOW_ZERO],
    "torch.multinomial(floats([0, v]), 1)": [(1.2e-38, 0)],
    "torch.bernoulli(floats([v]))": _PROBABILITY,
    "torch.poisson(floats([v]))": [_BELOW_ZERO],
    "torch.repeat_interleave(ints([v, 2 - v]), output_size=2)": [(0, -1)],
    "torch.repeat_interleave(ints([1, v]), output_size=2)": [(1, 0), (1, 2)],
    "ones(3).masked_scatter_(ints([True] * 3), ones(v))": [(3, 2)],
}
CASES = [Case(call, *edge) for call, edges in _EDGES.items() for edge in edges]


def verdict(call: str, value: float, check: bool) -> str:
    """Makes the call and waits for it. Returns ACCEPTS, REFUSES for `--check`, or the error."""
    gpumagic = importlib.import_module("gpumagic")
    names: dict[str, Any] = {"v": value}
    exec(SETUP, names)
    try:
        with gpumagic.device(0, check=True) if check else contextlib.nullcontext():
            exec(call, names)
        names["torch"].cuda.synchronize()
    except gpumagic.BoundsError:
        return REFUSES
    except (RuntimeError, IndexError, ValueError, gpumagic.Error) as error:
        return describe(error)
    return ACCEPTS


def _judge(case: Case, results: Connection) -> None:
    """Sends the four verdicts. The one that should kill CUDA comes last."""
    for value, check in (
        (case.good, False),
        (case.good, True),
        (case.bad, True),
        (case.bad, False),
    ):
        results.send(verdict(case.call, value, check))


def trial(cases: list[Any]) -> Iterator[list[str]]:
    """Forks a process for each case before CUDA starts, so that PyTorch is imported only once."""
    importlib.import_module("torch")
    forking = multiprocessing.get_context("fork")
    for case in cases:
        reader, writer = forking.Pipe(duplex=False)
        child = forking.Process(target=_judge, args=(Case(*case), writer))
        child.start()
        child.join(_CASE_SECONDS)
        how = "timed out" if child.exitcode is None else ending(child.exitcode)
        child.kill()
        yield [reader.recv() if reader.poll() else f"no answer ({how})" for _ in range(4)]


def _row(case: Case, verdicts: list[str]) -> str:
    good, checked_good, checked_bad, bad = verdicts
    checked = checked_good, checked_bad
    agree = good == ACCEPTS != bad and checked == (ACCEPTS, REFUSES)
    text = row(f"`{case.call}`", f"{case.good}, {case.bad}", ", ".join(checked), good, bad)
    if any(each.startswith("no answer") for each in verdicts):
        return Failure(f"{text} unknown |")
    return f"{text} {yes_or_no(agree)} |"


def at_their_edges() -> Iterator[str]:
    """Do the index rules match the CUDA kernels?

    Each row is a fresh process. It tries a rule's last good value and its first bad one as `v`,
    under `--check` and unchecked. `ints` and `floats` make tensors on the GPU.
    """
    require("torch", "cuda.bindings")
    cases = some(CASES)
    size = -(-len(cases) // at_once())
    yield heading("Call", "Good, bad", "`--check`", "Unchecked, good", "Unchecked, bad", "Agree")
    for batch, outcome in side_by_side(
        lambda batch: fresh(trial, batch, seconds=100),
        [cases[start : start + size] for start in range(0, len(cases), size)],
    ):
        yield from map(_row, batch, outcome.values)
        for case in batch[len(outcome.values) :]:
            yield outcome.judge(row(f"`{case.call}`", f"the trial {outcome.problem}"))
