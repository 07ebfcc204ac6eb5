"""The questions that gpumagic asks about a library, each with the answer of one that has none."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ..core.device import Device
from ..core.stream import Stream
from .arrays import Buffer, Extent, Layout, PoolUse
from .hook_points import Launch, Problem, Stepper, Target, Unwatched, Watch

# Makes a GPU's context current for a block, and tells no library.
Bind = Callable[[int], AbstractContextManager[object]]


@functools.lru_cache(maxsize=1024)
def class_lineage(kind: type) -> frozenset[str]:
    """The class and its bases, each as `package.Name`."""
    return frozenset(f"{str(c.__module__).partition('.')[0]}.{c.__name__}" for c in kind.__mro__)


def lineage(value: object) -> frozenset[str]:
    kind: type = type(value)
    return class_lineage(kind)


class Mistake(enum.Enum):
    """The everyday errors that have no CUDA code."""

    MIXED_DEVICES = enum.auto()
    FORK = enum.auto()  # a forked child has used CUDA
    SHARED_MEMORY = enum.auto()  # a kernel declares too much of it
    UNREACHABLE_ARRAY = enum.auto()  # a kernel's argument is on the CPU, or on another GPU
    CPU_BUILD = enum.auto()  # the library is built without CUDA


class BuildError(NamedTuple):
    """A compiler's message, with the file and the line that it is about."""

    message: str
    file: str = ""
    line: int = 0


class Watching:
    """How a library's calls are watched and checked."""

    def intercept(self, module: Any, watch: Watch) -> None:
        """Wraps its hook points until the session ends. Raises if this version lacks one."""

    def locate(self, function: Any, keywords: dict[str, Any]) -> Target | None:
        """Returns where a call of that kernel would go, and None for any other function."""

    def describe(self, function: Any, args: Any, keywords: dict[str, Any]) -> Launch | None:
        """Returns the launch that a call of that kernel would be, for its checks."""

    def follow_checks(self, module: Any, on: bool) -> None:
        """Sets the library up for --check, or ends that. It is called again before each cell."""

    def stepping(self, module: Any, step: Stepper) -> Any:
        """Returns a block in which each of its operations on a GPU goes through `step`."""

    def unwatched(self, module: Any) -> Unwatched | None:
        """Returns which of its work may have run with no marks."""

    def extent(self, value: Any) -> Extent | None:
        """Returns what a kernel reaches through one of its GPU arrays, or else None."""

    def kernel_name(self, function: Any) -> str | None:
        return None


class Errors:
    """How a library's errors are recognised and explained."""

    def last_error(self, module: Any) -> int | None:
        """Returns the thread's last error in a runtime that it shares with extensions."""

    def assert_cause(self, operations: Sequence[str], text: str) -> str | None:
        """Returns why one of those operations of its own, or an assert with that text, fails."""

    def error_code(self, error: Any) -> int | None:
        """CUDA's code, or NO_CODE for a failure that a dead context may be behind."""

    def mistake(self, error: Any) -> Mistake | None:
        """Returns what an error without a code is about."""

    def unreachable_array(self, error: Any) -> Problem | None:
        """Returns which argument it has refused with that error, and where that is."""

    def danger_after_a_fault(self) -> str | None:
        """Returns a sentence on what the user must not do with it once CUDA has died."""

    def build_errors(self, error: Any) -> Iterable[BuildError] | None:
        """Returns the messages of a build that has failed. Iterating over them may be slow."""

    def compile_errors(self, error: Any) -> list[str] | None:
        """Returns each error with its source line, if the error is its compiler's."""


class Memory:
    """How a library's arrays and pool hold GPU memory."""

    def limit_reached(self, error: Any) -> str | None:
        """Returns how to raise its pool's limit, if that is why it has run out of memory."""

    def is_gpu_array(self, value: Any) -> bool | None:
        """Returns whether it is an array on a GPU. None leaves it to `__cuda_array_interface__`."""

    def buffer(self, array: Any) -> Buffer | None:
        """Returns the allocation that an array lies in, or None where that cannot be told."""

    def attached(self, array: Any) -> list[object]:
        """The arrays that it keeps alive out of the garbage collector's sight."""
        return []

    def saved(self, array: Any, seen: set[object]) -> list[object]:
        """The arrays that its autograd graph keeps, apart from the nodes in `seen`."""
        return []

    def pool_use(self, index: int) -> PoolUse | None:
        """Returns what its pool holds on a GPU, whose context is current, as for `release`."""

    def allocations(self, index: int) -> list[range]:
        """Returns the addresses of its pool's live blocks, as far as they were requested."""
        return []

    def workspaces(self, index: int, traced: Collection[int]) -> list[Buffer]:
        """Returns the buffers in its pool that it keeps for cuBLAS. `traced` are arrays'."""
        return []

    def requested(self, error: Any) -> int | None:
        """Returns the bytes that it ran out of memory for, if its error's text does not say."""

    def may_have_run_out_on(self, index: int, error: Any) -> bool:
        """Whether its out-of-memory error can be about a GPU, whose context is current."""
        return True

    def has_emptied_cache(self, error: Any) -> bool:
        """Whether its pool has raised the error, which it does only after giving its cache back."""
        return False

    def release(self, index: int) -> None:
        """Gives its cache back to the driver."""


