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
        self._is_due = False
        try:
            self._imports.load_privately(self._watch, self._folders)
        except (ImportError, SyntaxError) as error:
            sys.stderr.write(f"gpumagic: {sys.executable} is not watched: {error}\n")
        # From the start again, since watching has put a finder of its own there.
        spec: ModuleSpec | None = self._imports.spec_from_later_finders(None, name, path)
        return spec

    def _watch(self) -> None:
        __import__("gpumagic.runtime.children")
        sys.modules["gpumagic.runtime.children"].start(is_forked=os.getpid() != self._process)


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
