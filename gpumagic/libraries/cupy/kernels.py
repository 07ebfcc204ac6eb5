"""CuPy's kernel classes, as subclasses whose launches are watched.

CuPy's own are written in C, and cannot be patched. So a kernel made before these took their place
stays unwatched.
"""

import abc
import copy
import functools
import importlib
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from ...core.errors import drop_own_frames
from ...core.notices import say_once
from ...session import session
from ..hook_points import Arguments, HookPoint, Keywords, Kind, Launch, Target, Watch
from ..imports import when_imported
from ..substitution import offered
from . import loaded

PACKAGES = ("cupy", "cupy_backends", "cupyx")
_MOST_NAMES = 6
_KERNELS = ("RawKernel", "ElementwiseKernel", "ReductionKernel")

# Made once, so that kernels from before a reload are watched after it too.
_subclasses: dict[str, Any] = {}


class _InPlaceOfItsBase(abc.ABCMeta):
    """The type of a subclass that passes for its base. An ABC may be mixed into that."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        maker = str(caller and caller.f_globals.get("__name__")).partition(".")[0]
        try:
            if maker in PACKAGES and _is_ours(cls):  # CuPy's own kernels are ordinary operations
                return cls.__mro__[1](*args, **kwargs)
            return super().__call__(*args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise

    def __repr__(cls) -> str:
        return type.__repr__(cls.__mro__[1] if _is_ours(cls) else cls)

    def __instancecheck__(cls, value: object) -> bool:
        return type.__instancecheck__(cls.__mro__[1] if _is_ours(cls) else cls, value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return type.__subclasscheck__(cls.__mro__[1] if _is_ours(cls) else cls, kind)


def _is_ours(kind: type) -> bool:
    return _subclasses.get(kind.__name__) is kind


def is_watched(kernel: object) -> bool:
    return isinstance(type(kernel), _InPlaceOfItsBase)


def _variables() -> dict[str, object]:
    """Returns the notebook's variables, and those of the user's own modules that they come from."""
    found = dict(session.namespace)
    seen = {id(session.namespace)}
    for value in list(found.values()):
        if type(value) in (ModuleType, FunctionType):
            scope = vars(value) if type(value) is ModuleType else value.__globals__
            if id(scope) not in seen and "-packages" not in str(scope.get("__file__")):
                seen.add(id(scope))
                found |= {f"{scope.get('__name__')}.{name}": v for name, v in list(scope.items())}
    return found


def name_unwatched() -> None:
    """Gives a notice of the variables that hold kernels of CuPy's own class."""
    kinds = {name: type(value) for name, value in _variables().items()}
    own = [name for name, kind in kinds.items() if kind.__name__ in _KERNELS and name[:1] != "_"]
    if names := [name for name in own if kinds[name].__module__.startswith("cupy.")]:
        listed = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
        say_once(
            ("unwatched", *names),
            f"--check cannot see direct calls of {listed}. Make each such kernel again now that "
            "gpumagic is loaded, as cupy.RawKernel(...), or call it through gpumagic.launch().",
        )


def _current(name: str, make: Callable[..., Any], *arguments: Any) -> Any:
    return make(getattr(importlib.import_module("cupy"), name), *arguments)


def reduce_watched(kernel: Any) -> tuple[Any, ...] | None:
    """Returns how to pickle a kernel or a module so that its copy is watched, or else None."""
    kind = type(kernel)
    if kind.__name__ not in (*_KERNELS, "RawModule") or kind.__module__.split(".")[0] != "cupy":
        return None
    reduced: Any = object.__reduce_ex__(kernel, 2)
    make, (_, *arguments), *state = reduced
    return _current, (kind.__name__, make, *arguments), *state


def _public_class(kernel: Any) -> type:
    kind: type = type(kernel)
    return kind.__mro__[1] if _is_ours(kind) else kind


def _change_class(kernel: Any, kind: type) -> None:
    """Assigns `__class__`, as %autoreload does. The public class stands for our subclass of it."""
    ours = _subclasses.get(kind.__name__)
    is_public = ours is not None and ours.__mro__[1] is kind
    vars(object)["__class__"].__set__(kernel, ours if is_public else kind)


