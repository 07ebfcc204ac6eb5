"""CuPy's compiled kernels: their PTX, their arrays, and how a copy is loaded."""

import functools
import importlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...ptx import CannotInstrumentError, Pointer, demangled
from ..diversion import SOURCE_FILE, CompiledKernel, Handles, KernelArray, Program
from .extents import extent_of


def _compile(source: str, options: tuple[str, ...], names: Any = None) -> str:
    """Returns the PTX of some CUDA C, as CuPy compiles it, but with line information."""
    core = importlib.import_module("cupy._core.core")
    compiler = importlib.import_module("cupy.cuda.compiler")
    options = core.assemble_cupy_compiler_options(options)
    for name in ("add_runtime_include_dirs", "add_cupy_include_dirs"):  # apart, from CuPy 14.3
        options = getattr(core, name, tuple)(options)
    target, _ = compiler._get_arch_for_options_for_nvrtc()
    # CuPy always adds the first two. Without -ftz the numbers would differ.
    options += ("-ftz=true", "--device-as-default-execution-space")
    options += ("-lineinfo", target.replace("sm_", "compute_"))
    try:
        program = compiler._NVRTCProgram(source, SOURCE_FILE, name_expressions=names)
        return str(program.compile(options)[0].decode())
    except compiler.CompileException:
        raise CannotInstrumentError("its source does not compile a second time") from None


@dataclass
class _Compiled(CompiledKernel):
    """A kernel whose `key` is CuPy's Function."""

    key: Any

    def original(self) -> Handles:
        return Handles(self.key.module.ptr, self.key.ptr)

    def load(self, ptx: str, entry: str) -> tuple[Handles, object]:
        module = sys.modules["cupy"].cuda.Module()
        module.load(ptx.encode())
        function = module.get_function(entry)
        return Handles(module.ptr, function.ptr), function


@dataclass
class _Raw(_Compiled):
    kernel: Any = None

    def program(self) -> Program:
        state = self.kernel.__getstate__()
        if path := state["file_path"]:
            with open(path, "rb") as file:
                text = file.read().decode("latin-1")
            if text.startswith("\x7fELF") or not re.search(r"(?m)^\s*\.version\s", text):
                raise CannotInstrumentError("it comes from a binary, which holds no PTX")
            return Program(text, state["name"])
        if state["backend"] != "nvrtc" or state["jitify"] or state["translate_cucomplex"]:
            raise CannotInstrumentError("it is built with nvcc, jitify or translate_cucomplex")
        code = state["code"]
        ptx = _compile(code, state["options"], state["name_expressions"])
        return Program(ptx, state["name"], code, (code,))


@functools.lru_cache(maxsize=256)
def _parameter_names(code: str, kernel: str) -> list[str]:
    """Returns the names in a kernel's declaration, for one whose types cannot be read."""
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", code)
    found = re.findall(rf"__global__[^;{{]*?\b{re.escape(kernel)}\s*\(([^;{{]*)\)\s*{{", code)
    listed = found[0] if len(found) == 1 else ""
    while (shorter := re.sub(r"<[^<>]*>|\[[^\]]*\]", "", listed)) != listed:
        listed = shorter
    return ["".join(re.findall(r"\w+", each)[-1:]) for each in listed.split(",")]


def _sizes(given: Sequence[Any]) -> list[int]:
    return [max(1, int(each)) for each in (*given, 1, 1)[:3]]


def of_raw(
    kernel: Any, grid: Any, block: Any, values: Sequence[Any], shared: Any
) -> CompiledKernel:
    name = demangled(kernel.name)
    names = _parameter_names(kernel.code or "", name)
    arrays, trusted = [], []
    for position, value in enumerate(values):
        pointer = Pointer(position)
        called = names[position] if len(names) == len(values) else ""
        if extent := extent_of(value):
            arrays.append(extent.as_argument(pointer, called, with_base=True))
        elif value is None:
            arrays.append(KernelArray(pointer, called, is_null=True))
        elif isinstance(value, sys.modules["cupy"].cuda.MemoryPointer):
            trusted.append(pointer)
    return _Raw(
        name=name,
        key=kernel.kernel,
        arrays=arrays,
        trusted=trusted,
        grid=_sizes(grid),
        block=_sizes(block),
        shared=int(shared),
        cooperative=kernel.enable_cooperative_groups,
        kernel=kernel,
    )


@dataclass
class _Elementwise(_Compiled):
    kernel: Any = None
    types: tuple[Any, ...] = ()  # CuPy's records of the arguments and of their C types

    def program(self) -> Program:
        kernel, core = self.kernel, importlib.import_module("cupy._core.core")
        generate = importlib.import_module("cupy._core._kernel")._get_elementwise_kernel_code
        parts = kernel.params, kernel.operation, kernel.name, kernel.preamble
        code = generate(*self.types, *parts, **kernel.kwargs)
        header = "".join(f"#include <{each}>\n" for each in core._cupy_header_list)
        ptx = _compile(f"{header}#line 1\n{code}", kernel.kwargs.get("options", ()))
        return Program(ptx, kernel.name, code, (kernel.operation, kernel.preamble))


def of_elementwise(
    kernel: Any, function: Any, types: tuple[Any, ...], values: Sequence[Any], block: int
) -> CompiledKernel:
    """Returns the kernel for those values. An array's address is the first field of its struct."""
    arrays, trusted = [], []
    for position, (parameter, info) in enumerate(zip(kernel.params, types[0], strict=True)):
        extent = extent_of(values[position]) if parameter.raw and position < len(values) else None
        if extent:
            arrays.append(extent.as_argument(Pointer(position), parameter.name, with_base=False))
        elif "ndarray" in str(info.type):
            trusted.append(Pointer(position))
    return _Elementwise(
        name=kernel.name,
        key=function,
        arrays=arrays,
        trusted=trusted,
        grid=None,
        block=(block, 1, 1),
        kernel=kernel,
        types=types,
    )
