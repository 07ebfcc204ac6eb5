"""Two sets of timings from one run, reported by their medians."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


def duration(seconds: float) -> str:
    if abs(seconds) < 1e-3:
        return f"{seconds * 1e6:.{int(abs(seconds) < 1e-4)}f} µs"
    return f"{seconds * 1e3:.2f} ms" if abs(seconds) < 0.1 else f"{seconds * 1e3:.1f} ms"


@dataclass(frozen=True)
class Comparison:
    subject: str
    seconds: Sequence[float]
    baseline: str
    baseline_seconds: Sequence[float]
    goal: str = ""
    note: str = ""

    def __str__(self) -> str:
        ours, theirs = median(self.seconds), median(self.baseline_seconds)
        difference = f"{duration(abs(ours - theirs))} {'more' if ours >= theirs else 'less'}"
        measured = (
            f"{self.subject}: {duration(ours)}, against {duration(theirs)} for {self.baseline} "
            f"({ours / theirs:.2f}x, {difference})"
        )
        return "; ".join(filter(None, [measured, self.note, self.goal and f"goal: {self.goal}"]))
