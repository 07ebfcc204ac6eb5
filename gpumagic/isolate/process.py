"""The worker process, as the notebook sees it. It stays warm, and never outlives the kernel."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path

from ..backends.cuda import detect, inventory
from ..core.notices import say
from ..session import session
from . import protocol
from .arena import Arena

_WAKE = 0.1  # seconds
_MOST_BETWEEN_CELLS = 100_000  # bytes of output
_LAST_WORDS = 16_000  # bytes
_START = (
    "import sys; sys.path.append(sys.argv.pop(1)); from gpumagic.isolate.worker import main; main()"
)


class Worker:
    """A worker process, with its pipes and its shared memory."""

    def __init__(self, visible: str | None) -> None:
        self.visible = visible
        self.inbox, self.outbox = Arena(), Arena()
        self._parent = os.getpid()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._messages: queue.SimpleQueue[bytes | BaseException | None] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._spawned = threading.Event()
        self._room: int | None = None  # for output, while no cell runs
        self.files: dict[str, int] = {}  # the user's modules, with the time of their last edit
        threading.Thread(target=self._run, name="gpumagic-worker", daemon=True).start()

    def _run(self) -> None:
        """Spawns the worker and reads its messages.

        It spawns here, since Linux kills the worker when the thread that started it ends.
        """
        env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        env |= {} if self.visible is None else {"CUDA_VISIBLE_DEVICES": self.visible}
        package = str(Path(__file__).parents[2])
        arguments = [package, str(self._parent), self.inbox.token, self.outbox.token]
        shared = [] if sys.platform == "win32" else [self.inbox.descriptor, self.outbox.descriptor]
        try:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=env,
                pass_fds=shared,
                start_new_session=True,  # Ctrl-C is the notebook's to handle
            )
        except OSError as error:
            self._messages.put(error)
            return
        finally:
            self._spawned.set()
        assert process.stdout is not None
        with process.stdout:
            while data := protocol.receive(process.stdout):
                room = self._room
                if room is not None:
                    self._room = room - len(data)
                if room is None or room >= len(data):
                    self._messages.put(data)
        self._messages.put(None)
        process.wait()

    @property
    def alive(self) -> bool:
        self._spawned.wait()
        return self._parent == os.getpid() and bool(self._process and self._process.poll() is None)

    def rest(self, files: dict[str, int]) -> None:
        """Notes a cell's files once it has ended well, and limits the output until the next."""
        self._room, self.files = _MOST_BETWEEN_CELLS, files | self.files

    def send(self, job: protocol.Job) -> None:
        room, self._room = self._room, None
        if room is not None and room < 0:
            say("some of what the isolated worker printed between cells was dropped.")
        if self.alive and self._process and self._process.stdin:
            with contextlib.suppress(OSError):  # `receive` reports its death
                protocol.send(job, self._process.stdin)

    def receive(self) -> object:
        """Returns the next message, or None if the worker has died."""
        while True:
            was_alive = self.alive  # a child of the worker may keep the pipe open
            with contextlib.suppress(queue.Empty):
                data = self._messages.get(timeout=_WAKE)
                if isinstance(data, BaseException):
                    raise data
                return data and pickle.loads(data)
            if not was_alive:
                return None

    def post_mortem(self) -> tuple[int, str]:
        """Returns the worker's exit status, and the end of what it wrote to its own stderr."""
        assert self._process is not None
        status = self._process.wait()
        self._stderr.seek(max(os.fstat(self._stderr.fileno()).st_size - _LAST_WORDS, 0))
        return status, self._stderr.read().decode(errors="replace")

    def kill(self, others: int | None) -> None:
        """Kills the worker. `others` is the signal for the processes that its cells started."""
        self._spawned.wait()
        if self._process is not None and self._parent == os.getpid():
            with contextlib.suppress(OSError):
                if others is not None and sys.platform != "win32":
                    os.killpg(self._process.pid, others)
            self._process.kill()
            self._process.wait()
            with contextlib.suppress(OSError):
                if self._process.stdin:
                    self._process.stdin.close()
        for resource in (self.inbox, self.outbox, self._stderr):
            resource.close()


_worker: Worker | None = None


def _visible_devices() -> str | None:
    """Returns the worker's CUDA_VISIBLE_DEVICES.

    It must number the GPUs as this process does, whatever the variable says by now.
    """
    if detect.cuda_started():
        inventory.refresh()
        uuids = [gpu.uuid for gpu in inventory.gpus() if gpu.card and gpu.uuid]
        if uuids and len(uuids) == inventory.count():
            return ",".join(uuids)
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def warm() -> Worker:
    global _worker
    visible = _visible_devices()
    is_stale = _worker is not None and _worker.files != edit_times(_worker.files)
    if _worker is None or _worker.visible != visible or not _worker.alive or is_stale:
        replace()
        _worker = Worker(visible)
        session.once(_stop_at_the_end)
    return _worker


def _stop_at_the_end() -> None:
    atexit.register(stop)
    session.undo.callback(atexit.unregister, stop)
    session.undo.callback(stop)


def edit_times(files: Iterable[str]) -> dict[str, int]:
    return {file: os.stat(file).st_mtime_ns if os.path.exists(file) else 0 for file in files}


def replace(interrupted: bool = False) -> None:
    """Ends the worker alone. Ctrl-C reaches what it started too, as it does in a plain cell."""
    _end(signal.SIGINT if interrupted else None)


def stop() -> None:
    _end(signal.SIGTERM)


def _end(others: int | None) -> None:
    global _worker
    worker, _worker = _worker, None
    if worker is not None:
        worker.kill(others)
