"""Keeps gpumagic's own imports apart from those of the program that it watches.

A program may have its own `signal.py` or `logging.py`, in any folder that it puts on `sys.path`.
So the modules that only gpumagic has imported are taken out of `sys.modules`. When the program
imports such a name, Python searches as usual, and the module comes back if it finds the same file.

A child imports this file before anything else, so it imports only what is built into Python.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_hidden: "dict[str, dict[str, ModuleType]]" = {}  # each package's modules, by its name
_machinery = sys.modules["_frozen_importlib_external"]


def spec_from_later_finders(
    finder: object, name: str, path: "Sequence[str] | None"
) -> "ModuleSpec | None":
    """Returns the spec that Python would find if that finder, and those before it, gave none."""
    finders: list[Any] = sys.meta_path[:]
    for each in finders[finders.index(finder) + 1 :] if finder in finders else finders:
        spec: ModuleSpec | None = each.find_spec(name, path) if hasattr(each, "find_spec") else None
        if spec is not None:
            return spec
    return None


def _origin(module: object) -> "str | None":
    return getattr(getattr(module, "__spec__", None), "origin", None)


def _take_out(package: str) -> "dict[str, ModuleType]":
    names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}


def hide(packages: "Collection[str]") -> None:
    """Takes those top-level modules out of `sys.modules`, until the program imports them."""
    for name in packages:
        is_a_file = _origin(sys.modules.get(name)) not in (None, "built-in", "frozen")
        if is_a_file and name not in ("gpumagic", "__main__"):
            _hidden[name] = _take_out(name)
    if not any(isinstance(each, _HiddenModules) for each in sys.meta_path):
        sys.meta_path.insert(0, _HiddenModules())


def _bring_back(package: str) -> None:
    """Puts a package back, with the hidden modules that its own import would have loaded."""
    modules = _hidden.pop(package, {})
    sys.modules.update(modules)
    for module in modules.values():
        for value in list(getattr(module, "__dict__", {}).values()):
            name = value.__name__.partition(".")[0] if type(value) is type(sys) else ""
            if name in _hidden and name not in sys.modules:
                _bring_back(name)


class _HiddenModules:
    """Finds a hidden module, if the program's import leads to the same file."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: object = None
    ) -> "ModuleSpec | None":
        if name not in _hidden or target is not None:
            return None
        spec, module = spec_from_later_finders(self, name, path), _hidden[name][name]
        if spec is not None and spec.origin == _origin(module):
            spec.loader = _Reuse(module, spec.loader)  # type: ignore[assignment]
        return spec


class _Reuse:
    """A loader that gives a hidden module back, without running its code again."""

    def __init__(self, module: "ModuleType", loader: "Any") -> None:
        self._module, self._spec, self._loader = module, module.__spec__, loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "ModuleSpec") -> "ModuleType | None":
        # Unlike an import, a program's own call of module_from_spec wants a fresh module.
        if sys._getframe(2).f_code.co_name == "_load_unlocked":
            return self._module
        spec.loader = self._loader
        module: ModuleType | None = self._loader.create_module(spec)
        return module

    def exec_module(self, module: "ModuleType") -> None:
        if module is not self._module:
            self._loader.exec_module(module)
            return
        module.__spec__ = self._spec
        _bring_back(module.__name__)


class _StartupPath:
    """Finds one thread's top-level modules without the folders that the program has added."""

    def __init__(self, folders: "list[str]") -> None:
        self._folders, self._thread = folders, _thread.get_ident()
        self.asked: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: object = None
    ) -> "ModuleSpec | None":
        if path is not None or _thread.get_ident() != self._thread:
            return None
        self.asked.add(name)
        if name in sys.builtin_module_names or sys.modules["_imp"].is_frozen(name):
            return None
        spec: ModuleSpec | None = _machinery.PathFinder.find_spec(name, self._folders)
        return spec


def load_privately(load: "Callable[[], object]", folders: "list[str]") -> None:
    """Calls `load` with Python's own modules in sight, and hides whatever it has imported.

    `folders` is `sys.path` as it was before the program began.
    """
    programs = {}
    for name in getattr(sys, "stdlib_module_names", frozenset()).intersection(sys.modules):
        origin = _origin(sys.modules[name])
        if not (origin and os.path.isabs(origin)):
            continue
        pythons = _machinery.PathFinder.find_spec(name, folders)
        if pythons is not None and pythons.origin != origin:
            programs.update(_take_out(name))
    finder = _StartupPath(folders)
    sys.meta_path.insert(0, finder)
    try:
        load()
    finally:
        sys.meta_path.remove(finder)
        hide(finder.asked)
        sys.modules.update(programs)
