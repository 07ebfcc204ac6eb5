"""Numba-CUDA. It takes the driver's context and has no current stream, so it needs no adapter."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ...core import resets
from ...session import session
from .. import error_text
from ..default_stream import ordered_with_guard
from ..hook_points import Arguments, HookPoint, Keywords, Kind, Launch, Sizes, Target, Watch
from ..library import Errors, Library, Memory, Mistake, Transfer, Watching, lineage
from ..substitution import offered

# The functions of Numba's driver module that queue a copy or a fill.
_COPIES = ("host_to_device", "device_to_host", "device_to_device", "device_memset")
_DEFAULT_STREAMS = (0, 1)  # CUDA has two handles for the legacy stream


def _handle(stream: Any) -> int:
    handle = getattr(stream, "handle", stream)
    return int(getattr(handle, "value", handle) or 0)


def _stream_argument(position: int, args: Arguments, kwargs: Keywords) -> Any:
    return args[position] if len(args) > position else kwargs.get("stream")


def _is_on_default_stream(position: int, args: Arguments, kwargs: Keywords) -> bool:
    try:
        return _handle(_stream_argument(position, args, kwargs)) in _DEFAULT_STREAMS
    except (TypeError, ValueError):  # it is no stream, which Numba will say
        return False


def _order_with_guards(owner: Any, name: str, stream_position: int) -> None:
    is_on_default = functools.partial(_is_on_default_stream, stream_position)
    session.replace(owner, name, ordered_with_guard(getattr(owner, name), is_on_default))


class _NumbaLaunch(Launch):
    """A launch whose `kernel` is a dispatcher, or one of its compiled kernels."""

    needed_version = "Numba-CUDA 0.22, or 0.28 and newer"

    def names(self) -> Sequence[str]:
        return inspect.getfullargspec(self.kernel.py_func).args

    def can_be_substituted(self) -> bool:
        if not hasattr(sys.modules["numba.cuda.dispatcher"], "launch"):
            return hasattr(sys.modules["numba.cuda.cudadrv.driver"], "launch_kernel")
        return hasattr(getattr(sys.modules.get("cuda.core"), "Kernel", None), "handle")

    def compiled(self, handle: Any) -> Any:
        """Returns the compiled kernel that has that handle, of cuda.core's or of the driver's."""
        if not hasattr(self.kernel, "overloads"):
            return self.kernel
        for kernel in self.kernel.overloads.values():
            function = kernel._codelibrary.get_cufunc()
            if getattr(function, "kernel", function.handle) is handle:
                return kernel
        raise LookupError("no compiled kernel has the handle that is being launched")

    def attribute(self, name: str) -> int | None:
        if not hasattr(self.kernel, "_codelibrary"):
            return None
        # Its handle is a CUkernel, which cuFuncGetAttribute refuses.
        known = self.kernel._codelibrary.get_cufunc().attrs
        return {"MAX_THREADS_PER_BLOCK": known.maxthreads, "SHARED_SIZE_BYTES": known.shared}.get(
            name
        )


def _name_of(kernel: Any) -> str:
    """Returns a compiled kernel's name, during its launch."""
    if not hasattr(kernel, "py_func"):  # it comes from Numba's disk cache, but its dispatcher knows
        frames = traceback.walk_stack(sys._getframe())
        callers: list[Any] = [frame.f_locals.get("self") for frame, _ in frames]
        kernel.py_func = next(c for c in callers if "numba.CUDADispatcher" in lineage(c)).py_func
    return str(kernel.py_func.__name__)


def _describe(args: Arguments, kwargs: Keywords) -> Launch:
    kernel, values, grid, block = args[:4]
    shared = args[5] if len(args) > 5 else kwargs.get("sharedmem", 0)
    return _NumbaLaunch(_name_of(kernel), kernel, values, Sizes(grid, block, shared))


def _substitute(launch: Callable[[Any], object], handle: Any, sizes: Sizes, flat: Any) -> object:
    """Launches the kernel, or the instrumented one that --check offers in its place."""
    if (offer := offered.substitution) is None:
        return launch(handle)
    from . import compiled_kernels

    find = functools.partial(offer.launch.compiled, handle)
    launch(offer.choose(lambda: compiled_kernels.of_launch(find(), sizes, flat)) or handle)
    # Numba's copy back to a host array would block where Ctrl-C cannot reach.
    return offer.finish()


