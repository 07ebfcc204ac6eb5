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
    evidence: str = ""
    remedy: str = ""
    cause: "Origin | None" = None  # the infinity that a NaN came from


class Taint(NamedTuple):
    """The origins of the bad values in one storage."""

    nan: Origin | None
    inf: Origin | None

    @property
    def worst(self) -> Origin:
        origin = self.nan or self.inf
        assert origin is not None
        return origin
