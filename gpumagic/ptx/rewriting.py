"""Chooses a kernel's probes, and has the walker apply them."""

from . import syntax
from .options import Options
from .probes.asserts import Asserts
from .probes.loops import Loops
from .probes.out_of_bounds import Bounds
from .results import Instrumented
from .walker import Walker


def instrument(text: str, kernel: str, options: Options) -> Instrumented:
    """Returns a copy of the kernel, alone in its module. Raises CannotInstrumentError."""
    return Walker(syntax.parse(text), kernel, options).run([Loops, Asserts, Bounds])
