"""`--time`: the streams' time and the host's, from one run."""

import math
import time
from collections.abc import Sequence

from ..backends.cuda import inventory, nvml
from ..core.backend import Event, backend_for
from ..core.device import DeviceType
from ..core.sizes import size_text
from ..core.stream import Stream
from ..faults import message_stack
from ..libraries.arrays import PoolUse
from ..libraries.torch import loaders
from ..memory import pools
from ..session import session

_SLACK = 0.1  # seconds that a wait may take by itself
_WORTH_ADVICE = 0.1  # seconds of the host's time
_PROFILE = "see where the CPU's time goes, with a profiler such as cProfile or torch.profiler"
_NVML_WINDOW = 1  # second, over which it averages at most


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


class Stopwatch:
    """The start and end of a block, on its streams and on the host."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        self._on_gpu = streams[0].device.type is DeviceType.CUDA
        self._before = self._pools()
        if self._on_gpu:
            session.once(loaders.count_passes)
        self._passes_before = loaders.passes_without_workers
        self._starts = self._record()
        self._began = time.perf_counter()
        self._ends: list[Event | None] | None = None

    def _record(self) -> list[Event | None]:
        """Records a timed event on each stream, or None for one in a graph capture."""
        # An event in a capture would join the graph, and has no time.
        pairs = [(backend_for(stream.device.type), stream) for stream in self._streams]
        return [None if b.is_capturing(s) else b.record(s, timed=True) for b, s in pairs]

    def stop(self) -> None:
        """Takes the end's readings, once. Call it when the host has queued all its work."""
        if self._ends is None:
            self._host = time.perf_counter() - self._began
            self._ends = self._record()
            self._after = self._pools()
            self._has_loaded_here = loaders.passes_without_workers > self._passes_before
            self._busy = (
                self._utilization() if self._on_gpu and self._host >= _NVML_WINDOW else None
            )

    def text(self, just_waited: bool = False) -> str:
        """Returns the times and the change in memory as text, once the streams' work has ended.

        `just_waited` says that the caller has just waited for all the GPUs' other work too.
        """
        whole = time.perf_counter() - self._began
        parts, longest = [], 0.0
        for stream, start, end in zip(self._streams, self._starts, self._ends or (), strict=True):
            taken = "n/a"
            if start and end:
                end.wait()
                if not math.isnan(seconds := end.seconds_since(start)):
                    taken, longest = _duration(seconds), max(longest, seconds)
            parts.append(taken if len(self._streams) == 1 else f"{taken} on {stream.device}")
        kind = "GPU" if self._on_gpu else "Stream"
        times = f"{kind} span: {', '.join(parts)}; host time: {_duration(self._host)}"
        advice = []
        if self._on_gpu and longest:
            verdict, gpu_waited = self._who_waited(longest)
            if just_waited and whole > max(longest, self._host) * 1.5 + _SLACK:
                verdict = f"other streams worked until {_duration(whole)}"
            elif gpu_waited and self._host >= _WORTH_ADVICE:
                advice = [
                    message_stack.remedy(loaders.ADVICE if self._has_loaded_here else _PROFILE)
                ]
            times += f"; {verdict}"
        if self._on_gpu and inventory.is_simulated():
            times += "; the GPU is simulated"
        return "\n".join([times, *self._memory(), *advice])

    def _who_waited(self, span: float) -> tuple[str, bool]:
        """Says which of the GPU and the CPU waited for the other, and whether the GPU may have."""
        # A span includes idle time, so only a long backlog or NVML tells which was slower.
        if span > self._host * 2 + 1e-3:
            return "the CPU waited for the GPU", False
        if self._busy is not None:
            busy = f"(GPU {self._busy}% busy as the host finished)"
            if self._busy >= 80:
                return f"the CPU waited for the GPU {busy}", False
            return f"the GPU waited for the CPU {busy}", True
        if span > self._host * 1.1 + 1e-3:
            return f"the GPU finished {_duration(span - self._host)} after the host", False
        return "the GPU waited for the CPU, or the CPU for each result", True

    def _utilization(self) -> int | None:
        ordinal = self._streams[0].device.index
        card = next((gpu.card for gpu in inventory.gpus() if gpu.ordinal == ordinal), None)
        return nvml.read(card).utilization if card else None

    def _pools(self) -> dict[tuple[str, int], PoolUse]:
        uses = pools.by_library() if self._on_gpu else ()
        return {(library, gpu): use for library, gpu, use in uses}

    def _memory(self) -> list[str]:
        """Returns a line on the change in GPU memory and its peaks, if there is any."""
        # The user's counter is never reset, so the peak is known only if it is a new record.
        net, peaks = 0, []
        for (library, gpu), use in self._after.items():
            before = self._before.get((library, gpu), PoolUse(0, 0))
            net += use.live - before.live
            if use.peak and use.peak > (before.peak or 0):
                peaks.append(f"; {library}'s peak on cuda:{gpu}: {size_text(use.peak)}")
        change = f"GPU memory: {'-' if net < 0 else '+'}{size_text(abs(net))}"
        return [change + "".join(peaks)] if net or peaks else []
