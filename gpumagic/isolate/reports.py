"""Records a failure of the isolated worker in the notebook, with what it has cost there."""

import dataclasses

from ..core.report import Report
from ..faults import building, explain, survival


def unchanged(since: int | None, also: str = "") -> str:
    """Says that a failed cell has changed nothing. `since` is its first isolated line, if later."""
    part = f" from line {since} on" if since else ""
    if also:
        return f"the cell was isolated: {also}, and no variable has changed{part}."
    return f"the cell was isolated, so no variable has changed{part}."


def adopt(error: BaseException, workers: Report, since: int | None) -> Report:
    """Records the worker's report as the error's, and returns it with the notebook's outcome."""
    gpus = survival.probe()
    killed = gpus.newly_dead()  # under MPS, processes share their faults
    report = dataclasses.replace(workers, sticky=bool(killed), notes=list(workers.notes))
    if killed:
        report.outcome = "the cell was isolated, but CUDA died here too, as it can under MPS."
        with building.optional(report, "list of lost variables"):
            report.outcome += f" {survival.losses(gpus)}"
    else:
        report.outcome = unchanged(since, "" if gpus.dead else "the notebook's CUDA is unharmed")
    explain.record(error, report, killed)
    return report
