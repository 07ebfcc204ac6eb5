"""Watching in the Python processes that a program starts, by way of their environment."""

import importlib
import os
import pkgutil
import sys
import threading
from collections.abc import Collection
from pathlib import Path

from . import scripts

_SWITCHES = "GPUMAGIC_SWITCHES_IN_CHILDREN"
_LAZY_PACKAGES = ("backends", "libraries", "watching", "checks", "faults", "nan")
_LAZY_DEPENDENCIES = ("psutil", "pynvml")
_STARTUP = str(Path(__file__).parents[1] / "startup")


def pass_on(switches: Collection[str]) -> None:
    """Makes every later Python child watch its GPU calls, with those keywords of `watch`."""
    paths = [each for each in [os.environ.get("PYTHONPATH", "")] if each]
    if _STARTUP not in "".join(paths).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *paths])
    os.environ[_SWITCHES] = " ".join({*os.environ.get(_SWITCHES, "").split(), *switches})


def start(is_forked: bool) -> None:
    """Begins to watch in a child, which is about to import a GPU library."""
    if sys.argv[:1] == ["-c"] and any("from gpumagic." in each for each in sys.orig_argv[:4]):
        return  # gpumagic's own children set themselves up
    import_everything()
    hook, thread_hook = sys.excepthook, threading.excepthook
    scripts.watch(**dict.fromkeys(os.environ.get(_SWITCHES, "").split(), True))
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
