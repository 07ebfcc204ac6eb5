"""Two sets of timings from one run, reported as the ratio of their medians."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Comparison:
    subject: str
    seconds: Sequence[float]
    baseline: str
    baseline_seconds: Sequence[float]
    target: str = ""

    def __str__(self) -> str:
        ours, theirs = median(self.seconds), median(self.baseline_seconds)
        line = (
            f"{self.subject}: {ours * 1e3:.3f} ms, "
            f"{ours / theirs:.2f}x {self.baseline} ({theirs * 1e3:.3f} ms)"
        )
        return f"{line}; target: {self.target}" if self.target else line
