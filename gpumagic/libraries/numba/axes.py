"""Makes Numba mark each access to an element with its indices and its array's shape.

The markers are comments in the PTX, which `gpumagic.ptx` turns into tests.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...ptx import Event, axes_marker


class _Marking:
    """The replacements for three of Numba's functions. They change nothing in other functions."""

    def __init__(self, functions: Collection[Any]) -> None:
        self._names = {(each.__module__, each.__qualname__) for each in functions}
        self._axes: list[Any] = []  # the indices and lengths of the access that is being lowered

    def _is_wanted(self, context: Any) -> bool:
        # Numba keeps its own functions, such as overloads, for later kernels.
        described = context.fndesc
        return described is not None and (described.modname, described.qualname) in self._names

    def do_boundscheck(
        self, original: Any, context: Any, builder: Any, index: Any, length: Any, axis: Any = None
    ) -> None:
        self._axes += [index, length]

    def basic_indexing(
        self, original: Callable[..., Any], context: Any, builder: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps the indexing behind `a[i, j]`, whether that is read or assigned to."""
        if not self._is_wanted(context):
            return original(context, builder, *args, **kwargs)
        self._axes = []
        address, shape, strides = original(context, builder, *args, boundscheck=True)
        if not shape:  # a view that is out of range does no harm until it is used
            is_write = sys._getframe(2).f_code.co_name == "setitem_array"
            self._mark(context, builder, args[0], address, Event.WRITE if is_write else Event.READ)
        return address, shape, strides

    def get_item_pointer(
        self, original: Callable[..., Any], context: Any, builder: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps the indexing behind an atomic."""
        is_atomic = sys._getframe(2).f_globals["__name__"] == "numba.cuda.cudaimpl"
        if not (is_atomic and self._is_wanted(context)):
            return original(context, builder, *args, **kwargs)
        self._axes = []
        address = original(context, builder, *args, **kwargs, boundscheck=True)
        self._mark(context, builder, args[0], address, Event.UPDATE)
        return address

    def _mark(self, context: Any, builder: Any, array: Any, address: Any, event: Event) -> None:
        if not self._axes or any(each.type.width != 64 for each in self._axes):
            return
        ir, operands = importlib.import_module("llvmlite.ir"), [address, *self._axes]
        itemsize = context.get_abi_sizeof(context.get_data_type(array.dtype))
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        text = axes_marker(event, itemsize, len(self._axes) // 2)
        builder.asm(kind, text, ",".join("l" * len(operands)), operands, side_effect=True)


@contextlib.contextmanager
def marking(functions: Collection[Any]) -> Iterator[None]:
    """A block in which those functions are compiled with markers. No other thread compiles."""
    cgutils = importlib.import_module("numba.cuda.cgutils")
    arrays = importlib.import_module("numba.cuda.np.arrayobj")
    replacements = _Marking(functions)

    def replace(module: Any, name: str) -> None:
        original, replacement = getattr(module, name), getattr(replacements, name)
        undo.callback(setattr, module, name, original)
        setattr(module, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    with sys.modules["numba.cuda.dispatcher"].global_compiler_lock, contextlib.ExitStack() as undo:
        replace(cgutils, "do_boundscheck")
        replace(cgutils, "get_item_pointer")
        replace(arrays, "basic_indexing")
        yield
