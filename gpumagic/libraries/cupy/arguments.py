"""Whether a kernel would read a launch's arguments as they were meant.

CuPy never looks at the signature. It hands over an array's address, 8 bytes for a Python int or
float, and a NumPy scalar's own bytes. The kernel reads as many of those as its parameter has.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.device import Device
from ..arrays import is_dense
from ..hook_points import Problem
from ..signature import CType, Parameter
from .extents import extent_of

_DEVICE_MEMORY = 2  # cudaMemoryTypeDevice
_LOWEST_ADDRESS = 1 << 16
_HOLD_ADDRESSES = {"uintptr_t", "intptr_t", "uint64_t", "unsigned long long"}
_PYTHON_DTYPES = {int: "int64", float: "float64", complex: "complex128"}


def problem(parameters: Sequence[Parameter], values: Sequence[Any], on: Device) -> Problem | None:
    """Returns the first thing that is wrong. Values of unknown types are left to CuPy."""
    if len(values) != len(parameters):
        return _miscount(parameters, len(values))
    for position, (parameter, value) in enumerate(zip(parameters, values, strict=True), start=1):
        if parameter.stars:
            found = _pointer(parameter, value, on) or _strides(parameter, value, values)
        else:
            found = None if parameter.type.kind == "V" else _scalar(parameter, value)
        if found:
            return Problem(f"argument {position} (`{parameter}`) {found.what}", found.fix)
    return None


def _miscount(parameters: Sequence[Parameter], given: int) -> Problem:
    count = len(parameters)
    what = f"it takes {count} argument{'s' * (count != 1)}, but got {given}"
    if not parameters:
        return Problem(what, "Pass () as the arguments.")
    return Problem(what, f"Pass one value for each of: {', '.join(map(str, parameters))}.")


def _dtype(ctype: CType) -> Any:
    return sys.modules["numpy"].dtype(f"{ctype.kind}{ctype.size}")


def _name(parameter: Parameter) -> str:
    return parameter.name or "value"


def _described(value: Any) -> str:
    if type(value).__module__ == "builtins":
        return f"the Python {type(value).__name__} {value!r}"
    return f"a NumPy {value.dtype}" if hasattr(value, "dtype") else f"a {type(value).__name__}"


def _pointer(parameter: Parameter, value: Any, device: Device) -> Problem | None:
    numpy = sys.modules["numpy"]
    if isinstance(value, sys.modules["cupy"].ndarray):
        return _array(parameter, value, device) if value.size else None
    if isinstance(value, numpy.ndarray):
        if value.size == 1 and _holds_an_address(value):
            return None
        return Problem(
            "is a NumPy array, which is in host memory",
            f"Copy it to the GPU first, with cupy.asarray({_name(parameter)}).",
        )
    if isinstance(value, float | complex) and value == 0:
        return None
    if isinstance(value, float | complex) or (
        isinstance(value, numpy.number) and (value.dtype.kind not in "iu" or value.itemsize != 8)
    ):
        return Problem(
            f"is {_described(value)}, which the kernel would use as an address",
            "Pass a CuPy array, and check the order of the arguments.",
        )
    return None


def _holds_an_address(single: Any) -> bool:
    """Whether a NumPy array of one element, which CuPy passes by value, is an address."""
    kind = single.dtype.kind
    return bool(
        single.itemsize == 8
        and (kind == "V" or (kind in "iu" and single.item() >= _LOWEST_ADDRESS))
    )


def _array(parameter: Parameter, array: Any, device: Device) -> Problem | None:
    name = _name(parameter)
    owner = array.data.device_id
    if owner != device.index and _is_device_memory(array):
        return Problem(
            f"is an array on cuda:{owner}, but the launch is on {device}",
            f"Launch on cuda:{owner}, or copy it here with cupy.asarray({name}). "
            f"If peer access is on, pass {name}.data.",
        )
    if parameter.stars == 1 and not _elements_match(parameter.type, array.dtype):
        wanted = _dtype(parameter.type)
        return Problem(
            f"is an array of {array.dtype}, which the kernel would read as {wanted}",
            f"Make it with dtype=cupy.{_scalar_type(wanted)}, or convert it with "
            f"{name}.astype(cupy.{_scalar_type(wanted)}).",
        )
    return None


def _integers(values: Sequence[Any]) -> Iterator[int]:
    """Yields the integers that are passed by value, also as the fields of a struct."""
    numpy = sys.modules["numpy"]
    for value in values:
        if isinstance(value, int | numpy.integer):
            yield int(value)
        elif isinstance(value, numpy.ndarray | numpy.void) and value.size == 1:
            fields = value.dtype.names
            parts = [value[field] for field in fields] if fields else [value]
            items = [each for part in parts for each in numpy.ravel(part)]
            yield from _integers([i for i in items if i.dtype.names or i.dtype.kind != "V"])


def _strides(parameter: Parameter, value: Any, values: Sequence[Any]) -> Problem | None:
    """Returns the problem of a view with gaps, unless the kernel is given its strides."""
    extent, name = extent_of(value), _name(parameter)
    if extent is None or is_dense(extent.shape, extent.strides, extent.itemsize):
        return None
    given = list(_integers(values))
    pitches = [each // extent.itemsize for each in given if not each % extent.itemsize]  # in bytes
    if not (missing := extent.strides_missing_from([1, *given, *pitches])):
        return None
    return Problem(
        f"is a strided view (shape {extent.shape}, strides {extent.strides}), but the kernel gets "
        f"only its first address, and no argument is its stride of {missing[0]} elements",
        f"If the kernel expects no gaps, pass cupy.ascontiguousarray({name}), which is a copy. "
        f"If it knows the strides by other means, pass {name}.data.",
    )


def _scalar_type(dtype: Any) -> str:
    return "bool_" if dtype.kind == "b" else str(dtype)


def _is_device_memory(array: Any) -> bool:
    """Whether it is one GPU's own memory. Every GPU can reach managed and pinned memory."""
    attributes = sys.modules["cupy"].cuda.runtime.pointerGetAttributes(array.data.ptr)
    return bool(attributes.type == _DEVICE_MEMORY)


