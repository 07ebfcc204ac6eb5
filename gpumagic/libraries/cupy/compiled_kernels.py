"""CuPy's compiled kernels: their PTX, their arrays, and how a copy is loaded."""

import functools
import importlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...ptx import CannotInstrumentError, Pointer, demangled
from .. import cubins
from ..substitution import SOURCE_FILE, CompiledKernel, Handles, KernelArray, Program
from . import loaded, signature
from .extents import extent_of

# The name under which CuPy compiled a source, which an assert leaves in the cubin.
_FILE_NAME = re.compile(rb"[ -~]*[0-9a-f]{32}\.cubin\.cu")


def _compile(
    source: str, options: tuple[str, ...], module: Any, names: Any = None, header: str = ""
) -> str:
    """Returns the PTX of the CUDA C behind one of CuPy's modules, with line information.

    `header` is what CuPy has put before the source. It does not count in the line numbers.
    """
    core = importlib.import_module("cupy._core.core")
    compiler = importlib.import_module("cupy.cuda.compiler")
    may_have_changed = signature.may_read_own_files(source, options)
    options = core.assemble_cupy_compiler_options(options)
    for name in ("add_runtime_include_dirs", "add_cupy_include_dirs"):  # apart, from CuPy 14.3
        options = getattr(core, name, tuple)(options)
    options += getattr(compiler, "_get_extra_include_dir_opts", tuple)()  # before CuPy 14
    # CuPy always adds these. Without -ftz the numbers would differ.
    options += ("-ftz=true", "--device-as-default-execution-space")
    target, kind = compiler._get_arch_for_options_for_nvrtc()

    def compiled(text: str, file: str, kind: str, *more: str) -> bytes:
        try:
            program = compiler._NVRTCProgram(text, file, name_expressions=names, method=kind)
            return bytes(program.compile(options + more)[0])
        except compiler.CompileException:
            raise CannotInstrumentError("its source does not compile a second time") from None

    if may_have_changed:
        if (image := loaded.image_of(module)) is None:
            raise CannotInstrumentError(
                "it was compiled before gpumagic was loaded, and its headers may have changed"
            )
        file = found[0].decode() if (found := _FILE_NAME.search(image)) else SOURCE_FILE
        if not cubins.is_same_code(image, compiled(header + source, file, kind, target)):
            raise CannotInstrumentError(
                "it compiles to other code now, as when a header has changed"
            )
    text = f"{header}#line 1\n{source}" if header else source
    return compiled(
        text, SOURCE_FILE, "ptx", "-lineinfo", target.replace("sm_", "compute_")
    ).decode()


@dataclass
class _Compiled(CompiledKernel):
    """A kernel of CuPy's. Its `key` is its module and its name, which CuPy itself caches."""

    function: Any = None

    def original(self) -> Handles:
        return Handles(self.function.module.ptr, self.function.ptr)

    def load(self, ptx: str, entry: str) -> tuple[Handles, object]:
        module = sys.modules["cupy"].cuda.Module()
        module.load(ptx.encode())
        function = module.get_function(entry)
        return Handles(module.ptr, function.ptr), function


@dataclass
class _Raw(_Compiled):
    """A RawKernel, from source or from a file."""

    kernel: Any = None

    def program(self) -> Program:
        state, module = self.kernel.__getstate__(), self.function.module
        if state["file_path"]:
            if (image := loaded.image_of(module)) is None:
                raise CannotInstrumentError("its file may have changed since CuPy loaded it")
            text = image.decode("latin-1")
            if text.startswith("\x7fELF") or not re.search(r"(?m)^\s*\.version\s", text):
                raise CannotInstrumentError("it comes from a binary, which holds no PTX")
            return Program(text, state["name"])
        if state["backend"] != "nvrtc" or state["jitify"] or state["translate_cucomplex"]:
            raise CannotInstrumentError("it is built with nvcc, jitify or translate_cucomplex")
        code = state["code"]
        ptx = _compile(code, state["options"], module, state["name_expressions"])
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
        key=(kernel.kernel.module, kernel.name),
        function=kernel.kernel,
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
        options = kernel.kwargs.get("options", ())
        ptx = _compile(code, options, self.function.module, header=header)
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
        key=(function.module, kernel.name),
        function=function,
        arrays=arrays,
        trusted=trusted,
        grid=None,
        block=(block, 1, 1),
        kernel=kernel,
        types=types,
    )
