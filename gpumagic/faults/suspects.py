"""Suspects: what was seen to be able to run work on the GPU without marks."""

import sys
import threading
import traceback
from collections.abc import Collection
from typing import NamedTuple

from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..marks import stacks, stream_variables
from ..session import session

_MOST_NAMED = 4


class Suspects(NamedTuple):
    """The streams, threads and GPUs that may have had work without marks, in words."""

    streams: list[str]
    threads: list[str]
    gpus: list[str]

    def names(self) -> list[str]:
        return [*self.streams, *self.threads, *self.gpus]


def beside(marked: Collection[tuple[Device, int]], gpus: Collection[Device]) -> Suspects:
    """Returns the streams, threads and GPUs that may have had work without marks.

    `marked` holds the streams whose work the marks cover, and `gpus` are those in question.
    """
    seen = {
        (each.device, each.handle): f'stream "{each.name}"'
        for each in backend_for(DeviceType.CUDA).streams_in_use()
    }
    for name, stream in stream_variables.cuda_streams(nested=True).items():
        seen[stream.device, stream.handle] = f"the stream in {name}"
    # By handle alone, since a dead context does not say which GPU a stream is on.
    handles = {handle for _, handle in marked if handle}
    streams = [
        text
        for (device, handle), text in seen.items()
        if device in gpus and handle not in handles and (device, handle) not in marked
    ]
    if streams[_MOST_NAMED:]:
        streams[_MOST_NAMED:] = ["other streams"]
    others = [str(gpu) for gpu in gpus if all(gpu != device for device, _ in marked)]
    return Suspects(streams, _threads(), [f"other GPUs ({', '.join(others)})"] if others else [])


def _threads() -> list[str]:
    """Names the other threads that are in the middle of the notebook's own code."""
    frames = sys._current_frames()
    return [
        f'thread "{thread.name}"'
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and (top := frames.get(thread.ident or 0))
        if top.f_code.co_name not in stacks.WAITS  # it waits for this thread's backward pass
        if any(frame.f_globals is session.namespace for frame, _ in traceback.walk_stack(top))
    ][:_MOST_NAMED]
