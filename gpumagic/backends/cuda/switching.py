"""The switcher, which keeps the driver and every library on one CUDA device and stream."""

import functools
import threading
from collections.abc import Sequence

from ...core import codes, ranks, resets
from ...core.backend import Undo
from ...core.device import DeviceType
from ...core.notices import say, say_once
from ...core.stream import PER_THREAD, Stream, is_destroyed, successor
from ...libraries import recognise, registry
from ...libraries.imports import when_imported
from ...libraries.jax import default_device as jax
from ...libraries.library import Adapter
from ...libraries.recognise import unless_dead
from ...session import session
from . import contexts, detect


class _Chosen(threading.local):
    """What this thread's guards have set, for a library that wakes inside them."""

    def __init__(self) -> None:
        self.device: int | None = None
        self.streams: dict[int, Stream] = {}  # by ordinal; the dict is replaced, never changed


class Switcher:
    """The CUDA backend's current device and streams. Only saving works before CUDA starts."""

    def __init__(self) -> None:
        self._chosen = _Chosen()
        self._adapters: tuple[Adapter, ...] = ()
        # The libraries' own streams that were current when their GPU was reset, by their ids.
        self._lost: dict[int, object] = {}
        resets.after.append(self._after_reset)

    def _after_reset(self, index: int) -> None:
        for adapter in self._adapters:
            handle, owner = adapter.get_stream(index)
            if handle > PER_THREAD:
                self._lost[id(owner)] = owner
        self._renew_streams()

    def _renew_streams(self) -> None:
        """Replaces the destroyed streams of this thread's guards, in every library."""
        for stream in self._chosen.streams.values():
            if is_destroyed(stream):
                with unless_dead():
                    new = successor(stream) or Stream("default", stream.device, contexts.LEGACY)
                    self.set_stream(new)

    def _find_libraries(self) -> None:
        """Arranges for each library's adapter to join the switcher."""
        # Each wakes now, or on the thread that first imports or starts its library.
        for library in registry.LIBRARIES:
            adapt = functools.partial(library.adapt, wake=self._wake, bind=contexts.bound)
            when_imported(library.module, adapt)

    def _wake(self, adapter: Adapter) -> None:
        if any(known.name == adapter.name for known in self._adapters):
            return
        self._adapters = (*self._adapters, adapter)
        if self._chosen.device is not None and (context := contexts.current()):
            with unless_dead():
                adapter.follow_device(contexts.ordinal_of(context))
        self._apply_streams(adapter)

    def _apply_streams(self, adapter: Adapter) -> None:
        for index, stream in self._chosen.streams.items():
            with unless_dead(), contexts.bound(index):
                adapter.set_stream(stream)

    def get_device(self) -> int:
        session.once(self._find_libraries)
        if context := contexts.current():
            return contexts.ordinal_of(context)
        return self._adapters[0].get_device() if self._adapters else 0

    def set_device(self, index: int) -> None:
        contexts.make_current(contexts.primary(index))
        self._chosen.device = index
        for adapter in self._adapters:
            adapter.follow_device(index)
        jax.follow(DeviceType.CUDA, index, contexts.kept)

    def save_device(self) -> Undo:
        session.once(self._find_libraries)
        chosen, context, index, libraries = self._chosen.device, 0, 0, {}
        if detect.cuda_started():
            context = contexts.current()
            with unless_dead():
                libraries = {adapter: adapter.get_device() for adapter in self._adapters}
            index = contexts.ordinal_of(context) if context else next(iter(libraries.values()), 0)
        restore_jax, moment = jax.save(), resets.now()

        def undo() -> None:
            self._chosen.device = chosen
            restore_jax()
            if detect.cuda_started():
                self._restore_device(
                    0 if resets.since(index, moment) else context, index, libraries
                )

        return undo

    def _restore_device(self, context: int, index: int, libraries: dict[Adapter, int]) -> None:
        # CuPy binds a context once per thread and device, and would not bind this one again.
        rebind = not context and contexts.is_active(index)
        with unless_dead():
            contexts.make_current(contexts.primary(index) if rebind else context)
            for adapter in self._adapters:
                _put_back(adapter, libraries.get(adapter, index))

    def reset(self, indices: Sequence[int]) -> None:
        session.once(self._find_libraries)
        for adapter in self._adapters:
            _restore_streams(adapter, indices, {})
        self._restore_device(0, 0, {})

    def get_stream(self, index: int) -> Stream | tuple[int, object] | None:
        """A guard's stream, a library's own if the user has set one since, or None."""
        session.once(self._find_libraries)
        self._renew_streams()
        chosen = self._chosen.streams.get(index)
        for adapter in self._adapters:
            handle, owner = adapter.get_stream(index)
            is_own = handle != (chosen.handle if chosen else contexts.LEGACY)
            if is_own and id(owner) not in self._lost:
                return handle, owner
        return chosen

    def set_stream(self, stream: Stream) -> None:
        index = stream.device.ordinal
        self._chosen.streams = self._chosen.streams | {index: stream}
        if self._adapters:
            with contexts.bound(index):
                for adapter in self._adapters:
                    adapter.set_stream(stream)

    def save_streams(self, indices: Sequence[int]) -> Undo:
        session.once(self._find_libraries)
        chosen = self._chosen.streams
        adapters = self._adapters if detect.cuda_started() else ()
        saved = {adapter: {i: adapter.save_stream(i) for i in indices} for adapter in adapters}

        def undo() -> None:
            others = {i: s for i, s in self._chosen.streams.items() if i not in indices}
            self._chosen.streams = others | {i: s for i, s in chosen.items() if i in indices}
            for adapter in self._adapters if detect.cuda_started() else ():
                _restore_streams(adapter, indices, saved.get(adapter, {}))
                if adapter not in saved:  # it woke inside the guard, and an outer one still holds
                    self._apply_streams(adapter)
            self._renew_streams()

        return undo


def _restore_streams(adapter: Adapter, indices: Sequence[int], saved: dict[int, object]) -> None:
    for index in indices:
        with unless_dead():
            adapter.restore_stream(index, saved.get(index))


def _put_back(adapter: Adapter, index: int) -> None:
    try:
        stayed = adapter.get_device()
        if stayed == index:
            return
        was_active = contexts.is_active(index)
        adapter.restore_device(index)
    except Exception as error:
        if recognise.cuda_code(error) not in (codes.OUT_OF_MEMORY, codes.DEVICE_UNAVAILABLE):
            raise
        stayed = adapter.get_device()
        say(f"{adapter.name} stays on cuda:{stayed}: cuda:{index} has no room for a context.")
        return
    if not was_active and contexts.is_active(index):
        how = f"the script with gpumagic run --device {stayed}"
        if ranks.engine() is not None:
            how = "%px %device local first"
        elif session.namespace:
            how = f"the whole notebook under %device {stayed}"
        say_once(
            "context for restoring",
            f"restoring {adapter.name}'s device created a context on cuda:{index}. "
            f"To leave that GPU alone, run {how}",
        )
