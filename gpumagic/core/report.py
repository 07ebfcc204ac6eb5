"""A failure's report as plain data. It holds no frame and no GPU array, and is rendered later."""

import enum
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .device import Device


class Line(NamedTuple):
    """A line of code. `cell` is its cell's number, if it is in one."""

    function: str
    file: str
    line: int
    text: str
    cell: int | None

    @property
    def has_source(self) -> bool:
        """Whether it has a name or a text, which the top level of %time or exec has not."""
        return bool(self.text) or "<" not in self.file or "<" not in self.function


class Excerpt(NamedTuple):
    """Consecutive lines of source code, around those that a report points at."""

    first: int  # the number of the first line
    lines: list[str]
    marked: range
    is_cuda: bool = False


class Statement(NamedTuple):
    """The top-level statement, or the thread, that led to a failure."""

    place: str  # such as `In[7], lines 3-5`
    text: str


class Certainty(enum.Enum):
    """What the evidence proves about the statement that a report names."""

    CAUSED = "caused by"  # all was well before it, and not after
    QUEUED = "queued by"  # its work was the oldest that had not finished
    RAISED = "raised by"  # its call failed at once
    NOTICED = "noticed in"  # it raised an error that may be older


@dataclass
class Blame:
    """Where a failure came from. Frames are listed innermost first."""

    certainty: Certainty = Certainty.QUEUED
    call: str = ""  # such as `kernel scale`
    operands: str = ""  # such as `on a table of 100 rows`
    count: int = 0  # how often the call's line had run in its cell, or 0 if that is unknown
    clues: list[str] = field(default_factory=list)  # what is known if no single call is to blame
    kernel_frames: list[Line] = field(default_factory=list)
    gpu_thread: str = ""
    frames: list[Line] = field(default_factory=list)  # between the call and the statement
    blocks: list[str] = field(default_factory=list)  # open annotations and loop iterations
    statement: Statement | None = None
    excerpt: Excerpt | None = None  # around the innermost frame, or else the statement
    noticed: list[str] = field(default_factory=list)  # where the failure came to light


class Event(NamedTuple):
    """One step in the story of a failure, such as the birth of a NaN."""

    text: str
    line: Line | None = None
    details: str = ""
    is_cuda: bool = False  # the language of its line, which is otherwise Python


class Evidence(NamedTuple):
    """A raw fact, such as an assert's text. The screen shows it only if there is nothing better."""

    text: str
    is_best: bool = False


class Kind(enum.Enum):
    """The kinds of failure, which differ in their remedies and in how they are shown."""

    FATAL = enum.auto()
    REPEAT = enum.auto()  # a later error that only repeats a fatal one
    CAUGHT = enum.auto()  # by --check
    NAN = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    MISTAKE = enum.auto()  # any other everyday error, such as tensors on two devices
    OTHER = enum.auto()  # its traceback says more than a report can


@dataclass
class Report:
    """All that gpumagic can say about one failure."""

    kind: Kind
    headline: str
    details: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    blame: Blame = field(default_factory=Blame)
    memory: list[tuple[int, str]] = field(default_factory=list)  # bytes, and what holds them
    evidence: list[Evidence] = field(default_factory=list)
    outcome: str = ""  # whether CUDA and the variables have survived
    notes: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)

    device: Device | None = None
    device_name: str | None = None
    stream: str | None = None
    process: str | None = None  # its host and rank, in a job of several processes

    # The rest of what `last_error()` gives.
    code: int | None = None
    sticky: bool = False
    kernel: str | None = None
    cell: int | None = None
    lines: tuple[int, int] | None = None
    stack: list[Line] = field(default_factory=list)
    indices: Any = None
    has_nan: bool = False  # the bad value is a NaN
    time: float = field(default_factory=time.time)
