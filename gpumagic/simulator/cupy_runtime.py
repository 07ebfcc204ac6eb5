"""Puts the model in the place of the CUDA runtime that CuPy links statically.

The rest of CuPy reaches that runtime through the C function pointers that one Cython module
publishes. They are redirected as soon as it is loaded, before any other module has copied them.
"""

import ctypes
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from . import native
from .cupy_calls import RuntimeCalls
from .importing import after_import
from .model import Machine
from .native import Function
from .status import Refusal

_MODULE = "cupy_backends.cuda.api.runtime"
_RETURN_THEIR_STATUS = ("streamQuery", "eventQuery")
_FORMAT = {"int": "i", "unsigned int": "I", "size_t": "k", "intptr_t": "l", "PyObject *": "O"}
_PRELUDE = """
#include <Python.h>
struct optional { int given, first; };
static double number(PyObject *result, double failure) {
    if (!result) return failure;
    double value = result == Py_None ? 0 : PyFloat_AsDouble(result);
    Py_DECREF(result);
    return value;
}
"""


def _forwarder(name: str, signature: str) -> str | None:
    """C source of a function that has this Cython signature and calls `target_<name>`."""
    returns, _, listed = signature.removesuffix(")").partition("(")
    declared, formats, values = [], "", ""
    for position, kind in enumerate(listed.split(", ")):
        if kind in _FORMAT:
            declared.append(f"{kind} p{position}")
            formats += _FORMAT[kind]
            values += f", p{position}"
        elif kind.endswith("__pyx_skip_dispatch"):
            declared.append(kind)
        elif kind.endswith("__pyx_optional_args"):
            declared.append("struct optional *more")
        elif kind != "void":
            return None
    call = f'PyObject_CallFunction(target_{name}, "({formats})"{values})'
    if "optional_args" in listed:
        longer = f'PyObject_CallFunction(target_{name}, "({formats}i)"{values}, more->first)'
        call = f"(more && more->given ? {longer} : {call})"
    if returns.endswith("*"):
        returns = "PyObject *"
    else:
        # Cython looks for an exception only after the value that the function declares.
        failure = -1 if returns == "int " and name != "streamGetPriority" else 0
        call = f"number({call}, {failure})"
    head = f"{returns} forward_{name}({', '.join(declared)})"
    return f"PyObject *target_{name};\n{head} {{ return {call}; }}\n"


def _as_cupy_call(
    machine: Machine, module: ModuleType, name: str, function: Function, needs_context: bool
) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        def body() -> Any:
            if needs_context:
                machine.start_runtime()
            return function(*args, **kwargs)

        try:
            result = machine.call(f"cupy.{name}", body)
        except Refusal as refusal:
            if name in _RETURN_THEIR_STATUS:
                return refusal.code
            code = refusal.code
        else:
            return 0 if name in _RETURN_THEIR_STATUS else result
        # Raised out here, so that the Refusal does not become its context.
        try:
            raise module.CUDARuntimeError(code)
        except RuntimeError as error:
            error.__traceback__ = None  # native code has no frame
            raise

    return native.shield(call)


def _redirect(machine: Machine, module: ModuleType) -> None:
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetName.restype = ctypes.c_char_p
    capsules = {name: ctypes.py_object(each) for name, each in module.__pyx_capi__.items()}
    signatures = {name: api.PyCapsule_GetName(each).decode() for name, each in capsules.items()}

    def lacking(name: str) -> Function:
        def refuse(*args: object) -> None:
            raise Refusal(machine.lack(f"cupy.{name}"))

        return refuse

    calls = RuntimeCalls(machine, module)
    with_context = calls.needing_a_context()
    functions = {
        name: lacking(name)
        for name, signature in signatures.items()
        if name != "check_status" and re.match(r"(PyObject \*|intptr_t )\(", signature)
    }
    functions |= calls.needing_no_context() | with_context
    sources = {
        name: source
        for name in sorted(functions.keys() & signatures.keys())
        if (source := _forwarder(name, signatures[name]))
    }
    library = ctypes.PyDLL(
        native.build("libsimulatorcupy.so", _PRELUDE + "".join(sources.values()))
    )
    for name in sources:
        target = _as_cupy_call(machine, module, name, functions[name], name in with_context)
        ctypes.c_void_p.in_dll(library, f"target_{name}").value = native.keep_forever(target)
        api.PyCapsule_SetPointer(capsules[name], library[f"forward_{name}"])
        if hasattr(module, name):
            setattr(module, name, target)


def _load_compiler(site_packages: Path) -> None:
    """CuPy 13 looks for NVRTC only on the system's path, and not in NVIDIA's wheel."""
    for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
        for library in site_packages.glob(f"nvidia/*/lib/{name}"):
            ctypes.CDLL(str(library))


def replace_on_import(machine: Machine) -> None:
    def replace(module: Any) -> None:
        _redirect(machine, module)
        _load_compiler(Path(module.__file__).parents[_MODULE.count(".")])

    after_import(_MODULE, replace)
