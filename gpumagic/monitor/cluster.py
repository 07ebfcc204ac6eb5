"""The latest reading of each engine of a cluster, with at most one request to it under way."""

import dataclasses
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from ..core.errors import UsageError
from .engine import REQUEST
from .records import EngineStatus
from .snapshot import Status

PATIENCE = 2.0  # seconds without an answer, after which a reading is stale
_INTERVAL = 1.0  # seconds between a panel's requests to one engine
_SERVE = "__import__('importlib').import_module('gpumagic.monitor.engine').serve()"


@dataclass
class _Engine:
    address: str
    shown: EngineStatus
    serving: bool = False
    request: str | None = None
    asked: float = float("-inf")


class Watcher:
    """One client's readings. Any thread may use it, and it does not keep the client alive."""

    def __init__(self, client: Any) -> None:
        from .link import Link

        self._client = weakref.ref(client)
        self._link = Link(client)
        self._lock = threading.Lock()
        self._engines: dict[int, _Engine] = {}

    def read(self) -> tuple[EngineStatus, ...]:
        """Asks every engine now, and waits up to PATIENCE for all of them together."""
        with self._lock:
            self._receive(0)
            self._follow_membership()
            for engine in self._present():
                self._ask(engine)
            deadline = time.monotonic() + PATIENCE
            while time.monotonic() < deadline and any(
                engine.request and not _overdue(engine) for engine in self._present()
            ):
                self._receive(0.05)
            return self._shown()

    def poll(self) -> tuple[EngineStatus, ...]:
        """What has arrived so far. Asks again where that is due, and waits for no engine."""
        with self._lock:
            self._receive(0)
            self._follow_membership()
            for engine in self._present():
                # The hub records each attempt to start serving, so only `read` repeats one.
                refused = not engine.serving and engine.shown.state == "unavailable"
                if not refused and time.monotonic() - engine.asked >= _INTERVAL:
                    self._ask(engine)
            return self._shown()

    def _present(self) -> list[_Engine]:
        return [engine for engine in self._engines.values() if engine.shown.state != "gone"]

    def _follow_membership(self) -> None:
        from .link import engines_of

        client = self._client()
        registered = None if client is None else engines_of(client)
        for number, address in (registered or {}).items():
            if number not in self._engines or self._engines[number].address != address:
                self._engines[number] = _Engine(address, EngineStatus(number))
        why = "The client is closed." if registered is None else "It has left the cluster."
        for engine in self._present():
            if engine.shown.id not in (registered or {}):
                engine.request = None
                engine.shown = dataclasses.replace(engine.shown, state="gone", problem=why)

    def _ask(self, engine: _Engine) -> None:
        if engine.request is None:
            engine.asked = time.monotonic()
            if engine.serving:
                engine.request = self._link.control(engine.address, REQUEST)
            else:
                engine.request = self._link.evaluate(engine.address, _SERVE)

    def _receive(self, seconds: float) -> None:
        waiting = {engine.request: engine for engine in self._present()}
        for request, reply in self._link.replies(seconds):
            if (engine := waiting.get(request)) is None:
                continue
            engine.request = None
            if reply["status"] == "error":
                engine.shown = _unavailable(engine.shown, f"{reply['ename']}: {reply['evalue']}")
            elif "reading" in reply:
                engine.shown = _answered(engine.shown, reply)
            else:  # it has begun to serve, or a failed cell made it drop its queue
                engine.serving = reply["status"] == "ok"
                self._ask(engine)
                waiting[engine.request] = engine

    def _shown(self) -> tuple[EngineStatus, ...]:
        for engine in self._present():
            if _overdue(engine):
                why = "It is busy or has died: it does not answer."
                engine.shown = dataclasses.replace(engine.shown, state="silent", problem=why)
        return tuple(self._engines[number].shown for number in sorted(self._engines))


def _overdue(engine: _Engine) -> bool:
    return engine.request is not None and time.monotonic() - engine.asked >= PATIENCE


def _answered(before: EngineStatus, reply: dict[str, Any]) -> EngineStatus:
    try:
        status = Status.from_dict(reply["reading"])
    except (KeyError, TypeError, ValueError):
        return _unavailable(before, "its gpumagic is of another version")
    return EngineStatus(
        before.id, "live", None, reply["host"], reply["rank"], reply["time"], status
    )


def _unavailable(before: EngineStatus, error: str) -> EngineStatus:
    problem = f"It cannot report: {error}"
    if error == "ModuleNotFoundError: No module named 'gpumagic'":
        problem = "gpumagic is not installed on this engine."
    return dataclasses.replace(before, state="unavailable", problem=problem)


_watchers: weakref.WeakKeyDictionary[Any, Watcher] = weakref.WeakKeyDictionary()
_watchers_lock = threading.Lock()


def watcher_of(client: Any) -> Watcher:
    """Returns the client's one watcher, so that all views share its readings and requests."""
    if not any(kind.__module__ == "ipyparallel.client.client" for kind in type(client).__mro__):
        raise UsageError(
            f"cluster= takes an ipyparallel Client, not {type(client).__name__}. "
            "Get one with: client = ipyparallel.Cluster(n=2).start_and_connect_sync()"
        )
    from .link import engines_of

    with _watchers_lock:
        if client not in _watchers:
            if engines_of(client) is None:
                raise UsageError("This client is closed. Connect a new one, and pass that.")
            _watchers[client] = Watcher(client)
        return _watchers[client]
