"""Puts a cell behind the pending cells that it must not race with."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

from ..core.backend import Event, backend_for
from ..core.device import DeviceType
from ..core.stream import Stream
from ..faults import notebook, variables
from . import mentions, pending


class Ordering:
    """`code` is the cell's, and tells which variables it mentions."""

    def __init__(self, code: types.CodeType | None = None) -> None:
        self._code = code
        self._at_start: dict[str, Any] = {}
        # What the host must wait for before it does more than launch.
        self.owed: list[pending.Pending | Event] = []

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return mentions.names_in(self._code) if self._code else frozenset()

    def mentioned(self) -> list[tuple[str, Any]]:
        """The data that the cell mentioned, as it was at the start and as it is now."""
        now = mentions.data(self._names, notebook.namespace)
        return [*self._at_start.items(), *now.items()]

    def begin(
        self,
        streams: Sequence[Stream],
        asynchronous: bool = False,
        after: Sequence[Stream] | None = None,
    ) -> None:
        """`streams` are the cell's own, and are current. An unguarded cell has none."""
        if asynchronous:
            self._at_start = mentions.data(self._names, notebook.namespace)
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
            others = []  # they would hold up cells that have nothing to do with these
        elif others:
            others += [s for name, s in variables.cuda_streams().items() if name in self._names]
            current = backend_for(DeviceType.CUDA).get_device()
            if all(stream.device != current for stream in others):
                self._wait_if_shared(behind)
        pending.hold_back([*streams, *others], behind)
        self.owed += behind

    def _wait_if_shared(self, behind: Sequence[pending.Pending]) -> None:
        """The current GPU has no context, and a wait on it would create one."""
        data = mentions.data(self._names, notebook.namespace)
        for each in behind:
            if data and each.shares(data):
                each.wait_on_host(DeviceType.CUDA)

    def catch_up(self) -> None:
        """No stream orders the host's own code, so the host waits for the CPU's streams."""
        owed, self.owed = self.owed, []
        for each in owed:
            if isinstance(each, pending.Pending):
                each.wait_on_host(DeviceType.CPU)
            else:
                each.wait()
        pending.check()


def _on_cpu(stream: Stream) -> bool:
    return stream.device.type is DeviceType.CPU
