"""What CuPy has loaded into each module. A header or a .ptx file may change on disk afterwards."""

import contextlib
import functools
import os
import sys
import types
from typing import Any

from ...core.errors import drop_own_frames
from ...session import session

_files: dict[object, bytes | None] = {}  # by CuPy's Module, which CuPy itself keeps too


def image_of(module: Any) -> bytes | None:
    """Returns the cubin or the PTX that a module was loaded from, or None if that was not seen."""
    return getattr(module, "image", None) or _files.get(module)


@functools.cache
def _recording(base: Any) -> type:
    class Module(base):  # type: ignore[misc]
        """A module that keeps the image that it has loaded."""

        def load(self, image: bytes) -> None:
            super().load(image)
            self.image = image

    return Module


def _is_newer_than_this_process(path: str) -> bool:
    import psutil

    return bool(os.stat(path).st_ctime >= psutil.Process().create_time())


def _has_started(cupy: Any) -> bool:
    """Whether CUDA has started in this process. Asking starts nothing."""
    try:
        cupy.cuda.driver.ctxGetCurrent()
    except RuntimeError:  # CUDA_ERROR_NOT_INITIALIZED, or there is no driver
        return False
    return True


def record(cupy: Any) -> None:
    """Records what CuPy loads from now on, until the session ends."""
    compiler, raw = sys.modules["cupy.cuda.compiler"], sys.modules["cupy._core.raw"]
    members = vars(compiler.function) | {"Module": _recording(cupy.cuda.Module)}
    session.replace(compiler, "function", types.SimpleNamespace(**members))

    # CuPy loads a file once, and remembers the module. It may have done so before this hook.
    get_module = raw._get_raw_module
    may_have_loaded = _has_started(cupy)

    @functools.wraps(get_module)
    def get_raw_module(code: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            module = get_module(code, path, *args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise
        if path and module not in _files:
            _files[module] = None
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if not (may_have_loaded and _is_newer_than_this_process(path)):
                    _files[module] = file.read()
        return module

    session.replace(raw, "_get_raw_module", get_raw_module)
