"""The process that runs isolated cells, in a shell of its own with gpumagic loaded."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import faulthandler
import importlib
import io
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ..core.errors import Error
from ..faults import attached, output, uncaught
from ..faults.explain import explain
from ..memory import pools
from ..runtime import pending
from ..session import RUNNER, session
from . import protocol
from .arena import Arena
from .finalizers import Finalizers
from .results import Inputs

_PR_SET_PDEATHSIG = 1


class _Channel:
    """The pipes to the notebook, taken away from the standard descriptors."""

    def __init__(self) -> None:
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while data := protocol.receive(self._incoming):
            self.jobs.put(data)
        os._exit(0)  # the notebook has gone, perhaps in the middle of a cell

    def send(self, message: object) -> None:
        if os.getpid() != self._pid:  # a forked child would garble the pipe
            if isinstance(message, protocol.Text):
                os.write(1 if message.stream == "stdout" else 2, message.text.encode())
            return
        with self._lock:
            protocol.send(message, self._outgoing)


class _Forwarded(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, channel: _Channel, name: str, descriptor: int) -> None:
        self._channel, self._name, self._descriptor = channel, name, descriptor

    def write(self, text: str) -> int:
        self._channel.send(protocol.Text(self._name, str(text)))
        return len(text)

    def fileno(self) -> int:
        return self._descriptor


class _KeepsTheValue(DisplayHook):
    """A display hook that keeps the value, which the notebook displays once it has come back."""

    value: object = None

    def __call__(self, result: object = None) -> None:
        self.value = None if self.quiet() else result  # type: ignore[no-untyped-call]


class _Publisher(DisplayPublisher):
    channel: _Channel

    def publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        passed: dict[str, Any] = {
            name: options[name] for name in ("transient", "update") if name in options
        }
        self.channel.send(
            protocol.Display("publish", {"data": data, "metadata": metadata, **passed})
        )

    def clear_output(self, wait: bool = False) -> None:
        self.channel.send(protocol.Display("clear_output", {"wait": wait}))


class _Shell(InteractiveShell):
    traceback: list[str]

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        """Keeps the traceback for the notebook, and prints any that was kept before."""
        # Only the last one is the cell's. A magic may have swallowed an earlier one.
        self.flush_traceback()
        self.traceback = list(stb)

    def flush_traceback(self) -> None:
        if self.traceback:
            print("\n".join(self.traceback), file=sys.stderr)
        self.traceback = []

    def enable_gui(self, gui: object = None) -> None:
        """Does nothing. Inline plots ask for this, and need no event loop."""


def _die_with(parent: int) -> None:
    """Has Linux kill this process when its parent ends."""
    # That works while C code holds the GIL too, which would keep the listener from noticing.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(0)


def main() -> None:
    parent, inbox, outbox = sys.argv[1:]
    del sys.argv[1:]
    _die_with(int(parent))
    faulthandler.enable(os.dup(2))
    channel = _Publisher.channel = _Channel()
    sys.stdout, sys.stderr = _Forwarded(channel, "stdout", 1), _Forwarded(channel, "stderr", 2)
    session.isolated = True
    shell: Any = _Shell.instance(
        config=Config(HistoryManager={"enabled": False}),
        displayhook_class=_KeepsTheValue,
        display_pub_class=_Publisher,
    )
    shell.traceback = []
    shell.display_formatter.active_types = shell.display_formatter.format_types
    shell.extension_manager.load_extension("gpumagic")
    output.attach(channel)
    boxes, pristine = (Arena(inbox), Arena(outbox)), dict(shell.user_ns)
    while True:
        finalizers, kept = Finalizers(), list[Inputs]()
        outcome = _run(shell, pickle.loads(channel.jobs.get()), *boxes, finalizers, kept)
        output.flush()
        channel.send(outcome)
        if isinstance(outcome, protocol.Success):
            with finalizers.muted():
                for name in set(shell.user_ns) - set(pristine):
                    del shell.user_ns[name]
                shell.user_ns.update(pristine)
                shell.displayhook.value = shell.last_execution_result = None
                kept.clear()
            pools.release()  # the notebook needs the GPU's memory more
        else:
            threading.Event().wait()  # for its end, with no copy finalized


def _adopt_process_state(shell: Any, job: protocol.Job) -> None:
    job.process_state.adopt()
    for name in job.submodules:
        with contextlib.suppress(Exception):  # unpickling names the variable that needed it
            importlib.import_module(name)
    shell.compile.flags = job.future_flags
    shell.execution_count = job.cell or 0
    if shell.colors != job.colors:
        shell.run_line_magic("colors", job.colors)


def _run(
    shell: Any,
    job: protocol.Job,
    inbox: Arena,
    outbox: Arena,
    finalizers: Finalizers,
    kept: list[Inputs],
) -> object:
    inputs = None
    try:
        _adopt_process_state(shell, job)
        getattr(builtins, RUNNER).cells.default_header.start("", job.request)
        inputs = Inputs(job.inputs, inbox, shell.user_ns, finalizers)
        kept.append(inputs)
        error = _run_cell(shell, job.text)
        if error is None:
            return _succeed(shell, inputs, outbox, job)
    except Exception as raised:
        explain(raised)
        error = raised
        if isinstance(raised, Error):
            shell.traceback = [f"{type(raised).__name__}: {raised}"]
        else:
            shell.showtraceback()
    if isinstance(error, Error) and type(error).__module__ == Error.__module__:
        stand_by = error
    else:  # the notebook may be unable to load its class
        stand_by = Error(f"{type(error).__name__}: {error}")
    return protocol.Failure(
        stand_by=stand_by,
        traceback=shell.traceback,
        error=inputs.payload_of_error(error) if inputs else None,
        report=attached.report_of(error),
        screen=uncaught.screen_for(error) if attached.is_explained(error) else None,
    )


def _run_cell(shell: Any, text: str) -> BaseException | None:
    result = shell.run_cell(text, store_history=True)
    error: BaseException | None = result.error_before_exec or result.error_in_exec
    return error


def _succeed(shell: Any, inputs: Inputs, outbox: Arena, job: protocol.Job) -> protocol.Success:
    shell.flush_traceback()
    pending.finish_all()  # the cell may have used other GPUs than its own
    return inputs.outcome(shell.displayhook.value, outbox, job)
