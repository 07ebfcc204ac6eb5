"""The hooks through which --nan sees PyTorch's operations, backward passes and optimizers."""

import contextlib
import functools
import importlib
import sys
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

# The modules of torch.optim whose function of the same name makes a whole update.
_OPTIMIZERS = (
    *("_adafactor", "_muon", "adadelta", "adagrad", "adam", "adamax", "adamw"),
    *("asgd", "nadam", "radam", "rmsprop", "rprop", "sgd"),
)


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
        self._wrap(torch.amp.GradScaler, "scale", self._scale)
        for module in _OPTIMIZERS:
            owner, name = sys.modules.get(f"torch.optim.{module}"), module.lstrip("_")
            if hasattr(owner, name):
                self._wrap(owner, name, functools.partial(self._update, name))

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)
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
    def probing(self) -> Iterator[None]:
        """A block whose own operations no mode sees, and whose own bugs fail nothing."""
        native = self._torch._C
        try:
            with native._DisableTorchDispatch(), native.DisableTorchFunction():
                yield
        except Exception as error:
            _contain(error)

    def _dispatch(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if types and not any("torch.FakeTensor" in lineage(each) for each in modes.leaves(args)):
            return NotImplemented  # the subclass runs it, and its own operations come here
        operation = tracing.operation_of(function)
        if types or operation is None or self._is_capturing():
            return function(*args, **kwargs)
        trace = self.sinks.around if operation.name in sinks.WITH_A_SINK else self._tracer.run
        return _traced(trace, operation, _Once(function, args, kwargs), args, kwargs)

    def run_kernel(self, name: str, launch: Callable[[], Any], values: list[Any]) -> Any:
        """Launches the user's own kernel, as an operation on the tensors among `values`."""
        if self._thread.mode is None or self._is_capturing():
            return launch()
        with self._thread.mode.paused():
            return _traced(self._tracer.run_kernel, name, _Once(launch, (), {}), values)

    def _update(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Makes a built-in optimizer's update as one operation, which saves most of its probes."""
        plain = (self._torch.nn.Parameter, self._torch.Tensor)
        is_plain = len(args) > 1 and all(type(weight) in plain for weight in args[0])
        if not is_plain or self._thread.mode is None or self._is_capturing():
            return original(*args, **kwargs)
        update = tracing.update_by(name, is_first=self.sinks.step == 0)
        call, weights_and_gradients = _Once(original, args, kwargs), args[:2]
        with self._thread.mode.paused():
            return _traced(self._tracer.run, update, call, weights_and_gradients, kwargs)

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._tracer.is_scaling |= scaler.is_enabled()
        return original(scaler, *args, **kwargs)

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

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_followed():
            with self.probing():
                self.sinks.after_step(optimizer)


class _Once:
    """A call that is made once, even if a bug of gpumagic's interrupts the work around it."""

    __slots__ = ("_args", "_function", "_kwargs", "_result", "has_begun", "has_returned")

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self.has_begun = self.has_returned = False

    def __call__(self) -> Any:
        if not self.has_returned:
            self.has_begun = True
            self._result = self._function(*self._args, **self._kwargs)
            self.has_returned = True
        return self._result


def _traced(trace: Callable[..., Any], what: object, call: _Once, *arguments: Any) -> Any:
    """Has `trace` make the call. If it fails by a bug of its own, the call is made all the same."""
    try:
        return trace(what, call, *arguments)
    except Exception as error:
        if call.has_begun and not call.has_returned:
            raise
        _contain(error)
    return call()


def _contain(error: Exception) -> None:
    """Lets a NanError or a GPU's fault through. Anything else is a bug of gpumagic's."""
    if isinstance(error, NanError) or recognise.cuda_code(error) in codes.FATAL:
        drop_own_frames(error)
        raise error
    bugs.contain("--nan may have missed an operation", error)
