"""What a value is, whichever library it is from. None of the value's own code runs."""

import functools
import types
from collections.abc import Iterable
from typing import Any

from ..core import codes
from ..core.errors import Error, LaunchError
from . import error_text
from .library import BuildError, Library, Mistake, class_lineage
from .registry import LIBRARIES, library_of

_ARRAY_PROTOCOL = "__cuda_array_interface__"


def of(value: object) -> Library:
    kind: type = type(value)
    return library_of(kind)


def cuda_code(error: BaseException) -> int | None:
    """Returns the CUDA code behind an error. NO_CODE says only a probe can tell, as for cuBLAS."""
    if isinstance(error, LaunchError):
        return error.code
    # Older versions raise a plain RuntimeError, which any of them may own.
    asked = LIBRARIES if type(error) is RuntimeError else [of(error)]
    code = next((c for each in asked if (c := each.errors.error_code(error)) is not None), None)
    # Our own errors may quote CUDA's words.
    is_foreign = isinstance(error, Exception) and not isinstance(error, Error)
    return error_text.code_in_any_words(error) if code is None and is_foreign else code


def compile_errors(error: BaseException) -> list[str] | None:
    return of(error).errors.compile_errors(error)


def build_errors(error: BaseException) -> Iterable[BuildError] | None:
    found = (library.errors.build_errors(error) for library in LIBRARIES)
    return next((each for each in found if each is not None), None)


def mistake(error: BaseException) -> Mistake | None:
    asked = LIBRARIES if type(error) in (RuntimeError, AssertionError, ValueError) else [of(error)]
    return next(filter(None, (library.errors.mistake(error) for library in asked)), None)


def kind_of_holder(value: object) -> str:
    """Returns "model" or "optimizer" for a value that is one, and else an empty string."""
    kinds = class_lineage(type(value))  # type: ignore[arg-type]
    return "model" if "torch.Module" in kinds else "optimizer" if "torch.Optimizer" in kinds else ""


def may_be_failure(error: BaseException) -> bool:
    """Whether an exception may have something to do with a device."""
    own = isinstance(error, LaunchError) or mistake(error) is not None
    is_a_compilers = compile_errors(error) is not None or build_errors(error) is not None
    return own or is_a_compilers or cuda_code(error) is not None


class unless_dead:
    """A block that ends quietly if CUDA, asked by any library, answers with a fatal error."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return error is not None and cuda_code(error) in codes.FATAL


def kernel_name(function: Any) -> str:
    name = of(function).watching.kernel_name(function) or getattr(function, "__name__", None)
    name = name or getattr(function, "name", None)
    if not isinstance(name, str) and hasattr(function, "func"):  # functools.partial
        return kernel_name(function.func)
    return name if isinstance(name, str) else type(function).__name__


@functools.lru_cache(maxsize=1024)
def _from_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def is_gpu_array(value: object) -> bool:
    kind: type = type(value)
    if (known := library_of(kind).memory.is_gpu_array(value)) is not None:
        return known
    if _from_class(kind, _ARRAY_PROTOCOL) is not None:
        return True
    return dict.__contains__(attributes(value), _ARRAY_PROTOCOL)


def attributes(value: object) -> dict[str, Any]:
    """Returns an instance's own dict, or an empty one if reading it could run code."""
    kind: type = type(value)
    getter = _from_class(kind, "__dict__")
    is_plain = type(getter) is types.GetSetDescriptorType and not issubclass(kind, type)
    return getter.__get__(value) if is_plain else {}


def is_stream(value: object) -> bool:
    kind: type = type(value)
    return is_stream_type(kind)


@functools.lru_cache(maxsize=1024)
def is_stream_type(kind: type) -> bool:
    listed = not class_lineage(kind).isdisjoint(library_of(kind).streams)
    return listed or _from_class(kind, "__cuda_stream__") is not None


def stream_handle(stream: Any) -> int:
    if (handle := of(stream).stream_handle(stream)) is None:
        protocol = stream.__cuda_stream__
        _version, handle = protocol() if callable(protocol) else protocol
    return int(getattr(handle, "value", handle) or 0)  # it may be a ctypes value


def is_tool(value: object) -> bool:
    """Whether it is a library's stream, kernel, function, scalar or the like, and no data."""
    kind: type = type(value)
    endings = (*library_of(kind).tools, ".cython_function_or_method")
    return is_stream_type(kind) or any(name.endswith(endings) for name in class_lineage(kind))
