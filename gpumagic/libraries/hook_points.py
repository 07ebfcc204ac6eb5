"""Hook points: the functions of a library that gpumagic wraps to watch its launches."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, ClassVar, NamedTuple

from ..core import bugs
from ..core.device import Device
from ..core.notices import say_once
from .substitution import Substitution, offered

# A call's name, its GPU (None for the current one), its stream's handle, and that stream's object.
Target = tuple[str, int | None, int, object]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Kind(enum.IntEnum):  # which hashes faster than an Enum
    """What a watched call is: a kernel that the user launches, or a library's own operation."""

    KERNEL = enum.auto()
    OPERATION = enum.auto()


class Problem(NamedTuple):
    """What is wrong with a launch, and its fix."""

    what: str
    fix: str
    is_limit: bool = False  # so that the driver refuses the launch


class Sizes(NamedTuple):
    """A launch's sizes, as the user gave them."""

    grid: Any
    block: Any
    shared: Any  # dynamic shared memory, in bytes


@dataclass
class Launch:
    """A kernel's launch. A library's subclass adds what it knows, and its own rules."""

    name: str
    kernel: Any
    values: Sequence[Any]
    sizes: Sizes | None = None
    is_raw: ClassVar[bool] = False  # True if its library hands it to the driver unchecked
    needed_version: ClassVar[str] = ""  # of its library, if only an old one cannot be substituted

    def names(self) -> Sequence[str]:
        """Returns its parameters' names, as far as they are known."""
        return ()

    def function(self) -> int:
        """Compiles a raw launch's kernel, and returns its CUfunction."""
        raise NotImplementedError

    def attribute(self, name: str) -> int | None:
        """Returns a CUfunction_attribute, such as SHARED_SIZE_BYTES, if the library has it."""
        return None

    def misshapen(self) -> Problem | None:
        """Returns why the library would launch other sizes than were meant."""
        return None

    def misfit(
        self, device: Device, compiled: Callable[[], Sequence[int] | None], may_compile: bool
    ) -> Problem | None:
        """Returns why the kernel would misread its arguments. `compiled` gives their true sizes."""
        return None

    def oddities(self, device: Device) -> list[Problem]:
        """Returns what may be wrong with a launch that a correct program could make too."""
        return []

    def is_a_trial(self) -> bool:
        """Whether an autotuner is making the launch, only to time it."""
        return False

    def harm_of_trials(self, updated: Sequence[str]) -> Problem | None:
        """Returns what an autotuner's trials do to those arguments, which are updated in place."""
        return None

    def can_be_substituted(self) -> bool:
        """Whether its library can launch an instrumented kernel in the kernel's place."""
        return False

    def why_not_substituted(self) -> str:
        return "its library cannot launch another kernel in its place"

    def could_be_checked(self) -> bool:
        """Whether --check would look inside it."""
        return self.can_be_substituted()

    def allowing_shared_memory(self, size: int) -> str:
        """Returns how the user lets the kernel have that much dynamic shared memory."""
        return f"Set kernel.max_dynamic_shared_size_bytes = {size}"

    def make(self, original: Callable[[], object], substitution: Substitution) -> object:
        """Makes the launch. Most libraries have a hook further down, which finds the offer."""
        try:
            offered.substitution = substitution
            return original()
        finally:
            offered.substitution = None


@dataclass
class Operands:
    """A call of a library's operation. The library's subclass has the rules for its values."""

    operation: str  # as the library's insides call it
    name: str  # as users call it
    arguments: dict[str, Any]

    def judge(self, caller: FrameType | None) -> Callable[[], "BadValue | None"] | None:
        """Returns the function that reads the values and finds a bad one, if any must be read."""
        return None


class Span(NamedTuple):
    """The memory of some indices. `gpu` is -1 on the host."""

    address: int
    size: int
    gpu: int


class BadValue(NamedTuple):
    """A value that breaks an operation's rule, in words, with the batch that holds it."""

    messages: list[str]
    fix: str
    batch: Callable[[], Any]  # returns a NumPy array
    is_nan: bool = False


class Note(NamedTuple):
    """What to copy before a call, and the function that looks for a bad value in the copies."""

    spans: list[Span]
    judge: Callable[[list[bytes]], BadValue | None]


class Step(NamedTuple):
    """An operation that --step waits for. In a backward pass, `origin` is its forward line."""

    name: str
    gpu: int
    stream: int
    detail: str
    origin: tuple[CodeType, int] | None


# Makes an operation's call between two waits, and returns its result.
Stepper = Callable[[Step, Callable[[], Any]], Any]


class Unwatched(NamedTuple):
    """The kinds of a library's work that are not watched, and how to look into them."""

    kinds: list[str]
    help: str = ""
    is_stepped: bool = False  # --step waits after each of its operations


class NativeCall(NamedTuple):
    """A function of a C++ extension, whose launches do not pass through Python."""

    name: str
    last_error: Callable[[], int]  # of its CUDA runtime, on this thread
    is_redirected: Callable[[], bool]  # so that each of its launches is a watched call


class HookPoint(NamedTuple):
    """What the watcher must know about one function. Each part gets the call's arguments."""

    kind: Kind
    packages: tuple[str, ...]  # those whose frames are left out of its stacks
    locate: Callable[[Arguments, Keywords], Target | None]  # None lets the call pass
    describe: Callable[[Arguments, Keywords], Launch | Operands | None] | None = None
    bounds: Callable[[Arguments], str] | None = None  # such as `on a table of 100 rows`
    # It also gets the caller. A text says why no copy can be kept, if one is of use.
    note: Callable[[Arguments, Keywords, FrameType | None], Note | str] | None = None
    native: NativeCall | None = None
    is_native_launch: bool = False  # from an extension, so the user's whichever line has led to it

    @property
    def is_kernel(self) -> bool:
        return self.kind is Kind.KERNEL and self.native is None


# Wraps a function, so that its calls are watched.
Watch = Callable[[Callable[..., Any], HookPoint], Callable[..., Any]]


def attempt(library: str, intercept: Callable[[], object]) -> None:
    """Hooks into a library. A version that lacks a hook point gets a notice, and fails nothing."""
    try:
        intercept()
    except Exception as error:
        bugs.log(error)
        say_once(
            ("unwatched", library),
            f"this version of {library} cannot be watched ({type(error).__name__}: {error}). "
            "Reports will not name its calls, unless they go through gpumagic.launch().",
        )
