"""Python imports this as it starts, in each child of `gpumagic run`. It may be any Python 3.

It loads nothing until the child imports a GPU library, since most children never do.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

GPU_LIBRARIES = frozenset(
    ["cupy", "torch", "numba", "triton", "jax", "cuda", "pycuda", "tensorflow", "warp", "rmm"]
)


class _FirstGpuImport:
    """Starts watching just before the first GPU library is imported."""

    def __init__(self, imports: "Any") -> None:
        self._imports = imports
        self._folders = sys.path[:]
        self._process = os.getpid()
        self._is_due = True

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: object = None
    ) -> "ModuleSpec | None":
        if not (self._is_due and name in GPU_LIBRARIES):
            return None
        spec: ModuleSpec | None = self._imports.spec_from_later_finders(self, name, path)
        if spec is not None:
            # Python holds its global import lock here, so importing now could deadlock.
            spec.loader = _WatchFirst(spec.loader, self)  # type: ignore[assignment]
        return spec

    def start(self, name: str) -> "Any":
        """Starts watching, once. Returns the loader that the library gets from then on."""
        if self._is_due:
            self._is_due = False
            try:
                self._imports.load_privately(self._watch, self._folders)
            except Exception as error:
                sys.stderr.write(f"gpumagic: {sys.executable} is not watched: {error}\n")
        # From the start again, since watching has put a finder of its own there.
        return self._imports.spec_from_later_finders(None, name, None).loader

    def _watch(self) -> None:
        __import__("gpumagic.runtime.children")
        sys.modules["gpumagic.runtime.children"].start(is_forked=os.getpid() != self._process)


class _WatchFirst:
    """A loader that starts watching, and then hands its module to the real loader."""

    def __init__(self, loader: "Any", finder: _FirstGpuImport) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "Any") -> "Any":
        spec.loader = self._loader = self._finder.start(spec.name)
        return self._loader and self._loader.create_module(spec)  # a namespace package has none

    def exec_module(self, module: "Any") -> None:
        if self._loader is not None:
            self._loader.exec_module(module)


def _start() -> None:
    imports = __import__("gpumagic_imports")
    del sys.modules["gpumagic_imports"]
    folder, own = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != folder]
    try:
        __import__(__name__)  # the one that this hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)  # which the import system expects to find
        sys.meta_path.insert(0, _FirstGpuImport(imports))


if __name__ == "sitecustomize":
    _start()
