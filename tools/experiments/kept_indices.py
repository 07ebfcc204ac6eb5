"""The copies of indices that give a failed assert its bad value."""

from collections.abc import Iterator
from statistics import median

from . import settings, torch_faults
from .markdown import heading, milliseconds, row, yes_or_no
from .processes import fresh, require
from .variants import Shell

LOADED = "loaded, no header"
COST = """\
import time, torch
table, ids = torch.ones(100, 64).cuda(), torch.zeros(32, 64, dtype=torch.long).cuda()
source = torch.empty({size}, dtype=torch.uint8, device="cuda")
target, side = torch.empty({size}, dtype=torch.uint8, pin_memory=True), torch.cuda.Stream()
def lookups(beside):
    torch.cuda.synchronize()
    if beside:
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
    start = time.perf_counter()
    for _ in range(20):
        torch.embedding(table, ids)
    torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start
"""


def arrival_trial() -> Iterator[bool]:
    """Yields whether the report has the bad batch of step 20."""
    shell = Shell(LOADED)
    shell.run(f"{torch_faults.DEFINITIONS}import gpumagic")
    shell.run("batches = [(ids.clone(), labels) for ids, labels in batches * 3]")
    shell.attempt(f"batches[19][0][3, 17] = 100\n{torch_faults.TRAINING}")
    record = shell.variables["gpumagic"].last_error()
    if record is None:
        raise RuntimeError("the cell did not fail")
    kept = record.indices
    yield kept is not None and kept.tolist() == shell.variables["batches"][19][0].tolist()


def cost_trial() -> Iterator[tuple[bool, float, float]]:
    """Yields, alone and beside a download, the seconds without copies and with them."""
    shell = Shell(LOADED)
    shell.run(COST.format(size=2**20 if settings.current().quick else 2**30))

    def seconds(keep: bool, beside: bool) -> float:
        shell.run(f"%config GPUMagic.keep_indices = {keep}\ntook = lookups({beside})")
        return float(shell.variables["took"])

    for beside in (False, True):
        rounds = [(seconds(False, beside), seconds(True, beside)) for _ in range(6)]
        without, with_copies = map(median, zip(*rounds[1:], strict=True))
        yield beside, without, with_copies


def of_copies() -> Iterator[str]:
    """Does a copy of the indices arrive before the assert and stay readable, and at what cost?

    The times are those of 20 embeddings and the wait for their stream.
    """
    require("torch", "IPython")
    arrival, cost = fresh(arrival_trial), fresh(cost_trial)
    answer = arrival.problem or yes_or_no(arrival.values[0])
    yield arrival.judge(f"The report has the bad batch of step 20: {answer}\n")
    yield heading("Beside a 1 GiB download", "Without copies", "With copies")
    for beside, *times in cost.values:
        yield row(yes_or_no(beside), *map(milliseconds, times))
    if cost.problem:
        yield cost.judge(f"\nThe trial {cost.problem}")
