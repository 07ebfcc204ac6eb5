"""Rewrites a kernel's PTX so that it tests each access, and records a bad one and skips it.

It takes text and returns text. It knows no library, and makes no driver call.
"""

from .names import demangled
from .results import (
    NULL_BELOW,
    RECORD,
    RECORD_SIZE,
    STOP_OFFSET,
    TABLE,
    Event,
    Fault,
    Instrumented,
    Place,
    Stop,
)
from .rewriting import Options, instrument
from .syntax import CannotInstrumentError, Location, Variable
from .tracing import Pointer

__all__ = [
    "NULL_BELOW",
    "RECORD",
    "RECORD_SIZE",
    "STOP_OFFSET",
    "TABLE",
    "CannotInstrumentError",
    "Event",
    "Fault",
    "Instrumented",
    "Location",
    "Options",
    "Place",
    "Pointer",
    "Stop",
    "Variable",
    "demangled",
    "instrument",
]
