"""`with annotate(...)`: a line of the user's in a failure's message stack."""

import functools
import sys
import threading
from types import FrameType

from ..core.backend import backend_for
from ..core.device import DeviceType
from ..core.errors import Error
from ..core.stream import Stream
from ..faults import attached
from ..marks import sites, tracker
from ..marks.sites import block_at
from .devices import current_device
from .section import Section


class _Annotation(Section):
    def __init__(self, text: str, frame: FrameType) -> None:
        super().__init__()
        self._text = text
        self._site = None if tracker.current() else block_at(frame)

    def _apply(self) -> None:
        self._before = sites.annotated.get()
        if around := tracker.current():
            self._pause(around)
            around.advance(None)
        self._undo.push("the annotations", functools.partial(sites.annotated.set, self._before))
        sites.annotated.set((self._text, *self._before))
        if around is not None:
            around.advance(self._statement)
        elif self._site is not None and (stream := _stream_in_use()):
            self._open_own_tracker(stream, self._site)

    def _finish(self, error: BaseException | None) -> None:
        if isinstance(error, Error) and not attached.is_explained(error):
            error.append_message(self._text)
        if self._around is not None:
            self._statement = self._around.statement
            sites.annotated.set(self._before)
            self._resume(step=error is None)


class annotate:
    """A block whose text is reported by whatever fails in it, or is launched in it and fails."""

    def __init__(self, text: str) -> None:
        self._text = str(text)
        self._open: list[_Annotation] = []

    def __enter__(self) -> None:
        block = _Annotation(self._text, sys._getframe(1))
        try:
            self._open.append(block)
            block.__enter__()
        except BaseException as error:
            block.leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        block = None
        try:
            block = self._innermost()
            block.__exit__(kind, error, traceback)
        except KeyboardInterrupt as interrupt:
            (block or self._innermost()).abandon(interrupt)
            raise
        finally:
            if block in self._open:
                self._open.remove(block)

    def _innermost(self) -> _Annotation:
        """Returns this thread's innermost open block, since threads may share the object."""
        return ([b for b in self._open[:] if b.thread == threading.get_ident()] or self._open)[-1]


def _stream_in_use() -> Stream | None:
    """Returns the current GPU's current stream, or None if that GPU is not in use yet."""
    # That is where a library's own launches go.
    cuda = backend_for(DeviceType.CUDA)
    in_use = cuda.in_use()
    return cuda.get_stream(device) if in_use and (device := current_device()) in in_use else None
