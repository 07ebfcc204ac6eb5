"""Numba's compiled kernels: their PTX with line information, their arrays, and a copy's loading."""

import ast
import importlib
import inspect
import re
import textwrap
import types
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...ptx import AXES_MARKER, CannotInstrumentError, Pointer, Variable
from .. import cubins
from ..arrays import span
from ..hook_points import Sizes
from ..library import lineage
from ..substitution import CompiledKernel, Handles, KernelArray, Program, Spelling
from . import axes

_DATA = 4  # an array is 5 + 2 * ndim parameters, and this one is its address
_DEBUG_INFO = re.compile(r'(?m)^(!|; ModuleID|source_filename|.*@"?llvm\.dbg\.).*\n?|,? !\w+ !\d+')
_MARKER = re.compile(rf"(?m)^.*{AXES_MARKER}[^(]*.*\n")
_SYMBOL = re.compile(r'@("[^"]*"|[\w.$]+)')
_LOCAL_NAME = re.compile(r'(%"[^"]*")')


def _with_lines(function: Any, seen: dict[Any, Any]) -> Any:
    """Returns the function, as if each device function that it calls had `lineinfo=True`."""

    def replaced(value: Any) -> Any:
        if "numba.CUDADispatcher" not in lineage(value):
            return value
        if value not in seen:
            seen[value] = value  # a recursive one keeps calling itself
            if value._can_compile and not value.targetoptions.get("debug"):
                options = {**value.targetoptions, "lineinfo": True}
                seen[value] = type(value)(_with_lines(value.py_func, seen), targetoptions=options)
        return seen[value]

    known = function.__globals__
    scope = known | {
        name: replaced(known[name]) for name in function.__code__.co_names if name in known
    }
    cells = tuple(
        types.CellType(replaced(each.cell_contents)) for each in function.__closure__ or ()
    )
    rebuilt = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    rebuilt.__qualname__, rebuilt.__module__ = function.__qualname__, function.__module__
    return rebuilt


def _meaning(kernel: Any) -> list[str]:
    """Returns the LLVM code that a kernel reaches, without line information or markers.

    Each compile names its own functions afresh, so those are numbered in the order of their use.
    A name from outside, such as `__nv_floorf`, says what is computed, and stays.
    """
    definitions = {
        value.name: value
        for module in kernel._codelibrary.modules
        for value in module.global_values
        if getattr(value, "blocks", None)
        or getattr(value, "initializer", None) is not None
        or value.name.startswith("_cudapy_smem")  # dynamic shared memory has no initializer
    }
    reached = [kernel.entry_name]

    def numbered(symbol: re.Match[str]) -> str:
        name = symbol[1].strip('"')
        if name not in definitions:
            return symbol[0]
        if name not in reached:
            reached.append(name)
        return f"@{reached.index(name)}"

    meanings = []
    for name in reached:  # which grows as it is read
        numbers: dict[str, int] = {}
        text = _SYMBOL.sub(numbered, _DEBUG_INFO.sub("", _MARKER.sub("", str(definitions[name]))))
        parts = _LOCAL_NAME.split(text)
        parts[1::2] = (str(numbers.setdefault(name, len(numbers))) for name in parts[1::2])
        meanings.append(" ".join(" ".join(parts).split()))
    return meanings


def _links_as_before(library: Any) -> bool:
    """Whether linking again makes the same code. A linked file's headers are read each time."""
    again = object.__new__(type(library))
    vars(again).update(vars(library), _cubin_cache={}, _linkerinfo_cache={})
    return cubins.is_same_code(bytes(library.get_cubin().code), bytes(again.get_cubin().code))


def _ptx_of(kernel: Any) -> Program:
    library = kernel._codelibrary
    return Program(
        library.get_lto_ptx() if library._lto else library.get_asm_str(), kernel.entry_name
    )


