"""The protocol of a check, and the description of the call that it gets."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import ClassVar, Generic, NamedTuple, TypeVar

from ..backends.cuda import driver
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..core.notices import say_once
from ..core.stream import Stream
from ..libraries import recognise
from ..libraries.arrays import Extent
from ..libraries.hook_points import Kind, Launch, Operands, Problem
from ..marks import sources

Details = TypeVar("Details", bound=Launch | Operands)


class Trigger(enum.IntEnum):
    """What triggered this call's checks."""

    CHECK = enum.auto()  # --check is on
    LAUNCH = enum.auto()  # it goes through launch()
    FIRST = enum.auto()  # it is its line's first in the cell, or the one before was wrong
    MARK = enum.auto()  # it gets a mark of its own, and there is no other reason
    REFUSED = enum.auto()  # the driver has refused it, so it is only prepared


class ArrayArgument(NamedTuple):
    """An array among a kernel's arguments."""

    position: int  # from 0
    name: str  # empty if it is not known
    extent: Extent


@dataclass
class Description(Generic[Details]):
    """One watched call, as its checks see it. Its sizes and values are in `details`."""

    kind: Kind
    stream: Stream
    details: Details
    trigger: Trigger
    caller: FrameType | None  # the innermost frame, which may be a library's
    line: FrameType | None  # the innermost that is not the library's
    hidden: frozenset[str]  # the packages whose frames are left out of its stack
    findings: list[object] = field(default_factory=list)  # kept with its mark, for a later report

    @property
    def device(self) -> Device:
        return self.stream.device

    @functools.cached_property
    def arrays(self) -> list[ArrayArgument]:
        launch = self.details
        if not isinstance(launch, Launch) or not isinstance(launch.values, tuple | list):
            return []
        names = dict(enumerate(launch.names()))
        extents = enumerate(recognise.of(value).watching.extent(value) for value in launch.values)
        return [ArrayArgument(at, names.get(at, ""), each) for at, each in extents if each]

    @functools.cached_property
    def is_captured(self) -> bool:
        """Whether the call goes into a graph, so that nothing may be queued or waited for."""
        return is_captured(self.stream.device, self.stream.handle)

    def give_notice(self, problem: Problem, outcome: str = "", topic: object = None) -> None:
        """Says what may be wrong with a launch, once for its line and its fix or `topic`."""
        text = f"kernel {self.details.name}: {problem.what}. {problem.fix} {outcome}"
        place = self.line and sources.locate(self.line.f_code, self.line.f_lineno)
        if place is not None:
            text = f"{sources.describe(place)}\n  {text}"
        where = place and (place.file, place.line)
        say_once((where, self.details.name, topic or problem.fix), text.rstrip())


def is_captured(device: Device, handle: int) -> bool:
    """Whether a graph capture is open on the stream with that handle."""
    try:
        return bool(handle) and driver.capturing(handle)
    except LaunchError:  # a new thread has no context yet, and binding one is slower
        return backend_for(DeviceType.CUDA).is_capturing(Stream("", device, handle))


class Check(Generic[Details]):
    """One check of one call. To give the user an error, a step raises LaunchError with no code.

    The steps are `prepare`, `launch`, a wait that all the call's checks share, and `verify`.
    """

    kind: ClassVar[Kind]
    triggers: ClassVar[tuple[Trigger, ...]]
    waits = True  # False leaves out the wait and `verify`

    def __init__(self, call: Description[Details]) -> None:
        self.call = call

    def prepare(self) -> bool:
        """Looks at the call before it is made. Returns whether the later steps are wanted."""
        raise NotImplementedError

    def launch(self, original: Callable[[], object], finish: Callable[[], object]) -> object:
        """Makes the call, perhaps with another kernel. `finish` waits and verifies at once."""
        return original()

    def waiting(self, seconds: float) -> None:
        """Hears, again and again, for how long the call has been waited for."""

    def verify(self) -> None:
        """Looks at what the call has done. Its stream is idle."""

    def raised(self, error: BaseException) -> None:
        """Hears that the call ends with this error or interrupt. It may come after any step."""
