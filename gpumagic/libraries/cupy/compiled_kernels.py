"""CuPy's compiled kernels: their PTX, their arrays, and how a copy is loaded."""

import importlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...core.symbols import demangled
from ...ptx import CannotInstrumentError, Pointer
from .. import cubins, signature
from ..allocations import Allocations, array_in
from ..hook_points import Sizes
from ..substitution import SOURCE_FILE, CompiledKernel, Handles, KernelArray, Program
from . import allocations, loaded
from .extents import extent_of

# The name under which CuPy compiled a source, which an assert leaves in the cubin.
_FILE_NAME = re.compile(rb"[ -~]*[0-9a-f]{32}\.cubin\.cu")


_TEMPLATE = f"\ntemplate <class F> __global__ void {signature.TYPED}() {{}}\n"


class _Compiler:
    """Compiles the CUDA C behind one of CuPy's modules again, as CuPy has.

    `header` is what CuPy has put before the source. Raises CannotInstrumentError.
    """

    def __init__(
        self, source: str, options: tuple[str, ...], module: Any, names: Any, header: str = ""
    ) -> None:
        core = importlib.import_module("cupy._core.core")
        self._cupy = compiler = importlib.import_module("cupy.cuda.compiler")
        self._names = list(names or ())
        self._text = f"{header}#line 1\n{source}" if header else source
        may_have_changed = signature.may_read_own_files(source, options)
        options = core.assemble_cupy_compiler_options(options)
        for name in ("add_runtime_include_dirs", "add_cupy_include_dirs"):  # apart, from CuPy 14.3
            options = getattr(core, name, tuple)(options)
        options += getattr(compiler, "_get_extra_include_dir_opts", tuple)()  # before CuPy 14
        # CuPy always adds these. Without -ftz the numbers would differ.
        self._options = (*options, "-ftz=true", "--device-as-default-execution-space")
        self._target, self._kind = compiler._get_arch_for_options_for_nvrtc()
        if may_have_changed:
            self._require_same_code(header + source, module)

    def _compile(self, text: str, file: str, kind: str, *more: str) -> tuple[bytes, Any]:
        try:
            program = self._cupy._NVRTCProgram(
                text, file, name_expressions=self._names, method=kind
            )
            code, symbols = program.compile(self._options + more)
        except self._cupy.CompileException:
            raise CannotInstrumentError("its source does not compile a second time") from None
        return bytes(code), symbols

    def _require_same_code(self, text: str, module: Any) -> None:
        if (image := loaded.image_of(module)) is None:
            raise CannotInstrumentError(
                "it was compiled before gpumagic was loaded, and its headers may have changed"
            )
        file = found[0].decode() if (found := _FILE_NAME.search(image)) else SOURCE_FILE
        if not cubins.is_same_code(image, self._compile(text, file, self._kind, self._target)[0]):
            raise CannotInstrumentError(
                "it compiles to other code now, as when a header has changed"
            )

    def ptx(self) -> str:
        """Returns the PTX, with line information that does not count the header."""
        target = self._target.replace("sm_", "compute_")
        return self._compile(self._text, SOURCE_FILE, "ptx", "-lineinfo", target)[0].decode()

    def symbol_with_types(self, kernel: str) -> str:
        """Returns a mangled symbol whose template argument is a kernel's type."""
        self._names = [f"{signature.TYPED}<decltype({kernel})>"]
        target = self._target.replace("sm_", "compute_")
        _, symbols = self._compile(self._text + _TEMPLATE, SOURCE_FILE, "ptx", target)
        return str(symbols[self._names[0]])


def _compiler_of(kernel: Any) -> _Compiler:
    state = kernel.__getstate__()
    if state["backend"] != "nvrtc" or state["jitify"] or state["translate_cucomplex"]:
        raise CannotInstrumentError("it is built with nvcc, jitify or translate_cucomplex")
    module = kernel.kernel.module
    return _Compiler(state["code"], state["options"], module, state["name_expressions"])


_symbols: dict[tuple[object, str], str] = {}  # by CuPy's Module, which CuPy itself keeps too


def symbol_with_types(kernel: Any) -> str:
    """Returns a symbol with the types of an `extern "C"` kernel, or an empty string."""
    key = kernel.kernel.module, kernel.name
    if key not in _symbols:
        try:
            _symbols[key] = _compiler_of(kernel).symbol_with_types(kernel.name)
        except CannotInstrumentError:
            _symbols[key] = ""
    return _symbols[key]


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
        code = state["code"]
        return Program(_compiler_of(self.kernel).ptx(), state["name"], code, (code,))


def _sizes(given: Sequence[Any]) -> list[int]:
    return [max(1, int(each)) for each in (*given, 1, 1)[:3]]


def _array_of(
    value: Any, pointer: Pointer, name: str, known: Allocations, is_a_pointer: bool
) -> KernelArray | None:
    """Returns the array that an argument gives the kernel, by itself or by its address."""
    if extent := extent_of(value):
        return extent.as_argument(pointer, name, with_base=True)
    if value is None:
        return KernelArray(pointer, name, is_null=True)
    if isinstance(value, sys.modules["cupy"].cuda.MemoryPointer):
        if (allocation := allocations.behind(value)) is not None:
            return array_in(allocation, value.ptr, pointer, name)
        value = value.ptr
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.ndarray) and value.size == 1:  # which CuPy passes by value
        value = value.flat[0]
    if not isinstance(value, int | numpy.integer):
        return None
    array = known.array_at(int(value), pointer, name)
    if array is None and is_a_pointer:
        return known.host_array_at(int(value), pointer, name)
    return array


def of_raw(
    kernel: Any,
    sizes: Sizes,
    values: Sequence[Any],
    parameters: Sequence[signature.Parameter] | None,
    known: Allocations,
) -> CompiledKernel:
    name = demangled(kernel.name)
    names = signature.names(kernel.code or "", name, len(values))
    arrays = []
    for position, value in enumerate(values):
        parameter = parameters[position] if parameters else None
        is_a_pointer = bool(parameter and parameter.stars)
        if array := _array_of(value, Pointer(position), names[position], known, is_a_pointer):
            if parameter and parameter.element_size:
                array = array.counted_in(parameter.spelling, parameter.element_size)
            arrays.append(array)
    return _Raw(
        name=name,
        key=(kernel.kernel.module, kernel.name),
        function=kernel.kernel,
        arrays=arrays,
        trusted=[],
        grid=_sizes(sizes.grid),
        block=_sizes(sizes.block),
        shared=int(sizes.shared),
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
        ptx = _Compiler(code, options, self.function.module, None, header).ptx()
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
