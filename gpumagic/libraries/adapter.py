"""What a library with a device and a stream of its own must provide."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..core.stream import Stream

# Makes a GPU's context current for a block, and tells no library.
Bind = Callable[[int], AbstractContextManager[object]]


class Adapter(Protocol):
    """It is used only once CUDA has started, and acts on the calling thread."""

    name: str

    def get_device(self) -> int:
        """The ordinal that the library would use now."""

    def follow_device(self, index: int) -> None:
        """Called after that GPU's context was made current."""

    def restore_device(self, index: int) -> None:
        """Called if the library is elsewhere after the old context came back."""

    def get_stream(self, index: int) -> tuple[int, object]:
        """The current stream's handle, and the library's object for it."""

    def set_stream(self, stream: Stream) -> None:
        """Called with the stream's context current."""

    def save_stream(self, index: int) -> Any:
        """Whatever `restore_stream` needs. Creates no context."""

    def restore_stream(self, index: int, saved: Any) -> None:
        """Puts back what was saved. None stands for the state just after the import."""
