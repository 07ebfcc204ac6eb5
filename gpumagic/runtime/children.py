"""Watching in the Python processes that a program starts, by way of their environment."""

import importlib.machinery
import os
import pkgutil
import sys
from collections.abc import Collection
from pathlib import Path

from . import scripts

_CHECK = "GPUMAGIC_CHECK_CHILDREN"
_NEEDED_LATER = ("backends", "libraries", "watching", "checks", "faults")
_STARTUP = str(Path(__file__).parents[1] / "startup")


def pass_on(check: bool) -> None:
    """Makes every later Python child watch its GPU calls, and perhaps check them."""
    paths = [each for each in [os.environ.get("PYTHONPATH", "")] if each]
    if _STARTUP not in "".join(paths).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *paths])
    if check:
        os.environ[_CHECK] = "1"


def start(before: Collection[str]) -> None:
    """Begins to watch in a child. `before` are the modules that it had without gpumagic."""
    if sys.argv[0] == "-c" and any("from gpumagic." in each for each in sys.orig_argv[:4]):
        return  # gpumagic's own children set themselves up
    scripts.watch(check=os.environ.get(_CHECK) == "1")
    script = sys.argv[0]
    unshadow(
        "" if script in ("", "-c", "-m") else os.path.dirname(os.path.realpath(script)), before
    )


def unshadow(folder: str, before: Collection[str]) -> None:
    """Forgets each module that gpumagic has imported, if the program's folder has its own."""
    if sys.flags.safe_path:
        return
    finder, path = importlib.machinery.PathFinder, [folder or os.getcwd()]
    if any(finder.find_spec(name, path) for name in sys.stdlib_module_names):
        # What gpumagic would import later must get Python's own modules, so it does so now.
        for package in _NEEDED_LATER:
            prefix = f"gpumagic.{package}."
            for module in pkgutil.walk_packages([str(Path(_STARTUP).with_name(package))], prefix):
                importlib.import_module(module.name)
    for name in [each for each in sys.modules if "." not in each and each not in before]:
        origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
        own = finder.find_spec(name, path)
        is_first = origin in (None, "built-in", "frozen") or name in ("gpumagic", "__main__")
        if own and own.origin and own.origin != origin and not is_first:
            for each in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[each]
