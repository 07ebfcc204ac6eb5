"""Chooses a kernel's probes, and has the walker apply them."""

from . import syntax
from .options import Options
from .probes.asserts import Asserts
from .probes.loops import Loops
from .probes.ordering import Ordering
from .probes.out_of_bounds import Bounds
from .probes.racing import Races
from .probes.unwritten import UnwrittenValues
from .results import Instrumented
from .shadow import Shadowing
from .walker import Walker


def instrument(text: str, kernel: str, options: Options) -> Instrumented:
    """Returns a copy of the kernel, alone in its module. Raises CannotInstrumentError."""
    walker = Walker(syntax.parse(text), kernel, options)
    if not options.races:
        return walker.run([Loops, Asserts, Bounds])
    variables = (walker.module.variables[name] for name in walker.result.variables)
    walker.result.races = Shadowing(
        offset=walker.result.record_size,
        shared=[each for each in variables if each.space == "shared" and not options.trust_shared],
        needs_order_in_blocks=not options.trust_shared,
    )
    return walker.run([Loops, Asserts, Bounds, Ordering, UnwrittenValues, Races])
