"""The order of cells: each goes behind the pending cells that it must not race with."""

import functools
import types
from collections.abc import Sequence
from typing import Any

from ..backends.cuda import driver
from ..core.backend import Event, backend_for
from ..core.device import DeviceType
from ..core.stream import Stream
from ..libraries import recognise
from ..marks import stream_variables
from ..memory.walk import Search
from ..session import session
from . import pending, references

_MOST_OBJECTS = 20_000


class Ordering:
    """One cell's place behind the pending ones. Its `code` tells which variables it uses."""

    def __init__(self, code: types.CodeType | None = None) -> None:
        self._code = code
        self._at_start: dict[str, Any] = {}
        # The GPU arrays inside `_at_start`, since the cell may take them out of their containers.
        self.arrays: list[object] = []
        # What the host must wait for before it does more than launch.
        self.owed: list[pending.Pending | Event] = []

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return references.names_in(self._code) if self._code else frozenset()

    def mentioned(self) -> list[tuple[str, Any]]:
        """The data that the cell mentioned, as it was at the start and as it is now."""
        now = references.data(self._names, session.namespace)
        return [*self._at_start.items(), *now.items()]

    def streams(self) -> list[Stream]:
        """The CUDA streams in the variables that the cell uses."""
        if not driver.ready():
            return []
        return list(stream_variables.cuda_streams(nested=True, names=self._names).values())

    def begin(
        self,
        streams: Sequence[Stream],
        asynchronous: bool = False,
        after: Sequence[Stream] | None = None,
    ) -> None:
        """Puts the cell behind the pending work that it must not race with.

        `streams` are the cell's own, and are current. An unguarded cell has none.
        """
        if asynchronous:
            self._at_start = references.data(self._names, session.namespace)
            search = Search(session.namespace, _MOST_OBJECTS)
            self.arrays = list(search.find(self._at_start.items(), recognise.is_gpu_array))
        if after is not None:
            self._behind_streams(streams, after)
        elif behind := pending.running():
            if asynchronous:
                behind = [each for each in behind if each.shares(self._at_start)]
            self._behind_cells(streams, behind, asynchronous)
        only_launches_may_go_on = asynchronous and all(_on_cpu(stream) for stream in streams)
        if self.owed and not only_launches_may_go_on:
            self.catch_up()

    def _behind_streams(self, streams: Sequence[Stream], after: Sequence[Stream]) -> None:
        for other in after:
            backend = backend_for(other.device.type)
            for stream in streams:
                if stream.device.type is other.device.type:
                    backend.order(stream, other)
            if _on_cpu(other) or all(_on_cpu(stream) for stream in streams):
                self.owed.append(backend.record(other))

    def _behind_cells(
        self, streams: Sequence[Stream], behind: Sequence[pending.Pending], asynchronous: bool
    ) -> None:
        others = pending.current_gpu_streams(behind)
        if others and asynchronous and not all(_on_cpu(stream) for stream in streams):
            others = self.streams()  # the current ones would hold up unrelated cells
        elif others:
            if self._may_escape(others):
                self._wait_if_shared(behind)
            others += self.streams()
        pending.hold_back([*streams, *others], behind)
        # After Ctrl-C, an unguarded cell may be the one that frees a launch which hangs.
        self.owed += [each for each in behind if streams or not each.interrupted]

    def _may_escape(self, held_back: Sequence[Stream]) -> bool:
        """Whether the cell may use a stream, or a context, that it has yet to make."""
        current = backend_for(DeviceType.CUDA).get_device()
        makes_streams = self._code and references.may_make_streams(self._code, session.namespace)
        return bool(makes_streams) or all(stream.device != current for stream in held_back)

    def _wait_if_shared(self, behind: Sequence[pending.Pending]) -> None:
        data = references.data(self._names, session.namespace)
        for each in behind:
            if data and each.shares(data):
                each.wait_on_host(DeviceType.CUDA)

    def catch_up(self) -> None:
        """Waits on the host for the work in `owed`, and raises a pending cell's failure."""
        # No stream orders the host's own code, so the host waits for the CPU's streams.
        owed, self.owed = self.owed, []
        for each in owed:
            if isinstance(each, pending.Pending):
                each.wait_on_host(DeviceType.CPU)
            else:
                each.wait()
        pending.check()


def _on_cpu(stream: Stream) -> bool:
    return stream.device.type is DeviceType.CPU
