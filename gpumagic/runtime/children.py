"""Watching in the Python processes that a program starts, by way of their environment."""

import importlib
import os
import pkgutil
import sys
import threading
from pathlib import Path

from . import scripts

_CHECK = "GPUMAGIC_CHECK_CHILDREN"
_NAN = "GPUMAGIC_NAN_IN_CHILDREN"
_LAZY_PACKAGES = ("backends", "libraries", "watching", "checks", "faults", "nan")
_LAZY_DEPENDENCIES = ("psutil", "pynvml")
_STARTUP = str(Path(__file__).parents[1] / "startup")


def pass_on(check: bool, nan: bool) -> None:
    """Makes every later Python child watch its GPU calls, and perhaps check them."""
    paths = [each for each in [os.environ.get("PYTHONPATH", "")] if each]
    if _STARTUP not in "".join(paths).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *paths])
    if check:
        os.environ[_CHECK] = "1"
    if nan:
        os.environ[_NAN] = "1"


def start(is_forked: bool) -> None:
    """Begins to watch in a child, which is about to import a GPU library."""
    if sys.argv[:1] == ["-c"] and any("from gpumagic." in each for each in sys.orig_argv[:4]):
        return  # gpumagic's own children set themselves up
    import_everything()
    hook, thread_hook = sys.excepthook, threading.excepthook
    scripts.watch(check=os.environ.get(_CHECK) == "1", nan=os.environ.get(_NAN) == "1")
    # A hook that the program has set by now stays. A fatal fault is then reported at the exit.
    if hook is not sys.__excepthook__:
        sys.excepthook = hook
    if thread_hook is not threading.__excepthook__:
        threading.excepthook = thread_hook
    if is_forked:
        scripts.report_when_threads_end()


def import_everything() -> None:
    """Imports what watching would import later, when the program's modules may hide Python's."""
    for package in _LAZY_PACKAGES:
        folder = str(Path(_STARTUP).with_name(package))
        for module in pkgutil.walk_packages([folder], f"gpumagic.{package}."):
            importlib.import_module(module.name)
    for name in _LAZY_DEPENDENCIES:
        importlib.import_module(name)
