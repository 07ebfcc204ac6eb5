"""Wraps the functions of a loaded extension as watched calls."""

import ctypes
import functools
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...session import session
from ..default_stream import ordered_with_guard
from ..hook_points import Arguments, HookPoint, Keywords, Kind, Launch, NativeCall, Target, Watch
from ..library import lineage
from . import held
from .builds import Build
from .redirection import Redirection

_TAKES_ANY_ARGUMENTS = 3  # METH_VARARGS | METH_KEYWORDS

_attached: dict[Path, Redirection] = {}


def attach(path: Path, module: Any, watch: Watch) -> None:
    """Watches the library at that path, and the functions of its module if it has one."""
    if ": cuda_compile " not in path.with_name("build.ninja").read_text():
        return
    session.once(_detach_at_the_end)
    if (path := path.resolve()) not in _attached:
        _attached[path] = Redirection(Build(path), watch)
    redirection = _attached[path]
    for name, value in list(vars(module).items()) if module else ():
        # A module that is loaded again has its wrappers already.
        if isinstance(value, types.BuiltinFunctionType) and not callable(value.__self__):
            wrapper = _watched(value, f"{module.__name__}.{name}", redirection, watch)
            session.replace(module, name, _as_a_builtin(wrapper, value))
    redirection.turn(bool(session.checks))


def redirect_all(on: bool) -> None:
    for redirection in _attached.values():
        redirection.turn(on)


def _detach_at_the_end() -> None:
    session.undo.callback(_attached.clear)
    session.undo.callback(redirect_all, False)


class _FunctionCall(Launch):
    """A call whose launches are not redirected."""

    def why_not_substituted(self) -> str:
        return str(self.kernel.obstacle)

    def could_be_checked(self) -> bool:
        return not self.kernel.obstacle


def _watched(function: Any, name: str, redirection: Redirection, watch: Watch) -> Any:
    torch = sys.modules["torch"]

    def locate(args: Arguments, kwargs: Keywords) -> Target | None:
        if not torch.cuda.is_initialized():
            return None
        # The C++ may well move to its tensors' GPU, and the current one may not be in use.
        tensors = (each for each in (*args, *kwargs.values()) if "torch.Tensor" in lineage(each))
        with torch._C.DisableTorchFunction():
            gpu = next((t.get_device() for t in tensors if t.is_cuda), torch._C._cuda_getDevice())
        if not torch._C._cuda_hasPrimaryContext(gpu):
            return None
        return name, gpu, torch._C._cuda_getCurrentRawStream(gpu), None

    def describe(args: Arguments, kwargs: Keywords) -> Launch:
        return _FunctionCall(name, redirection, ())

    native = NativeCall(name, redirection.runtime.cudaPeekAtLastError, lambda: redirection.is_on)
    call = ordered_with_guard(functools.partial(held.call, function), lambda *_: True)
    return watch(call, HookPoint(Kind.KERNEL, ("torch",), locate, describe, native=native))


class _Method(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _as_a_builtin(wrapper: Callable[..., Any], original: Any) -> Any:
    """Returns a built-in function that calls the wrapper, and otherwise passes for the original.

    A Python function would become a method in a class, and torch.compile would trace into it.
    """
    owner, doc = original.__self__, original.__doc__
    if signature := original.__text_signature__:
        doc = f"{original.__name__}{signature}\n--\n\n{doc or ''}"
    # A built-in function passes its owner first, so PyObject_Call calls that owner.
    call = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
    method = _Method(original.__name__.encode(), call, _TAKES_ANY_ARGUMENTS, doc and doc.encode())
    members = {"__call__": staticmethod(wrapper), "__module__": type(owner).__module__}
    members |= {"method": method, "__reduce_ex__": staticmethod(owner.__reduce_ex__)}
    if isinstance(owner, types.ModuleType):
        stand_in = type("module", (types.ModuleType,), members)(owner.__name__)
    else:
        stand_in = type(type(owner).__name__, (), members)()
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    make = kind(("PyCFunction_NewEx", ctypes.pythonapi))
    return make(ctypes.addressof(method), stand_in, original.__module__)
