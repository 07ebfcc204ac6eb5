"""Computes with NumPy where CuPy would call NVIDIA's closed libraries, which have no PTX.

Those are cuBLAS, cuRAND, Thrust, cuSOLVER and cuFFT. Each call waits for the current stream.
"""

import ctypes
import functools
import importlib
import itertools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from .importing import after_import

_CURAND = "cupy_backends.cuda.libs.curand"
_LINALG = ("cholesky", "det", "eigh", "eigvalsh", "inv", "pinv", "qr", "slogdet", "solve", "svd")
_FFT = [f"{kind}fft{rank}" for kind in ("", "i", "r", "ir") for rank in ("", "2", "n")]


def _numpy() -> Any:
    return importlib.import_module("numpy")


def _on_the_host(value: Any) -> Any:
    return value.get() if isinstance(value, sys.modules["cupy"].ndarray) else value


def _on_the_gpu(result: Any) -> Any:
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_on_the_gpu, result))
    return sys.modules["cupy"].asarray(result)


def _through_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function for CuPy's arrays."""

    @functools.wraps(function)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        cupy = sys.modules["cupy"]
        if any(isinstance(each, _numpy().ndarray) for each in args):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        for each in args:
            if isinstance(each, cupy.ndarray) and each.device != cupy.cuda.Device():
                raise ValueError(f"the array is on device {each.device.id}, which is not current")
        hosts = {name: _on_the_host(value) for name, value in kwargs.items()}
        with _numpy().errstate(all="ignore"):
            result = _on_the_gpu(function(*map(_on_the_host, args), **hosts))
        if out is None:
            return result
        if out.shape != result.shape:
            raise ValueError(f"out has the shape {out.shape}, but the result has {result.shape}")
        out[...] = result
        return out

    return call


def _array_at(address: int, dtype: Any, shape: Sequence[int]) -> Any:
    """Returns a NumPy array over GPU memory, once the current stream has no work left."""
    numpy = _numpy()
    sys.modules["cupy"].cuda.get_current_stream().synchronize()
    size = int(numpy.prod(shape)) * numpy.dtype(dtype).itemsize
    return numpy.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def _replace_products(linalg: Any) -> None:
    """Replaces the products, before other modules have copied them."""
    numpy = _numpy()
    matmul, dot = _through_numpy(numpy.matmul), _through_numpy(numpy.dot)

    def tensordot_core(a: Any, b: Any, out: Any, n: int, m: int, k: int, shape: Any) -> Any:
        product = dot(a.reshape(k, n).T, b.reshape(k, m)).reshape(shape)
        if out is None:
            return product
        out[...] = product
        return out

    linalg.matmul = lambda a, b, out=None: matmul(a, b, out=out)
    linalg.dot = lambda a, b, out=None: dot(a, b, out=out)
    linalg.tensordot_core = tensordot_core


def _order(values: Any, descending: bool) -> Any:
    """Returns the stable order along the last axis. NaN comes last in either direction."""
    numpy = _numpy()
    if not descending:
        return values.argsort(kind="stable")
    order = values.shape[-1] - 1 - values[..., ::-1].argsort(kind="stable")[..., ::-1]
    is_nan = numpy.take_along_axis(values != values, order, -1)
    return numpy.take_along_axis(order, is_nan.argsort(kind="stable"), -1)


def _replace_sorting(thrust: Any) -> None:
    def sort(dtype: Any, data: int, keys: int, shape: Any, descending: bool = False) -> None:
        values = _array_at(data, dtype, shape)
        values[...] = _numpy().take_along_axis(values, _order(values, descending), -1)

    def argsort(
        dtype: Any, indices: int, data: int, keys: int, shape: Any, descending: bool = False
    ) -> None:
        _array_at(indices, "intp", shape)[...] = _order(_array_at(data, dtype, shape), descending)

    def lexsort(dtype: Any, indices: int, keys: int, k: int, n: int) -> None:
        _array_at(indices, "intp", [n])[...] = _numpy().lexsort(_array_at(keys, dtype, (k, n)))

    thrust.sort, thrust.argsort, thrust.lexsort = sort, argsort, lexsort


