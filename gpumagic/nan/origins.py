"""Where a NaN or an infinity came from, as data that holds no tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from ..marks.sites import Site


@dataclass(eq=False)
class Origin:
    """The operation that produced a NaN or an infinity, or else the tensor that had it already."""

    is_nan: bool
    operation: str  # empty if the value was in a tensor before any operation that --nan saw
    site: Site  # in a backward pass, its stack begins with the forward line
    module: str = ""  # such as `Net.fc (Linear)`
    tensor: str = ""  # the name of the tensor that had it already
    is_backward: bool = False
    is_intended: bool = False  # the program asked for that value, as for a mask
    is_scaled: bool = False  # a backward pass under a GradScaler made it, and may well overflow
    evidence: str = ""
    remedy: str = ""
    cause: "Origin | None" = None  # the infinity that a NaN came from


class Part(NamedTuple):
    """A view that was written, and the origins of the bad values that it got."""

    offset: int
    axes: list[tuple[int, int]]  # each one's stride and length, the largest stride first
    nan: Origin | None
    inf: Origin | None

    def holds(self, offset: int) -> bool:
        """Whether an element of the storage is one of the view's."""
        rest = offset - self.offset
        for stride, length in self.axes:
            if stride and rest > 0:
                rest -= min(rest // stride, length - 1) * stride
        return rest == 0


class Taint(NamedTuple):
    """The origins of the bad values in one storage. Where `parts` has one, the last is right."""

    nan: Origin | None
    inf: Origin | None
    parts: tuple[Part, ...] = ()

    @property
    def worst(self) -> Origin:
        origin = self.nan or self.inf
        assert origin is not None
        return origin