class Transfer:
    """How a library's arrays and global state travel to the isolated worker, and back."""

    def is_handle(self, value: Any) -> bool:
        """Whether it would pickle, and then use an address that means nothing elsewhere."""
        return False

    def layout(self, array: Any) -> Layout | None:
        """Returns where an array's elements lie, or None if its bytes are not the whole of it."""

    def fields(self, array: Any) -> dict[str, Any]:
        """The attributes that an array has beside its bytes and its `__dict__`."""
        return {}

    def moved(self, array: Any, old: Layout, new: Layout) -> dict[str, Any] | None:
        """The attributes that give another array with the old layout this one's, in place."""
        reshaped = new._replace(shape=old.shape, strides=old.strides) == old
        same_bytes = reshaped and new.extent() == old.extent() and array.flags.c_contiguous
        return {"shape": new.shape} if same_bytes else None

    def lost_in_a_copy(self, array: Any) -> str | None:
        """What a copy of its bytes and its fields lacks, in words."""

    def note_write(self, array: Any) -> None:
        """Tells the library that an array's bytes were changed behind its back."""

    def global_state(self, module: Any, with_cuda: bool) -> dict[str, Any]:
        """Returns its generators and switches, as plain data."""

    def set_global_state(self, module: Any, state: dict[str, Any], with_cuda: bool) -> None:
        """Sets those generators and switches that `state` holds."""

    def left_behind(self) -> str | None:
        """A notice about global state that has been used since the last, and cannot be read."""

    def empty(self, size: int, gpu: int | None) -> Any:
        """An array of that many bytes. This and `view` import the library, on the right device."""

    def view(self, layout: Layout, owners: Sequence[Any]) -> Any:
        """An array at the layout's address, which lies in the memory of `owners`."""


class Library:
    """What is known about one library. It never imports or starts the library by itself.

    It is asked only about values of its own classes, and runs no code of their subclasses.
    """

    name = ""
    module: str  # to wait for
    packages: tuple[str, ...]  # where its classes come from
    waits_in = ""  # the function in which a caller waits for the library's own thread
    state_in = ""  # the module that has its global generator and switches
    # Classes, as `lineage` names them.
    streams: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()  # the endings of those that hold no data, such as kernels

    watching = Watching()
    errors = Errors()
    memory = Memory()
    transfer = Transfer()

    def adapt(self, module: Any, wake: Callable[[Adapter], None], bind: Bind) -> None:
        """Calls `wake` once its current device and stream can be set, if it has its own."""

    def stream_device(self, stream: Any) -> Device | None:
        """Returns the device that a stream says it is on."""

    def stream_handle(self, stream: Any) -> int | None:
        """Returns the handle of a stream, which may lack `__cuda_stream__`."""

    def borrows_handle(self, stream: Any) -> bool:
        """Whether the stream owns nothing, so that its handle may dangle."""
        return False


class Adapter(Protocol):
    """A library's current device and streams on the calling thread, once CUDA has started."""

    name: str

    def get_device(self) -> int:
        """The ordinal that the library would use now."""

    def follow_device(self, index: int) -> None:
        """Moves the library to a GPU whose context has been made current."""

    def restore_device(self, index: int) -> None:
        """Moves the library back, if it is elsewhere although the old context is current."""

    def get_stream(self, index: int) -> tuple[int, object]:
        """The current stream's handle, and the library's object for it."""

    def set_stream(self, stream: Stream) -> None:
        """Makes a stream the library's current one. The stream's context is current."""

    def save_stream(self, index: int) -> Any:
        """Returns whatever `restore_stream` needs, without creating a context."""

    def restore_stream(self, index: int, saved: Any) -> None:
        """Puts back what was saved. None stands for the state just after the import."""
