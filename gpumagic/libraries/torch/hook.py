"""The hook point in PyTorch's dispatcher: a Python kernel for each watched operation.

It sits at the CUDA key, which no CPU tensor reaches, and calls the kernel that was there. PyTorch
before 2.9 cannot hand that kernel over, so there it sits at BackendSelect, which CPU tensors pass.
That slows them, breaks named tensors and replaces another package's kernel, so it is opt-in.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from ...core import bugs
from ...session import session
from ..hook_points import Arguments, HookPoint, Keywords, Kind, Operands, Target, Watch
from ..imports import when_imported
from .operations import OPERATIONS, Operation
from .plain import plain
from .snapshots import noter

_HANDLES_KEPT = 4


def _can_sit_at_cuda_key(torch: Any) -> bool:
    return hasattr(torch.library, "get_kernel")


def is_wanted(torch: Any) -> bool:
    """Whether the hook belongs in the dispatcher now."""
    if session.guards or session.checks:
        return True
    return session.watch and (session.watch_was_requested or _can_sit_at_cuda_key(torch))


class _Overload:
    """Our kernel for one overload. Over a later package's kernel it gets a second layer."""

    def __init__(self, torch: Any, function: Any, operation: Operation, watch: Watch) -> None:
        self._torch, self._function = torch, function
        self._at_cuda_key = _can_sit_at_cuda_key(torch)
        point = _point(torch._C, function, operation)
        self._watched: Callable[[Callable[..., Any]], object] = lambda below: watch(below, point)
        # PyTorch hands no named tensor to a Python kernel, and only these operations take any.
        self.is_for_checks_only = hasattr(torch.Tensor, "refine_names") and operation.name in (
            "index_fill",
            "bernoulli",
        )
        self._layers: list[tuple[Any, Callable[..., Any]]] = []  # a registration, and what is below
        self._own: list[object] = []

    def _is_on_top(self) -> bool:
        if not (self._layers and self._at_cuda_key):
            return bool(self._layers)
        table = self._torch._C._dispatch_dump(self._function.name())
        return any(row.startswith("CUDA:") and __file__ in row for row in table.splitlines())

    def add(self) -> None:
        """Puts the kernel on top, unless it is there."""
        if self._is_on_top():
            return
        library = self._torch.library.Library("aten", "IMPL")
        if not self._at_cuda_key:
            below = _redispatch(self._torch._C, self._function)
            library.impl(self._function, self._watched(below), "BackendSelect", with_keyset=True)
        else:
            get_kernel = functools.partial(self._torch.library.get_kernel, self._function, "CUDA")
            below = get_kernel().call_boxed
            kernel = self._watched(functools.partial(self._call, below))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                # Past `Library.impl`, whose list makes PyTorch 2.11 refuse a later package's.
                library.m.impl(self._function.name(), "CUDA", kernel, True)
            # A handle keeps the kernel's code alive for a call that is in it when it is removed.
            self._own = [*self._own[-_HANDLES_KEPT:], get_kernel()]
        self._layers.append((library, below))

    def remove(self) -> None:
        """Removes the layers on top. Another package's kernel may call one that is under it."""
        while self._is_on_top():
            self._layers.pop()[0]._destroy()

    def _call(self, below: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            if not self._torch._C._len_torch_dispatch_stack():
                return below(*args, **kwargs)
            # While a mode is on the stack, as under `no_dispatch()`, PyTorch swaps any Python
            # kernel for the newest one. That is ours, which would call itself without end.
            with self._torch.utils._python_dispatch._disable_current_modes():
                return below(*args, **kwargs)
        except RuntimeError as error:
            is_gone = "SafeKernelFunction has been invalidated" in str(error)
            if not (is_gone and self._is_on_top() and self._layers[-1][1] is below):
                raise
        # The package whose kernel was below ours has taken it out.
        self.remove()
        self.add()
        return self._layers[-1][1](*args, **kwargs)


class Hook:
    """Our kernels, which are in the dispatcher while anything is being watched."""

    def __init__(self, torch: Any, watch: Watch) -> None:
        self._torch = torch
        self._overloads = _overloads(torch, watch)
        session.undo.callback(self._set, False)
        session.on_watching.append(self._follow)
        session.after_cell.append(self._follow)
        self._set(is_wanted(torch))

    def _circumstances(self, wanted: bool) -> tuple[bool, bool, int]:
        return wanted, bool(session.checks), len(self._torch.library._impls)

    def _set(self, wanted: bool) -> None:
        for overload in self._overloads:
            if wanted and (session.checks or not overload.is_for_checks_only):
                overload.add()
            else:
                overload.remove()
        self._set_under = self._circumstances(wanted)

    def _follow(self) -> None:
        """Acts if watching has begun or ended, or if another package has changed its kernels."""
        wanted = is_wanted(self._torch)
        if self._set_under != self._circumstances(wanted):
            with bugs.contained("some of PyTorch's operations are not watched"):
                self._set(wanted)


@functools.cache
def _overloads(torch: Any, watch: Watch) -> list[_Overload]:
    """Returns our kernels, made once. Their handles tie them to C++, so they are never freed."""
    return [_Overload(torch, *each, watch) for each in _watched_overloads(torch)]


def hide_from_compiler() -> None:
    """Keeps Dynamo from compiling the watcher, where a function falls back to eager code."""

    def hide(rules: Any) -> None:
        rules.add("gpumagic")
        session.undo.callback(rules._recompile_re)
        session.undo.callback(rules.SKIP_DIRS.remove, rules.SKIP_DIRS[-1])

    when_imported("torch._dynamo.trace_rules", hide)


def _watched_overloads(torch: Any) -> list[tuple[Any, Operation]]:
    found = []
    for name, operation in OPERATIONS.items():
        packet = getattr(torch.ops.aten, name, None)
        for function in [getattr(packet, each) for each in packet.overloads()] if packet else ():
            # An embedding has no kernel of its own, but the table's size is known only there.
            if function.name() == "aten::embedding" or _has_cuda_kernel(torch._C, function):
                found.append((function, operation))
    return found


def _has_cuda_kernel(native: Any, function: Any) -> bool:
    name = function.name()
    if name.endswith(".float") or not native._dispatch_has_kernel(name):  # .float takes no data
        return False
    return bool(native._dispatch_has_kernel_for_dispatch_key(name, "CUDA"))


def _redispatch(native: Any, function: Any) -> Callable[..., Any]:
    below = native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)
    redispatch = getattr(function._handle, "redispatch_boxed", function.redispatch)
    return lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs)


