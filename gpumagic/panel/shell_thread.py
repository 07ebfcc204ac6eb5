"""The panel's work that may call CUDA, and so runs on the shell's thread."""

import collections
import threading
from collections.abc import Callable
from typing import Any

from ..marks.stream_marks import StreamMarks
from ..memory import pools
from ..runtime import activity, marked_runs, pending
from ..session import inside_a_cell, session
from . import poller

cell_running = False
_shell: Any = None
_jobs: collections.deque[Callable[[], None]] = collections.deque()


def attach(shell: Any) -> None:
    """Follows the shell's cells. A panel needs no `%load_ext` for that."""
    global _shell, cell_running
    if _shell is None and shell is not None:
        _shell, cell_running = shell, _on_it() and inside_a_cell()
        shell.events.register("pre_run_cell", _before)
        shell.events.register("post_run_cell", _after)
        session.undo.callback(detach)


def detach() -> None:
    global _shell, cell_running
    if _shell is not None:
        _shell.events.unregister("pre_run_cell", _before)
        _shell.events.unregister("post_run_cell", _after)
    _shell, cell_running, activity.pools = None, False, None
    _jobs.clear()
    session.on_call = None
    marked_runs.end_all()


def between_cells(job: Callable[[], None]) -> None:
    """Runs the job on the shell's thread, as soon as no cell is running."""
    # Any thread may ask. A comm's handler can be on a subshell's thread, beside a cell.
    if job not in _jobs:
        _jobs.append(job)
    if _on_it():
        _run_jobs()
    elif loop := getattr(getattr(_shell, "kernel", None), "io_loop", None):
        loop.add_callback(_run_jobs)


def sample() -> None:
    """Publishes the current device and the pools' figures. Starts no CUDA."""
    activity.publish()
    try:
        read = {gpu: (use.live, use.cached) for gpu, use in pools.sample().items()}
        activity.pools = (activity.pools or {}) | read  # a dead GPU keeps its last figures
    except Exception:  # a library in a bad state must not add a traceback to every cell
        activity.pools = None


def note_call(marks: StreamMarks, is_drawn: bool) -> None:
    """Brings the current device and the timeline up to date at a watched call."""
    # Each thread has a device of its own. A tight loop's calls ask only if it may have changed.
    if (is_drawn or marks.device != activity.device) and _on_it():
        activity.publish_device()
    if is_drawn:
        marked_runs.note_call(marks, _on_it())


def retire_ended_cells() -> None:
    """Records the fault of an --async cell now, and not only when the next cell ends."""
    if pending.exists():
        pending.retire()
        sample()


def _on_it() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_jobs() -> None:
    while _jobs and not cell_running:
        _jobs.popleft()()


def _announce(running: bool) -> None:
    global cell_running
    cell_running = running
    session.on_call = note_call if poller.wanted() else None
    for panel in poller.panels():
        panel.cell_running(running)
    poller.wake()


def _before(info: Any) -> None:
    if _on_it() and not inside_a_cell():
        _announce(True)


def _after(result: Any) -> None:
    if not _on_it() or inside_a_cell():
        return
    marked_runs.end_all(getattr(result, "error_in_exec", None))
    if poller.wanted():
        sample()
    else:
        activity.pools = None
    _announce(False)
    _run_jobs()
