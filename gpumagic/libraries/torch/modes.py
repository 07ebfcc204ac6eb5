"""The dispatch mode of --step and --nan, which stores forward lines in autograd's nodes."""

import contextlib
import functools
import importlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .snapshots import running_modules

_FORWARD = "gpumagic_forward"  # the key in a node's metadata
_NOT_THE_USERS = ("torch", "gpumagic")

# Gets an operation, its arguments' classes that have their own dispatch, and the arguments.
Dispatch = Callable[[Any, Any, Any, dict[str, Any]], Any]


class Forward(NamedTuple):
    """Where the forward pass made one of autograd's nodes."""

    line: tuple[CodeType, int]
    modules: tuple[Callable[[], Any], ...] = ()  # weak references, innermost first


def forward_of_running_node() -> Forward | None:
    """Returns where the running backward node was made, if there is one and that is known."""
    node = sys.modules["torch"]._C._current_autograd_node()
    found: Forward | None = None if node is None else node.metadata.get(_FORWARD)
    return found


def leaves(values: Any) -> Iterator[Any]:
    """Yields the values in nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from leaves(value)
        else:
            yield value


def weakly(tensor: Any) -> Callable[[], Any]:
    reference: Callable[[], Any] = sys.modules["torch.utils.weak"].TensorWeakRef(tensor)
    return reference


@functools.cache
def _is_plumbing(module: object) -> bool:
    return str(module).partition(".")[0] in _NOT_THE_USERS


def _own_frame(frame: FrameType | None) -> FrameType | None:
    while frame and _is_plumbing(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def _fills(value: Any, storage: Any) -> bool:
    """Whether the value is a tensor that takes up all of that storage."""
    torch = sys.modules["torch"]
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return False
    return value.untyped_storage() is storage and bool(value.nbytes == storage.nbytes())


def name_of(tensor: Any, frame: FrameType) -> tuple[str, Any]:
    """Returns the user's name for a tensor or for the one that it is a view of, and that tensor.

    It looks in the running modules, and then in the callers' variables. The name may be empty.
    """
    torch, storage = sys.modules["torch"], tensor.untyped_storage()
    holders = [(type(each).__name__, each) for each in running_modules(frame)[-1:]]
    for caller, _ in reversed(list(traceback.walk_stack(frame))):
        if _own_frame(caller) is caller:
            holders += [(n, v) for n, v in caller.f_locals.items() if not n.startswith("_")]
    for name, holder in holders:
        parts = [(name, holder)]
        if issubclass(type(holder), torch.nn.Module):
            named = [*holder.named_parameters(), *holder.named_buffers(), *vars(holder).items()]
            parts = [(f"{name}.{key}", each) for key, each in named]
        elif type(holder) is dict:
            parts = [(f'{name}["{key}"]', each) for key, each in holder.items() if type(key) is str]
        for path, each in parts:
            if each is tensor or _fills(each, storage):
                return path, each
    return "", tensor


class _Forwards:
    """Stores in each of autograd's nodes the line that made it.

    A node's sequence number cannot stand for it, as each thread counts for itself. A result gets
    its node only after the mode has returned it, so its line is stored at the next operation.
    """

    def __init__(self, with_modules: bool) -> None:
        importlib.import_module("torch.utils.weak")
        self._with_modules = with_modules
        self._due: list[tuple[Callable[[], Any], Forward]] = []

    def note(self, function: Any, args: Any, result: Any) -> None:
        torch = sys.modules["torch"]
        if args and (result is args[0] or (result is None and "_foreach" in function.name())):
            # A write gives its target, and a view's base, a new node only in grad mode.
            targets = leaves(args[:1]) if torch.is_grad_enabled() else ()
            results = [each for each in targets if isinstance(each, torch.Tensor)]
            results += [each._base for each in results if each._base is not None]
        elif isinstance(result, torch.Tensor):
            results = [result]
        else:
            results = [each for each in leaves((result,)) if isinstance(each, torch.Tensor)]
        if results and (forward := self._here()):
            self._due += [(weakly(each), forward) for each in results]

    def _here(self) -> Forward | None:
        here = sys._getframe(1)  # its own frame, in a local, would make a cycle that keeps tensors
        if (frame := _own_frame(here)) is None:
            return forward_of_running_node()
        modules = map(weakref.ref, running_modules(here)) if self._with_modules else ()
        return Forward((frame.f_code, frame.f_lineno), tuple(modules))

    def store(self) -> None:
        if not self._due:
            return
        due, self._due = self._due, []
        for reference, forward in due:
            try:
                node = getattr(reference(), "grad_fn", None)
            except RuntimeError:  # a view may refuse to give its node
                continue
            if node is not None:
                known = node.metadata.setdefault(_FORWARD, forward)
                if known is not forward and forward.modules and known.line == forward.line:
                    node.metadata[_FORWARD] = forward


@functools.cache
def mode_class(torch: Any) -> Any:
    """Returns the class of a mode that hands every operation to a `Dispatch` function."""
    modes = importlib.import_module("torch.utils._python_dispatch")
    if not hasattr(modes.TorchDispatchMode, "ignore_compile_internals"):
        # Before 2.9, this import fails if a custom operator is the first to make it, in the mode.
        importlib.import_module("torch._dynamo")
    plain = torch.Tensor.__torch_dispatch__
    aten, profiler = torch.ops.aten, torch.ops.profiler
    # Half of a training step's operations. Neither they nor their backward passes compute anything.
    bookkeeping = {
        *(aten.detach.default, aten.t.default, aten.transpose.int, aten.view.default),
        profiler._record_function_enter_new.default,
        profiler._record_function_exit._RecordFunction,
    }

    class Mode(modes.TorchDispatchMode):  # type: ignore[misc, name-defined]
        supports_higher_order_operators = True

        def __init__(self, dispatch: Dispatch, with_modules: bool = False) -> None:
            super().__init__()
            self._dispatch, self._forwards = dispatch, _Forwards(with_modules)

        def _pop_those_above(self) -> list[Any]:
            stack = modes._get_current_dispatch_mode_stack()
            above: list[Any] = stack[stack.index(self) + 1 :] if self in stack else []
            for _ in above:
                modes._pop_mode()
            return above

        def __exit__(self, *error: object) -> None:
            """Leaves the stack, also from under a mode that the cell has left open."""
            above = self._pop_those_above()
            super().__exit__(*error)
            for each in above:
                modes._push_mode(each)

        @contextlib.contextmanager
        def paused(self) -> Iterator[None]:
            """A block whose operations this mode does not get. Other modes still do."""
            if self not in modes._get_current_dispatch_mode_stack():  # as inside an operation
                yield
                return
            above = self._pop_those_above()
            modes._pop_mode()
            for each in above:
                modes._push_mode(each)
            try:
                yield
            finally:
                for _ in above:
                    modes._pop_mode()
                for each in (self, *above):
                    modes._push_mode(each)

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # gpumagic's frames are skipped anyway, and this would import Dynamo

        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            # `detach` lists its argument's class even if that dispatches nothing, as Parameter.
            types = types and [each for each in types if each.__torch_dispatch__ is not plain]
            with torch._C.DisableTorchFunction():
                if not types and function in bookkeeping:
                    return function(*args, **(kwargs or {}))
                self._forwards.store()
                result = self._dispatch(function, types, args, kwargs or {})
                # An autograd.Function's forward runs without grad, and its result gets a node.
                if torch.is_grad_enabled() or torch._C._current_graph_task_id() == -1:
                    self._forwards.note(function, args, result)
            return result

    return Mode