def _wrap_flat_launch(dispatcher: Any, driver: Any) -> None:
    """Wraps the launch that gets the flat arguments, after host arrays have been copied."""
    if hasattr(dispatcher, "launch"):
        launch = dispatcher.launch

        def through_cuda_core(stream: Any, config: Any, handle: Any, *flat: Any) -> object:
            sizes = Sizes(config.grid, config.block, config.shmem_size)
            return _substitute(lambda k: launch(stream, config, k, *flat), handle, sizes, flat)

        session.replace(dispatcher, "launch", functools.wraps(launch)(through_cuda_core))
    elif hasattr(driver, "launch_kernel"):  # as in Numba-CUDA 0.22
        launch = driver.launch_kernel

        def through_the_driver(handle: Any, *args: Any, **kwargs: Any) -> object:
            sizes = Sizes(args[0:3], args[3:6], args[6])
            return _substitute(lambda k: launch(k, *args, **kwargs), handle, sizes, args[8])

        session.replace(driver, "launch_kernel", functools.wraps(launch)(through_the_driver))


def _announce_resets(device_class: Any) -> None:
    """Wraps the method through which `numba.cuda.close()` resets each GPU."""
    original = device_class.reset

    @functools.wraps(original)
    def reset(device: Any) -> object:
        return resets.around(int(device.id), functools.partial(original, device))

    session.replace(device_class, "reset", reset)


class NumbaWatching(Watching):
    """How Numba's calls are watched and checked."""

    def intercept(self, module: Any, watch: Watch) -> None:
        def locate(args: Arguments, kwargs: Keywords) -> Target:
            stream = _stream_argument(4, args, kwargs)
            return _name_of(args[0]), None, _handle(stream), None

        if not hasattr(module, "simulator") or "numba.cuda.dispatcher" in sys.modules:
            driver = sys.modules["numba.cuda.cudadrv.driver"]
            _announce_resets(driver.Device)
            dispatcher = sys.modules["numba.cuda.dispatcher"]
            _wrap_flat_launch(dispatcher, driver)
            kernel = dispatcher._Kernel
            point = HookPoint(Kind.KERNEL, Numba.packages, locate, _describe)
            session.replace(kernel, "launch", watch(kernel.launch, point))
            _order_with_guards(kernel, "launch", stream_position=4)
            for name in _COPIES:
                _order_with_guards(driver, name, stream_position=3)

    def locate(self, function: Any, keywords: dict[str, Any]) -> Target | None:
        name = self.kernel_name(function)
        return (name, None, _handle(function.stream), None) if name else None

    def describe(self, function: Any, args: Any, keywords: dict[str, Any]) -> Launch | None:
        sizes = Sizes(function.griddim, function.blockdim, function.sharedmem)
        return _NumbaLaunch(function.dispatcher.__name__, function.dispatcher, args, sizes)

    def kernel_name(self, function: Any) -> str | None:
        configured = "numba._LaunchConfiguration" in lineage(function)  # kernel[grid, block]
        return str(function.dispatcher.__name__) if configured else None


class NumbaErrors(Errors):
    """How Numba's errors are recognised."""

    def error_code(self, error: Any) -> int | None:
        kinds = lineage(error)
        if "numba.CudaAPIError" in kinds:
            return int(getattr(error.code, "value", error.code) or 0) or None
        # It launches through cuda.core.
        return error_text.code_by_name(error) if "cuda.CUDAError" in kinds else None

    def mistake(self, error: Any) -> Mistake | None:
        return error_text.too_much_shared(error)


class NumbaMemory(Memory):
    """How Numba holds GPU memory."""

    def requested(self, error: Any) -> int | None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "memalloc" and "bytesize" in frame.f_code.co_varnames:
                return int(frame.f_locals.get("bytesize", 0))
        return None


class NumbaTransfer(Transfer):
    """How Numba's arrays and state travel to the isolated worker."""

    def is_handle(self, value: Any) -> bool:
        return "numba.DeviceNDArrayBase" in lineage(value)


class Numba(Library):
    """What is known about Numba-CUDA."""

    name, module, packages = "Numba", "numba.cuda", ("numba", "numba_cuda", "cuda")
    tools = ("Dispatcher", "Kernel", "Function", ".Device")

    watching = NumbaWatching()
    errors = NumbaErrors()
    memory = NumbaMemory()
    transfer = NumbaTransfer()

    def borrows_handle(self, stream: Any) -> bool:
        return bool(getattr(stream, "external", False))
