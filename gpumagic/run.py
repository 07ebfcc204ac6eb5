"""`gpumagic run`: a script or a module as Python would run it, with its GPU calls watched."""

import builtins
import contextlib
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
import types
from collections.abc import Sequence

from .core.errors import UsageError, drop_own_frames
from .faults import history
from .faults.repeats import Quiet
from .marks.sites import Site
from .runtime import pending, scripts
from .runtime.request import Request
from .runtime.scope import Scope


def run(target: str, is_module: bool, arguments: Sequence[str], request: Request | None) -> int:
    """Runs the program and returns its exit status, or passes on its SystemExit or interrupt."""
    scripts.watch()
    sys.argv[:] = [target, *arguments]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    scope = None if request is None else Scope(request, Site(None, target))
    leaving: SystemExit | None = None
    try:
        with scope or contextlib.nullcontext():
            try:
                _execute(main, target, is_module)
            except SystemExit as raised:  # its queued work is still to be checked
                leaving = raised
            threading._shutdown()  # type: ignore[attr-defined]  # joins them, as Python does next
        pending.finish_all(dead_too=False)
        if scope is not None and scope.stopwatch is not None:
            print(scope.stopwatch.text(), file=sys.stderr)
    except Exception as error:
        _show(error)
        if leaving is None or not leaving.code:
            return 2 if _is_bad_usage(error) else 1
    except KeyboardInterrupt as interrupt:
        _show(interrupt)
        sys.excepthook = lambda *_: None  # Python ends by SIGINT, and would show it again
        raise
    if leaving is not None and leaving.code:
        raise leaving
    return int(history.fatal() is not None)


def _execute(main: types.ModuleType, target: str, is_module: bool) -> None:
    """Runs the script or the module in `main`, as Python would."""
    # It avoids `runpy.run_path`, which takes `__main__` away from threads and exit handlers.
    as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        _put_first_on_path(os.getcwd())
        as_main(target)
    elif pkgutil.get_importer(target) is not None:  # a folder or an archive
        _put_first_on_path(os.path.abspath(target))
        as_main("__main__", alter_argv=False)
    else:
        file = os.path.abspath(target)
        _put_first_on_path(os.path.dirname(os.path.realpath(file)))
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def _put_first_on_path(folder: str) -> None:
    """Puts the folder first on `sys.path`, in place of the entry made for this command."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _is_bad_usage(error: BaseException) -> bool:
    """Whether the error is about the flags: a UsageError with none of the program's frames."""
    return isinstance(error, UsageError) and error.__traceback__ is None


def _show(error: BaseException) -> None:
    drop_own_frames(error)
    if _is_bad_usage(error):
        print(f"gpumagic run: {error}", file=sys.stderr)
    else:
        Quiet(sys.excepthook).hook(type(error), error, error.__traceback__)  # a repeat too
