"""Rewrites a kernel's PTX so that it tests each access, and records a bad one and skips it.

It takes text and returns text. It knows no library, and makes no driver call.
"""

from .axes import marker as axes_marker
from .options import Options
from .results import (
    NULL_BELOW,
    RECORD,
    STOP_OFFSET,
    TABLE,
    Axis,
    Event,
    Fault,
    Instrumented,
    Place,
    Stop,
    Stray,
)
from .rewriting import instrument
from .syntax import AXES_MARKER, CannotInstrumentError, Location, Variable
from .tracing import Pointer

__all__ = [
    "AXES_MARKER",
    "NULL_BELOW",
    "RECORD",
    "STOP_OFFSET",
    "TABLE",
    "Axis",
    "CannotInstrumentError",
    "Event",
    "Fault",
    "Instrumented",
    "Location",
    "Options",
    "Place",
    "Pointer",
    "Stop",
    "Stray",
    "Variable",
    "axes_marker",
    "instrument",
]
