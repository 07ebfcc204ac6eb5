"""The hooks through which --nan sees PyTorch's operations, backward passes and optimizers."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..core import bugs, codes
from ..core.errors import NanError, drop_own_frames
from ..core.notices import say_once
from ..libraries import recognise
from ..libraries.library import lineage
from ..libraries.torch import modes
from . import sinks, tracing


class _Thread(threading.local):
    mode: Any = None


class Hooks:
    """The hooks in one PyTorch, from their installation until `remove`."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._thread = torch, _Thread()
        self._tracer = tracing.Tracer()
        self.sinks = sinks.Sinks(self._tracer)
        self._undo = contextlib.ExitStack()
        optimizers = importlib.import_module("torch.optim.optimizer")
        self._undo.callback(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        self._undo.callback(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        self._wrap(torch.autograd, "_engine_run_backward", self._backward)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.partial(wrapper, original))
        self._undo.callback(setattr, owner, name, original)

    def keep_eager(self, frames: Any) -> None:
        """Makes compiled functions run eagerly. `frames` is Dynamo's `eval_frame` module."""

        def callback_from_stance(original: Callable[[Any], Any], callback: Any) -> Any:
            if callback is None or self._thread.mode is None:
                return original(callback)
            say_once(("nan", "eager"), "under --nan, compiled code runs eagerly.")
            return None

        if hasattr(frames, "_callback_from_stance"):
            self._wrap(frames, "_callback_from_stance", callback_from_stance)

    def remove(self) -> None:
        self.follow_this_thread(False)
        self._undo.close()

    def follow_this_thread(self, on: bool) -> None:
        """Starts or stops following this thread's operations, and their backward passes."""
        if on and self._thread.mode is None:
            self._thread.mode = modes.mode_class(self._torch)(self._dispatch, with_modules=True)
            self._thread.mode.__enter__()
        elif not on and self._thread.mode is not None:
            mode, self._thread.mode = self._thread.mode, None
            mode.__exit__(None, None, None)

    def _is_capturing(self) -> bool:
        torch = self._torch
        if torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing():
            say_once(("nan", "capture"), "--nan sees nothing in a graph's capture or its replay.")
            return True
        return False

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """A block whose operations neither a mode nor autograd sees."""
        native = self._torch._C
        with native._DisableTorchDispatch(), native.DisableTorchFunction(), self._torch.no_grad():
            yield

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """A block whose own operations no mode sees, and whose own bugs fail nothing."""
        try:
            with self._unseen():
                yield
        except Exception as error:
            _contain(error)

    def _dispatch(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if types and not any("torch.FakeTensor" in lineage(each) for each in modes.leaves(args)):
            return NotImplemented  # the subclass runs it, and its own operations come here
        if types or not hasattr(function, "_schema") or self._is_capturing():
            return function(*args, **kwargs)
        operation = tracing.operation_of(function)
        if operation.is_view:
            return function(*args, **kwargs)
        call = _Once(functools.partial(function, *args, **kwargs))
        traced = functools.partial(self._tracer.run, operation, call, args, kwargs)
        try:
            if operation.name in sinks.WITH_A_SINK:
                return self.sinks.around(operation, traced, args)
            return traced()
        except Exception as error:
            if call.has_failed:
                raise
            _contain(error)
        return call()

    def run_kernel(self, name: str, launch: Callable[[], Any], values: list[Any]) -> Any:
        """Launches the user's own kernel, as an operation on the tensors among `values`."""
        if self._thread.mode is None or self._is_capturing():
            return launch()
        call = _Once(launch)
        try:
            with self._unseen():
                return self._tracer.run_kernel(name, call, values)
        except Exception as error:
            if call.has_failed:
                raise
            _contain(error)
        return call()

    def _is_followed(self) -> bool:
        # Autograd's own thread inherits the mode from the thread that it works for.
        if self._thread.mode is None and self._torch._C._current_graph_task_id() == -1:
            name = threading.current_thread().name
            say_once(("nan", name), f'--nan does not follow the thread "{name}".')
        return self._thread.mode is not None and not self._is_capturing()

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_followed() or self._torch._C._are_functorch_transforms_active():
            return original(roots, *args, **kwargs)
        with self.probing():
            self.sinks.before_backward(roots)
        result = original(roots, *args, **kwargs)
        with self.probing():
            self.sinks.after_backward(roots)
        return result

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_followed():
            with self.probing():
                self.sinks.before_step(optimizer)
            # With a closure, the step runs the model too.
            self._tracer.is_in_optimizer = not (args[1:] or kwargs.get("closure"))

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._tracer.is_in_optimizer = False
        if self._is_followed():
            with self.probing():
                self.sinks.after_step(optimizer)


class _Once:
    """A call that is made once, even if a bug of gpumagic's interrupts the work around it."""

    __slots__ = ("_call", "_results", "has_failed")

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call, self.has_failed = call, False
        self._results: list[Any] = []

    def __call__(self) -> Any:
        if not self._results:
            self.has_failed = True
            self._results.append(self._call())
            self.has_failed = False
        return self._results[0]


def _contain(error: Exception) -> None:
    """Lets a NanError or a GPU's fault through. Anything else is a bug of gpumagic's."""
    if isinstance(error, NanError) or recognise.cuda_code(error) in codes.FATAL:
        drop_own_frames(error)
        raise error
    bugs.contain("--nan may have missed an operation", error)
