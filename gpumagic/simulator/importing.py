"""Changes a module as soon as it has been loaded, before any other module has seen it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def after_import(wanted: str, change: Callable[[Any], object]) -> None:
    if wanted in sys.modules:
        change(sys.modules[wanted])
        return

    class Finder:
        def find_spec(
            self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == wanted else None
            if spec is None or spec.loader is None:
                return None
            run = spec.loader.exec_module

            def run_and_change(module: ModuleType) -> None:
                run(module)
                change(module)

            spec.loader.exec_module = run_and_change  # type: ignore[method-assign]
            return spec

    # Behind the other finders, which may be waiting for that module too.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder())
