"""Python stacks, kept as code and line numbers, and put into words only for a report."""

import contextlib
import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection
from types import CodeType, FrameType
from typing import NamedTuple

from ..libraries.registry import LIBRARIES
from ..session import session

Stack = tuple[tuple[CodeType, int], ...]  # code and line, innermost first

# The packages whose frames say nothing about the user's program.
PLUMBING = frozenset(
    {"gpumagic", "gpumagic_simulator", "IPython", "ipykernel", "ipyparallel"}
    | {"asyncio", "cProfile", "contextlib", "importlib", "multiprocessing", "runpy", "threading"}
)
WAITS = {each.waits_in: PLUMBING.union(each.packages) for each in LIBRARIES if each.waits_in}
_CHILD = "multiprocessing.process"
_TIMERS = {"cupyx.profiler._time", "triton.testing"}


class _Packages(dict[object, str]):
    """The top-level package of each module's name."""

    def __missing__(self, module: object) -> str:
        package = self[module] = str(module).partition(".")[0]
        return package


packages = _Packages()


class Walk(NamedTuple):
    """A stack as it was found."""

    stack: Stack
    in_cell: bool  # its last frame is the running cell's own
    timed: bool  # a timer such as timeit is among the callers
    thread: str | None = None  # such as `thread "w"`, if neither a cell nor a script led to it


def walk(frame: FrameType | None, hidden: Collection[str] = PLUMBING, follow: bool = True) -> Walk:
    """Returns the stack from a frame out to the cell or the thread's start, without `hidden`."""
    stack, timed, module, namespace = [], False, None, session.namespace
    depth, task = 0, None  # of the outermost cell so far, and of an asyncio task's start
    while frame is not None:
        code, scope = frame.f_code, frame.f_globals
        module = scope.get("__name__")
        if module in _TIMERS or code.co_name == "timeit":
            timed = True
        if packages[module] not in hidden:
            stack.append((code, frame.f_lineno))
            if scope is namespace and code.co_name[0] == "<":
                if _is_cell(code):
                    if not runs_a_file():
                        return Walk(tuple(stack), True, timed)
                    depth = len(stack)
                elif _starts_an_applied_function(frame):
                    return Walk(tuple(stack[:-1]), False, timed)
        elif module == "gpumagic.run" or (module == _CHILD and code.co_name == "_bootstrap"):
            break  # where a script's stack begins, or a child process's
        elif module == "asyncio.events" and namespace and task is None:
            task = len(stack)
        frame = frame.f_back
    if depth:
        return Walk(tuple(stack[:depth]), True, timed)
    if task is not None and module != "threading":  # the frames below are the kernel's own loop
        return Walk(tuple(stack[:task]), False, timed, "an asyncio task or callback")
    if module == "threading":
        return Walk(tuple(stack), False, timed, f'thread "{threading.current_thread().name}"')
    if follow and threading.get_ident() != threading.main_thread().ident:
        # A library's own thread works for the one that waits for it, as autograd's does.
        waiting = [f for f in sys._current_frames().values() if f.f_code.co_name in WAITS]
        if len(waiting) == 1:
            outer = walk(waiting[0], WAITS[waiting[0].f_code.co_name], follow=False)
            return outer._replace(stack=(*stack, *outer.stack), thread=None)
    return Walk(tuple(stack), False, timed)


def _starts_an_applied_function(frame: FrameType) -> bool:
    """Whether it is the line that an ipyparallel engine generates to call a function."""
    if frame.f_code.co_filename != "<string>" or frame.f_back is None:
        return False
    return packages[frame.f_back.f_globals.get("__name__")] == "ipyparallel"


def of_traceback(error: BaseException, hidden: Collection[str]) -> Walk:
    """Returns the stack at which an error was raised, without the frames of `hidden`."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if packages[frame.f_globals.get("__name__")] not in hidden
        and not _starts_an_applied_function(frame)
    ]
    if not frames:
        return Walk((), False, False)
    # A traceback reaches only as far out as the error has come so far.
    outer = walk(frames[0][0], hidden)
    inner = [(frame.f_code, line) for frame, line in reversed(frames)]
    return outer._replace(stack=(*inner, *outer.stack[1:]))


def runs_a_file() -> bool:
    """Whether the running cell is running a file's cells, as `%run job.ipynb` does."""
    result = session.shell and session.shell.displayhook.exec_result
    return bool(result and result.info.silent and session.running.cell)


def _is_cell(code: CodeType) -> bool:
    # Not the body of %time, nor an exec.
    return code.co_name.startswith(("<module>", "<cell line")) and (
        code.co_filename in linecache.cache
    )


def short_path(file: str) -> str:
    """Returns the path from the working directory, or from the folder it was imported from."""
    folders = []
    for folder in ("", *sys.path):
        with contextlib.suppress(FileNotFoundError):  # the working directory has been deleted
            folders.append(os.path.join(os.path.abspath(str(folder)), ""))
    inside = [file.removeprefix(folder) for folder in folders if file.startswith(folder)]
    return min(inside, key=len, default=file)


@functools.cache
def _standard_library() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), "<frozen"


def is_installed(file: str) -> bool:
    """Whether it is a part of Python or of an installed package."""
    in_packages = "-packages" in file and re.search(r"[/\\](site|dist)-packages[/\\]", file)
    return bool(in_packages) or file.startswith(_standard_library())