def _pickled(kernel: Any, protocol: int) -> Any:
    """Pickles a kernel as CuPy's own class, so that a stored pickle needs no gpumagic."""
    reduced: Any = object.__reduce_ex__(kernel, max(protocol, 2))
    if not _is_ours(type(kernel)):
        return reduced
    make, (_, *arguments), *state = reduced
    return make, (kernel.__class__, *arguments), *state


def _copied(kernel: Any, memo: dict[int, Any] | None = None) -> Any:
    return copy._reconstruct(kernel, memo, *object.__reduce_ex__(kernel, 2))  # type: ignore[attr-defined]


def _subclass(base: Any, **methods: Any) -> Any:
    if base.__name__ not in _subclasses:
        members = {"__module__": "cupy", "__doc__": base.__doc__, "__slots__": ()}
        members |= {"__class__": property(_public_class, _change_class)}  # which pickle compares
        members |= {"__reduce_ex__": _pickled, "__copy__": _copied, "__deepcopy__": _copied}
        _subclasses[base.__name__] = _InPlaceOfItsBase(base.__name__, (base,), members | methods)
    return _subclasses[base.__name__]


def locate(name: str, stream: Any = None) -> Target:
    cuda = sys.modules["cupy"].cuda
    index = cuda.runtime.getDevice()
    stream = cuda.get_current_stream(index) if stream is None else stream
    return name, index, stream.ptr, stream


def _locate_jit(args: Arguments, kwargs: Keywords) -> Target | None:
    function = args[0]._func
    if str(function.__module__).partition(".")[0] in PACKAGES:
        return None
    return locate(function.__name__, args[5] if len(args) > 5 else kwargs.get("stream"))


def _describer(name: str) -> Callable[[Arguments, Keywords], Launch | None]:
    """Returns that function of `launches`, a module that is imported only for a launch."""
    return lambda *call: getattr(importlib.import_module(".launches", __package__), name)(*call)


def _compiled(kernel: Any, gpu: int, *types: Any) -> Any:
    """Returns the function that an ElementwiseKernel launches, which under --check is a copy."""
    base = _subclasses["ElementwiseKernel"].__mro__[1]
    function, offer = base._get_elementwise_kernel(kernel, gpu, *types), offered.substitution
    if offer is None or offer.launch.kernel is not kernel:
        return function
    return offer.choose(lambda: offer.launch.compiled(function, types)) or function


def intercept(cupy: Any, watch: Watch) -> None:
    get_device, get_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

    def locate_kernel(args: Arguments, kwargs: Keywords) -> Target:
        """Does what `locate` does, without its look-ups."""
        index = get_device()
        stream = (kwargs and kwargs.get("stream")) or get_stream(index)
        return args[0].name, index, stream.ptr, stream

    for name in _KERNELS:
        base = getattr(cupy, name)
        describe = _describer("describe_raw" if name == "RawKernel" else "describe_generated")
        launch = watch(base.__call__, HookPoint(Kind.KERNEL, PACKAGES, locate_kernel, describe))
        hooks = {"_get_elementwise_kernel": _compiled} if name == "ElementwiseKernel" else {}
        session.replace(cupy, name, _subclass(base, __call__=launch, **hooks))

    @functools.wraps(get := cupy.RawModule.get_function)
    def get_function(module: Any, name: str) -> Any:
        kind = _subclasses["RawKernel"]
        kernel = kind.__new__(kind)
        try:
            kernel.__setstate__(get(module, name).__getstate__())
        except BaseException as error:
            drop_own_frames(error)
            raise
        _ = kernel.kernel  # as CuPy does, which ties it to the module that is loaded now
        return kernel

    session.replace(cupy, "RawModule", _subclass(cupy.RawModule, get_function=get_function))

    def intercept_jit(interface: Any) -> None:
        if kind := getattr(interface, "_JitRawKernel", None):
            point = HookPoint(Kind.KERNEL, PACKAGES, _locate_jit, _describer("describe_jit"))
            session.replace(kind, "__call__", watch(kind.__call__, point))

    when_imported("cupyx.jit._interface", intercept_jit)
    loaded.record(cupy)