def _curand() -> types.ModuleType:
    """Returns the part of cuRAND that `cupy.random` uses. Its numbers are NumPy's."""
    module: Any = types.ModuleType(_CURAND)
    generators: dict[int, Any] = {}
    handles = itertools.count(1)

    def seed(handle: int, value: int) -> None:
        generators[handle] = _numpy().random.default_rng(int(value))

    def create(method: int) -> int:
        seed(handle := next(handles), 0)
        return handle

    def filler(dtype: str, draw: Callable[..., Any]) -> Callable[..., None]:
        def fill(handle: int, address: int, count: int, *parameters: float) -> None:
            _array_at(address, dtype, [count])[...] = draw(generators[handle], count, *parameters)

        return fill

    def functions_for(dtype: str) -> dict[str, Callable[..., None]]:
        return {
            # cuRAND's range is (0, 1].
            "Uniform": filler(dtype, lambda rng, n: 1 - rng.random(n, dtype)),
            "Normal": filler(dtype, lambda rng, n, mean, scale: rng.normal(mean, scale, n)),
            "LogNormal": filler(dtype, lambda rng, n, mean, scale: rng.lognormal(mean, scale, n)),
        }

    for suffix, dtype in (("", "float32"), ("Double", "float64")):
        for name, function in functions_for(dtype).items():
            setattr(module, f"generate{name}{suffix}", function)
    module.generate = filler("uint32", lambda rng, n: rng.integers(2**32, size=n, dtype="uint32"))
    module.createGenerator, module.destroyGenerator = create, generators.pop
    module.setPseudoRandomGeneratorSeed = seed
    module.setGeneratorOffset = module.setGeneratorOrdering = lambda handle, value: None
    module.CURAND_RNG_PSEUDO_DEFAULT, module.CURAND_ORDERING_PSEUDO_DEFAULT = 100, 101
    module.CURAND_RNG_PSEUDO_MT19937, module.CURAND_RNG_PSEUDO_MTGP32 = 142, 141
    result: types.ModuleType = module
    return result


class _BitGenerator:
    """What each of CuPy's bit generators is here: a seed for NumPy's."""

    def __init__(self, seed: Any = None, *, size: int = -1) -> None:
        self._generator = _numpy().random.default_rng(seed)


class _Generator:
    """What `cupy.random.Generator` is here: NumPy's generator, with CuPy's arrays."""

    def __init__(self, seed: Any = None) -> None:
        self._generator = _numpy().random.default_rng(getattr(seed, "_generator", seed))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name == "shuffle":  # which would shuffle a copy
            raise AttributeError(name)
        draw = _through_numpy(getattr(self._generator, name))

        def method(*args: Any, out: Any = None, **kwargs: Any) -> Any:
            if out is not None:
                kwargs.setdefault("size", out.shape)
            return draw(*args, out=out, **kwargs)

        return method


def _replace_the_rest(cupy: Any) -> None:
    numpy, linalg = _numpy(), cupy._core._routines_linalg
    # These would call the compiled functions directly.
    cupy.ndarray.dot = linalg.dot
    cupy.ndarray.__matmul__ = lambda a, b: cupy.matmul(a, b)
    # The compiled ones launch through their own copy of NVIDIA's runtime, and ignore its errors.
    cupy.random.default_rng = cupy.random.Generator = _Generator
    cupy.random.XORWOW = cupy.random.MRG32k3a = cupy.random.Philox4x3210 = _BitGenerator
    for name in _LINALG:
        setattr(cupy.linalg, name, _through_numpy(getattr(numpy.linalg, name)))
    for name in (*_FFT, "hfft", "ihfft"):
        setattr(cupy.fft, name, _through_numpy(getattr(numpy.fft, name)))


def _replace_curand(libraries: Any) -> None:
    libraries.curand = sys.modules[_CURAND] = _curand()


def replace_on_import() -> None:
    after_import("cupy._core._routines_linalg", _replace_products)
    after_import("cupy.cuda.thrust", _replace_sorting)
    after_import("cupy_backends.cuda.libs", _replace_curand)
    after_import("cupy", _replace_the_rest)
