"""The session: what lives as long as the extension is loaded, and what unloading undoes.

A script has one too, with no shell. Contexts, streams and the fatal error belong to the process.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

RACES_EVERYWHERE = "races everywhere"  # a user of the checks, as GPUMagic.races is
RUNNER = "__gpumagic__"  # the name in builtins through which rewritten cells call gpumagic


class _Running(threading.local):
    """The cell that a thread is running. Subshells run cells side by side."""

    cell: int | None = None
    info: object = None  # IPython's description of it
    tree_is_due = False  # the next tree that IPython transforms is that cell's own


class Session:
    """The shell, its settings, and a list of what to undo."""

    def __init__(self) -> None:
        self.running = _Running()
        self.isolated = False  # whether this process is the worker of --isolate
        self.has_left_work = False  # some cell has, so a reloaded extension must look for it
        self.undo = contextlib.ExitStack()
        self._installed: set[Callable[[], object]] = set()
        self.open(None)

    def open(self, shell: Any) -> None:
        self.shell = shell
        self.namespace: dict[str, Any] = {} if shell is None else shell.user_ns
        self.fallback: str | None = None  # while it is None, the environment decides
        self.watch = False  # whether calls are watched outside guards too
        self.watch_was_requested = False  # by the user, rather than by loading the extension
        self.check = False  # whether they are checked there too
        self.keep_indices = True  # whether marked operations' indices are copied
        self.checks: set[object] = set()  # whatever has turned --check on, for every thread
        self.races: set[object] = set()  # those of them that want --races too
        self.race_memory = 64 << 20  # the most bytes of shadow memory for a launch
        self.nan_users: dict[object, int] = {}  # whatever has turned --nan on, with its thread
        # The GPU guards that are open on any thread, each with whether it lifts the budget.
        self.guards: dict[object, bool] = {}
        self.on_watching: list[Callable[[], object]] = []  # called when what is wanted has changed
        # While a panel is open, it gets each watched call's stream marks, and whether the call
        # is one to draw: it has marks of its own, is the first of coalesced ones, or has failed.
        self.on_call: Callable[[Any, bool], object] | None = None
        self.cell: int | None = None  # the newest that is running, on any thread
        self.headers: dict[int | None, str] = {}  # of the newest cells that ran under one
        self.cuda_started: str | None = None  # when, such as "in In[3]"
        self.cell_files: dict[str, int] = {}  # for cells that the shell's history lacks
        # Called around each whole cell. They stay empty until a GPU is in use.
        self.before_cell: list[Callable[[], object]] = []
        self.after_cell: list[Callable[[], object]] = []

    def is_watching(self) -> bool:
        return bool(self.watch or self.guards or self.checks)

    def close(self) -> None:
        self._installed.clear()
        self.undo.close()
        self.open(None)

    def once(self, install: Callable[[], object]) -> None:
        """Calls a function, unless this session has called it before."""
        if install not in self._installed:
            self._installed.add(install)
            install()

    def replace(self, owner: Any, name: str, value: object) -> None:
        """Sets an attribute until the session ends. A later replacement by others stays."""
        original = vars(owner).get(name, self)

        def put_back() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if original is self else setattr(owner, name, original)

        self.undo.callback(put_back)
        setattr(owner, name, value)


session = Session()


def inside_a_cell() -> bool:
    """Whether a cell's code is on this thread's stack, as under %%time or a nested run_cell."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "run_code" and code.co_filename.endswith("interactiveshell.py"):
            return True
        frame = frame.f_back
    return False
