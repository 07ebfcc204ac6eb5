"""The C++ extensions that PyTorch's `load_inline` and `load` build, on Linux.

Watching only wraps a module's functions. Its native launches are redirected while --check is on.
"""

import functools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...core import bugs
from ...core.errors import drop_own_frames
from ...session import session
from ..hook_points import Watch
from ..library import BuildError, Errors, Library, Watching


def _attach(path: str, module: Any, watch: Watch) -> None:
    from . import attaching

    with bugs.contained("a C++ extension is not watched"):
        attaching.attach(Path(path), module, watch)


def _is_loaded_by_a_package() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_back and re.match(r"torch\.|gpumagic\.", str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return "-packages/" in frame.f_code.co_filename


def _attach_to_earlier_ones(watch: Watch) -> None:
    """Finds the libraries that were loaded before gpumagic, by the build file beside them."""
    values = [*session.namespace.values(), *sys.modules.values()]
    modules = {vars(each).get("__file__"): each for each in values if type(each) is type(sys)}
    for path in set(re.findall(r"(?m) (/.*\.so)$", Path("/proc/self/maps").read_text())):
        if "-packages/" not in path and Path(path).with_name("build.ninja").exists():
            _attach(path, modules.get(path), watch)


class ExtensionWatching(Watching):
    """How the calls of an extension are watched and checked."""

    def intercept(self, module: Any, watch: Watch) -> None:
        if sys.platform != "linux" or sys.modules["torch"].version.cuda is None:
            return
        original = module._import_module_from_library

        @functools.wraps(original)
        def import_module(name: str, folder: str, *args: Any, **kwargs: Any) -> Any:
            try:
                loaded = original(name, folder, *args, **kwargs)
            except BaseException as error:
                drop_own_frames(error)
                raise
            if not _is_loaded_by_a_package():
                # A library of operators comes back as its path.
                _attach(f"{folder}/{name}.so", None if isinstance(loaded, str) else loaded, watch)
            return loaded

        session.replace(module, "_import_module_from_library", import_module)
        if module.JIT_EXTENSION_VERSIONER.entries:
            _attach_to_earlier_ones(watch)

    def follow_checks(self, module: Any, on: bool) -> None:
        if attaching := sys.modules.get(f"{__name__}.attaching"):
            attaching.redirect_all(on)


class ExtensionErrors(Errors):
    """How a failed build is recognised."""

    def build_errors(self, error: Any) -> Iterable[BuildError] | None:
        if type(error) is not RuntimeError or not str(error).startswith("Error building extension"):
            return None
        from . import build_errors

        return build_errors.of(error)


class Extensions(Library):
    """What is known about PyTorch's C++ extensions."""

    name, module, packages = "torch.utils.cpp_extension", "torch.utils.cpp_extension", ()

    watching = ExtensionWatching()
    errors = ExtensionErrors()
