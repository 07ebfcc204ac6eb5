"""`gpumagic run`: a script or a module as Python would run it, with its GPU calls watched."""

import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import runpy
import shutil
import signal
import sys
import threading
import types
import zipfile
from collections.abc import Sequence
from typing import NoReturn

from .core.errors import UsageError, drop_own_frames
from .core.health import health
from .faults.repeats import Quiet
from .marks.sites import Site
from .nan import switch
from .runtime import children, pending, scripts
from .runtime.request import Request
from .runtime.scope import Scope
from .startup import gpumagic_imports

STANDARD_INPUT = "-"


def run(
    target: str,
    is_module: bool,
    arguments: Sequence[str],
    request: Request | None,
    switches: Sequence[str],
) -> int:
    """Runs the program and returns its exit status, or passes on its SystemExit or interrupt."""
    scripts.watch(nan="nan" in switches)  # with no guard, which would need a GPU
    children.pass_on(switches)
    children.import_everything()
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
        switch.finish()
        pending.finish_all(dead_too=False)
        if scope is not None and scope.stopwatch is not None:
            print(scope.stopwatch.text(), file=sys.stderr)
    except Exception as error:
        _show(error)
        if not _is_failure(leaving):
            return 2 if _is_bad_usage(error) else 1
    except KeyboardInterrupt as interrupt:
        _show(interrupt)
        sys.excepthook = lambda *_: None  # Python ends by SIGINT, and would show it again
        raise
    if leaving is not None and _is_failure(leaving):
        raise leaving
    return int(health.latest is not None)


def _is_failure(leaving: SystemExit | None) -> bool:
    """Whether Python would end with another status than 0. Only None and an int can give 0."""
    code = leaving.code if leaving else None
    return code is not None and not (isinstance(code, int) and code == 0)


def is_command(word: str) -> bool:
    """Whether the word names a program that Python could not run as a script."""
    if not shutil.which(word):
        return False
    if not os.path.isfile(word):
        return not os.path.exists(os.path.join(word, "__main__.py"))
    if not os.access(word, os.X_OK) or zipfile.is_zipfile(word):
        return False
    with open(word, "rb") as file:
        first = file.readline(200)
    return b"\0" in first or (
        first.startswith(b"#!") and bool(re.search(rb"[/ ](ba|z|da)?sh\s", first))
    )


def run_command(words: Sequence[str], switches: Sequence[str]) -> NoReturn:
    """Runs a command whose Python processes are watched."""
    children.pass_on(switches)
    become(words)


def become(words: Sequence[str]) -> NoReturn:
    """Becomes the command, so that its signals and its status are its own."""
    for number in (getattr(signal, name, None) for name in ("SIGPIPE", "SIGXFSZ")):
        if number is not None:  # Python ignores these, and a program would inherit that
            signal.signal(number, signal.SIG_DFL)
    os.execvp(words[0], list(words))


def _execute(main: types.ModuleType, target: str, is_module: bool) -> None:
    """Runs the script or the module in `main`, as Python would."""
    # It avoids `runpy.run_path`, which takes `__main__` away from threads and exit handlers.
    as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    working_directory = _working_directory()
    file = os.path.join(working_directory or "", target)
    if is_module:
        _hand_over_imports(working_directory)
        as_main(target)
    elif target == STANDARD_INPUT:
        source = sys.stdin.buffer.read()
        _hand_over_imports("")
        vars(main).update(
            __file__="<stdin>", __cached__=None, __loader__=importlib.machinery.BuiltinImporter
        )
        exec(compile(source, "<stdin>", "exec", dont_inherit=True), vars(main))
    elif pkgutil.get_importer(file) is not None:  # a folder or an archive
        _hand_over_imports(file)
        as_main("__main__", alter_argv=False)
    else:
        loader, code = _load_script(file)
        _hand_over_imports(os.path.dirname(os.path.realpath(file)))
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        exec(code, vars(main))


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return None


def _load_script(file: str) -> tuple[object, types.CodeType]:
    """Returns a script's loader and its code. The script may be source or a .pyc file."""
    source = importlib.machinery.SourceFileLoader("__main__", file)
    data = source.get_data(file)
    if not (file.endswith(".pyc") or data.startswith(importlib.util.MAGIC_NUMBER[:2])):
        return source, compile(data, file, "exec", dont_inherit=True)
    compiled = importlib.machinery.SourcelessFileLoader("__main__", file)
    code = compiled.get_code("__main__")
    assert code is not None
    return compiled, code


def _hand_over_imports(folder: str | None) -> None:
    """Gives the program the modules and the `sys.path` that Python would, with its folder first."""
    loaded = list(sys.modules)  # in the order in which their imports ended
    own = loaded[loaded.index("site") + 1 :] if "site" in loaded else loaded
    gpumagic_imports.hide([name for name in own if "." not in name])
    if sys.flags.safe_path:
        return
    # Python has put a folder there for this command, unless it was the deleted working directory.
    has_own_entry = _working_directory() is not None or "-m" not in sys.orig_argv[1:2]
    sys.path[: int(has_own_entry)] = [] if folder is None else [folder]


def _is_bad_usage(error: BaseException) -> bool:
    """Whether the error is about the flags: a UsageError with none of the program's frames."""
    return isinstance(error, UsageError) and error.__traceback__ is None


def _show(error: BaseException) -> None:
    drop_own_frames(error)
    if _is_bad_usage(error):
        print(f"gpumagic run: {error}", file=sys.stderr)
    else:
        # Python sets these before it shows an uncaught error, and exit handlers may read them.
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        Quiet(sys.excepthook).hook(type(error), error, error.__traceback__)  # a repeat too
