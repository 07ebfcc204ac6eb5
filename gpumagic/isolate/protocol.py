"""What the notebook and its worker say to each other, over a pair of pipes."""

import pickle
from typing import IO, Any, NamedTuple

from ..core.errors import Error
from ..core.report import Report
from ..faults.screen import Screen
from ..runtime.request import Request
from .payloads import Payload
from .process_state import ProcessState
from .spans import Span

# Names in a payload that no variable can have.
VALUE = "<value>"
REPLACED = "<replaced>"  # by key, the new objects for those that could not be changed in place


class Job(NamedTuple):
    """A cell to run."""

    text: str
    cell: int | None
    request: Request
    inputs: Payload
    submodules: list[str]
    imports: list[str]  # the modules that the cell's statements name
    dead_gpus: list[int]  # the ordinals of the GPUs that are dead in the notebook
    process_state: ProcessState
    future_flags: int
    colors: str


class Text(NamedTuple):
    """Something that the cell printed."""

    stream: str
    text: str


class Display(NamedTuple):
    """A call of the display publisher."""

    method: str
    arguments: dict[str, Any]


class Success(NamedTuple):
    """What a cell that ended well has changed."""

    outputs: Payload
    changed: dict[int, Span]  # the input spans written to, by position; bytes in the arena
    deleted: list[str]
    imported: list[str]
    notices: list[str]
    files: dict[str, int]  # the user's modules that the worker has, and when they were edited
    process_state: ProcessState


class Failure(NamedTuple):
    """The error that ended a cell."""

    stand_by: Error  # raised if the error itself cannot come back
    traceback: list[str]
    error: Payload | None
    report: Report | None
    screen: Screen | None  # to show in place of the traceback


def send(message: object, pipe: IO[bytes]) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes | None:
    """A pickle, or None once the other side has gone."""
    size = int.from_bytes(pipe.read(8))
    data = pipe.read(size)
    return data if size and len(data) == size else None