def _elements_match(ctype: CType, dtype: Any) -> bool:
    if dtype.kind not in "biufc" or ctype.kind == "V":
        return True
    if ctype.kind in "iu" and (ctype.size == 1 or ctype.size * ctype.width == 16):
        return True  # char* and int4* are how kernels move bytes of any type
    if ctype.kind == "f" and ctype.width == 4 and (dtype.kind, dtype.itemsize) == ("f", 2):
        return ctype.size == 4  # and float4* is how they load eight halves
    wanted, given = _component(ctype.kind, ctype.size), _component(dtype.kind, dtype.itemsize)
    # Halves are often kept in shorts.
    return wanted == given or {wanted, given} == {("f", 2), ("i", 2)}


def _component(kind: str, size: int) -> tuple[str, int]:
    """Drops the sign, and sees a complex number as two real ones."""
    if kind == "c":
        return "f", size // 2
    return ("f" if kind == "f" else "i"), size


def _scalar(parameter: Parameter, value: Any) -> Problem | None:
    numpy, ctype = sys.modules["numpy"], parameter.type
    if isinstance(value, int) and ctype.kind in "biu" and ctype.width == 1:
        return _integer(parameter, int(value))
    if isinstance(value, sys.modules["cupy"].ndarray):
        may_be_a_typedef = parameter.is_resolved and ctype.kind in "iu" and ctype.size == 8
        if value.ndim and (parameter.spelling in _HOLD_ADDRESSES or may_be_a_typedef):
            return None
        return Problem(
            "is a CuPy array, so the kernel would read its address as the value",
            f"Pass {_conversion(parameter, '.item()')}, or make the parameter a pointer.",
        )
    if isinstance(value, numpy.ndarray) and value.size != 1:
        return Problem(
            f"is a NumPy array of {value.size} elements, not one value",
            f"Pass {_conversion(parameter)}.",
        )
    if isinstance(value, numpy.ndarray | numpy.generic):
        return _misread(parameter, value, numpy.asarray(value))
    if isinstance(value, int) and abs(value) >= 1 << 63:
        return Problem("is a Python int past 63 bits", f"Pass {_conversion(parameter)}.")
    for python_type, dtype in _PYTHON_DTYPES.items():
        if isinstance(value, python_type):
            return _misread(parameter, value, numpy.asarray(value, dtype))
    return None


def _conversion(parameter: Parameter, suffix: str = "") -> str:
    dtype = _scalar_type(_dtype(parameter.type))
    if parameter.type.width > 1:
        return (
            f"a NumPy structured array of one element, with {parameter.type.width} {dtype} fields"
        )
    return f"numpy.{dtype}({_name(parameter)}{suffix})"


def _integer(parameter: Parameter, number: int) -> Problem | None:
    kind, bits = parameter.type.kind, 8 * parameter.type.size
    if kind == "b":
        if number in (0, 1):
            return None
        return Problem(f"is {number}, which is no bool", f"Pass bool({_name(parameter)}).")
    # -1 for an unsigned type is C's way to say "all ones", and a plain char may have either sign.
    unsigned = kind == "u" or parameter.spelling == "char"
    if -(1 << bits - 1) <= number < 1 << (bits if unsigned else bits - 1):
        return None
    shown = number if number.bit_length() <= 128 else f"a number of {number.bit_length()} bits"
    wider = ", or declare the parameter as long long" if bits < 64 else ""
    return Problem(f"is {shown}, which does not fit in {bits} bits", f"Pass a smaller one{wider}.")


def _misread(parameter: Parameter, value: Any, passed: Any) -> Problem | None:
    ctype, kind = parameter.type, passed.dtype.kind
    size = ctype.size * ctype.width
    fix = f"Pass {_conversion(parameter)}."
    if passed.itemsize < size:
        return Problem(
            f"is {_described(value)} of {passed.itemsize} byte{'s' * (passed.itemsize != 1)}, "
            f"but the kernel reads {size}",
            fix,
        )
    if kind not in "biufc" or (kind == ctype.kind and passed.itemsize == size):
        return None if ctype.width == 1 or kind != "f" else _not_a_vector(value, fix)
    if ctype.width > 1:
        packed = passed.itemsize == size and (kind in "iu" or ctype.width == 2)
        return None if packed or not passed.any() else _not_a_vector(value, fix)
    if kind in "biu" and ctype.kind in "biu":
        signedness_only = passed.itemsize == size and ctype.kind != "b"
        return None if signedness_only else _integer(parameter, int(passed.item()))
    if ctype.kind in "iu" and kind == "f" and passed.itemsize == size == 2:
        return None  # a half, kept in a short
    read = sys.modules["numpy"].frombuffer(passed.tobytes()[:size], _dtype(ctype))[0]
    if read.item() == passed.item():
        return None
    return Problem(f"is {_described(value)}, which the kernel would read as {read!s}", fix)


def _not_a_vector(value: Any, fix: str) -> Problem:
    return Problem(f"is {_described(value)}, not a vector", fix)