@dataclass
class _Compiled(CompiledKernel):
    """A kernel whose `key` is Numba's `_Kernel`."""

    key: Any
    spelling = Spelling(
        barrier="cuda.syncthreads()",
        atomic_add="cuda.atomic.add({}, i, value)",
        block_number="cuda.blockIdx.{axis}",
        intended="write with cuda.atomic.exch({}, i, value)",
    )

    def program(self) -> Program:
        kernel, library = self.key, self.key._codelibrary
        if library._lto and library._linking_files:
            try:
                is_unchanged = _links_as_before(library)
            except Exception:  # the file is gone, or does not compile now
                is_unchanged = False
            if not is_unchanged:
                raise CannotInstrumentError(
                    "a file that it links has changed since it was compiled"
                )
        try:
            # The variables by which a debug kernel raises its errors would get other names.
            if not kernel.debug and (rebuilt := self._compile_with_markers()):
                return _ptx_of(rebuilt)
        except Exception:  # as with a linked .cu file, or a kernel from the disk cache
            pass
        why = "it has debug=True" if kernel.debug else "it does not compile to the same code again"
        return _ptx_of(kernel)._replace(gap=f"its arrays' axes are not checked, since {why}")

    def _compile_with_markers(self) -> Any:
        """Returns the kernel with line information and markers, if it is otherwise the same."""
        kernel, library = self.key, self.key._codelibrary
        called: dict[Any, Any] = {}
        function = _with_lines(kernel.py_func, called)
        own = [function, *(new.py_func for old, new in called.items() if new is not old)]
        # The user has had the warnings once.
        with warnings.catch_warnings(action="ignore"), axes.marking(own):
            rebuilt = type(kernel)(
                function,
                kernel.argtypes,
                link=list(library._linking_files),
                lineinfo=True,
                fastmath=library._nvvm_options.get("fastmath", False),
                opt=bool(library._nvvm_options.get("opt", 3)),
                extensions=kernel.extensions,
                max_registers=library._max_registers,
                lto=library._lto,
                launch_bounds=kernel.launch_bounds,
            )
        rebuilt._codelibrary._linking_files = set(library._linking_files)
        # Numba froze the globals and device functions at the first compile. They may have changed.
        return rebuilt if _meaning(rebuilt) == _meaning(kernel) else None

    def original(self) -> Handles:
        function = self.key._codelibrary.get_cufunc()
        is_library = hasattr(function, "kernel")
        return Handles(int(function.module.handle), int(function.handle), is_library)

    def load(self, ptx: str, entry: str) -> tuple[Handles, object] | None:
        if not self.original().is_library:
            return None
        code = importlib.import_module("cuda.core").ObjectCode.from_ptx(ptx.encode())
        kernel = code.get_kernel(entry)
        return Handles(int(code.handle), int(kernel.handle), is_library=True), kernel

    def local_arrays(self) -> list[str]:
        return list(_assignments(self.key.py_func, "local.array"))

    def variable_name(self, variable: Variable, names: Sequence[str]) -> str | None:
        """Matches Numba's numbered arrays to the assignments in the kernel, by their order."""
        kind = "smem" if variable.space == "shared" else "cmem"
        maker = "shared.array" if variable.space == "shared" else "const.array_like"
        if f"_cudapy_{kind}" not in variable.name:
            return None
        assigned = list(_assignments(self.key.py_func, maker))
        own = [name for name in names if f"_cudapy_{kind}" in name]
        own.sort(key=lambda name: [int(each) for each in re.findall(r"\d+$", name)])
        return assigned[own.index(variable.name)] if len(own) == len(assigned) else ""


def _assignments(function: Any, maker: str) -> Iterator[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    for statement in sorted(statements, key=lambda node: node.lineno):
        sides = (getattr(each, "elts", [each]) for each in (statement.targets[0], statement.value))
        for target, value in zip(*sides, strict=False):
            if isinstance(value, ast.Call) and ast.unparse(value.func).endswith(maker):
                yield ast.unparse(target)


def _number(value: Any) -> int:
    """Returns a flat argument, which older versions of Numba-CUDA wrap in a ctypes value."""
    return int(getattr(value, "value", value) or 0)


class _Parameters:
    """Reads Numba's flat arguments by their types."""

    def __init__(self, flat: Sequence[Any]) -> None:
        self.arrays: list[KernelArray] = []
        self.trusted: list[Pointer] = []
        self.count = 0
        self._flat = flat

    def read(self, name: str, kind: Any) -> None:
        kinds, at = {each.__name__ for each in type(kind).__mro__}, self.count
        if "Array" in kinds:
            self.count += 5 + 2 * kind.ndim
            size, itemsize, address, *rest = map(_number, self._flat[at + 2 : self.count])
            shape, strides = tuple(rest[: kind.ndim]), tuple(rest[kind.ndim :])
            step = (kind.ndim == 1 and strides[0]) or itemsize
            bounds = span(address, shape, strides, itemsize)
            array = KernelArray(Pointer(at + _DATA), name, address, bounds, size, step)
            self.arrays.append(array._replace(shape=shape, strides=strides))
        elif "BaseTuple" in kinds:
            for position, each in enumerate(kind):
                self.read(f"{name}[{position}]", each)
        else:
            self.count += 2 if "Complex" in kinds else 1
            self.trusted += [Pointer(at)] if kinds & {"CPointer", "Record"} else []


def of_launch(kernel: Any, sizes: Sizes, flat: Sequence[Any]) -> CompiledKernel:
    parameters, names = _Parameters(flat), inspect.getfullargspec(kernel.py_func).args
    if kernel.extensions:
        raise CannotInstrumentError("an extension prepares its arguments")
    for position, kind in enumerate(kernel.argument_types):
        parameters.read("".join(names[position : position + 1]), kind)
    return _Compiled(
        name=kernel.py_func.__name__,
        key=kernel,
        arrays=parameters.arrays,
        trusted=parameters.trusted,
        grid=sizes.grid,
        block=sizes.block,
        shared=sizes.shared,
        cooperative=kernel.cooperative,
    )