def _point(native: Any, function: Any, operation: Operation) -> HookPoint:
    cuda, stream_of = native.DispatchKey.CUDA, native._cuda_getCurrentRawStream
    plainly = native.DisableTorchFunction  # no subclass or mode must see these questions
    gpu_of = native.TensorBase.get_device  # unbound, since a subclass may override it
    schema = function._schema
    name, names = schema.name.removeprefix("aten::"), [each.name for each in schema.arguments]

    def locate(args: Arguments, kwargs: Keywords) -> Target | None:
        if not args[0].has(cuda):
            return None
        with plainly():
            index = gpu_of(args[1])
        return None if index < 0 else (operation.name, index, stream_of(index), None)

    def bounds(args: Arguments) -> str:
        with plainly():
            try:
                return operation.bounds(plain(args[1]), *args[2:])
            except (IndexError, RuntimeError):  # it has no such dimension, or is nested
                return ""

    def describe(args: Arguments, kwargs: Keywords) -> Operands:
        from .operands import TorchOperands  # which only checks need

        arguments = dict(zip(names, args[1:], strict=False), **kwargs)
        return TorchOperands(name, operation.name, arguments)

    return HookPoint(
        Kind.OPERATION, ("torch",), locate, describe, bounds, noter(name, operation.name, names)
    )
