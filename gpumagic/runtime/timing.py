"""`--time`: the streams' time and the host's, from one run."""

import time
from collections.abc import Sequence

from ..core.backend import Event, backend_for
from ..core.device import DeviceType
from ..core.stream import Stream


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


class Stopwatch:
    """The start and end of a block, on its streams and on the host."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        self._starts = self._record()
        self._began = time.perf_counter()
        self._ends: list[Event | None] | None = None

    def _record(self) -> list[Event | None]:
        """An event in a graph capture would join the graph, and has no time."""
        pairs = [(backend_for(stream.device.type), stream) for stream in self._streams]
        return [None if b.is_capturing(s) else b.record(s, timed=True) for b, s in pairs]

    def stop(self) -> None:
        """The host has queued all its work."""
        if self._ends is None:
            self._host = time.perf_counter() - self._began
            self._ends = self._record()

    def text(self) -> str:
        """Once the streams' work has ended."""
        parts = []
        for stream, start, end in zip(self._streams, self._starts, self._ends or (), strict=True):
            if start and end:
                end.wait()
            taken = _duration(end.seconds_since(start)) if start and end else "n/a"
            parts.append(taken if len(self._streams) == 1 else f"{taken} on {stream.device}")
        kind = "GPU" if self._streams[0].device.type is DeviceType.CUDA else "Stream"
        return f"{kind} time: {', '.join(parts)}; host time: {_duration(self._host)}"
