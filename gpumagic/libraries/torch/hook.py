"""The seam in PyTorch's dispatcher: a Python kernel for each watched operation.

It sits at the CUDA key, which no CPU tensor reaches, and calls the kernel that was there. PyTorch
before 2.9 cannot hand that kernel over, so there it sits at BackendSelect, which CPU tensors pass.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from ...core import bugs
from ...session import session
from ..imports import when_imported
from ..seams import Arguments, Keywords, Kind, Operands, Seam, Target, Watch
from .operations import OPERATIONS, Operation


class _Overload:
    """Our kernel for one overload of an operation."""

    def __init__(self, torch: Any, function: Any, operation: Operation, watch: Watch) -> None:
        self._torch, self._function = torch, function
        self._at_cuda_key = hasattr(torch.library, "get_kernel")
        below = self._call_below if self._at_cuda_key else _redispatch(torch._C, function)
        self._kernel = watch(below, _seam(torch._C, function, operation))
        self._library: Any = None
        self._again = functools.partial(_Overload, torch, function, operation, watch)
        self._above: _Overload | None = None  # a second kernel of ours, over another package's
        self._own: list[object] = []

    def _call_below(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._below(*args, **kwargs)
        except RuntimeError as error:
            if "SafeKernelFunction has been invalidated" not in str(error):
                raise
        # The package whose kernel was below ours has taken it out.
        self._destroy()
        self.add()
        return self._below(*args, **kwargs)

    def add(self) -> None:
        if self._library is not None:
            return
        library = self._torch.library
        if not self._at_cuda_key:
            self._library = library.Library("aten", "IMPL")
            self._library.impl(self._function, self._kernel, "BackendSelect", with_keyset=True)
            return
        self._below = library.get_kernel(self._function, "CUDA").call_boxed
        self._library = library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            # Past `Library.impl`, whose list makes PyTorch 2.11 refuse a later package's kernel.
            self._library.m.impl(self._function.name(), "CUDA", self._kernel, True)
        # A handle keeps the kernel's code alive for a call that is inside it when it is removed.
        self._own = [*self._own[-1:], library.get_kernel(self._function, "CUDA")]

    def _is_covered(self) -> bool:
        """Whether another package has put its kernel over ours."""
        if self._library is None or not self._at_cuda_key:
            return False
        table = self._torch._C._dispatch_dump(self._function.name())
        return any(row.startswith("CUDA:") and __file__ not in row for row in table.splitlines())

    def remove(self) -> None:
        if self._above is not None:
            self._above.remove()
        # A later package's kernel may call ours, and would fail without it.
        if not self._is_covered():
            self._destroy()

    def stay_on_top(self) -> None:
        if self._above is not None and self._above._library is not None:
            self._above.stay_on_top()
        elif self._is_covered():
            self._above = self._again()
            self._above.add()

    def _destroy(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            library._destroy()


class Hook:
    """Our kernels, which are in the dispatcher while anything is being watched."""

    def __init__(self, torch: Any, watch: Watch) -> None:
        self._torch = torch
        self._overloads = [_Overload(torch, *each, watch) for each in _watched_overloads(torch)]
        self._is_in = False
        self._others = -1  # how many Python kernels there were when ours were last on top
        session.undo.callback(self._remove)
        session.on_watching.append(self._add_if_wanted)
        session.after_cell.append(self._follow)
        self._add_if_wanted()

    def _add_if_wanted(self) -> None:
        if session.is_watching() and not self._is_in:
            for overload in self._overloads:
                overload.add()
            self._is_in, self._others = True, -1

    def _remove(self) -> None:
        self._is_in = False
        for overload in self._overloads:
            overload.remove()

    def _follow(self) -> None:
        """Takes the kernels out if nothing needs them, or gets back on top of a new package's."""
        with bugs.contained("some of PyTorch's operations are not watched"):
            if self._is_in and not session.is_watching():
                self._remove()
            elif self._is_in and self._others != len(self._torch.library._impls):
                self._others = len(self._torch.library._impls)
                for overload in self._overloads:
                    overload.stay_on_top()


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


def _seam(native: Any, function: Any, operation: Operation) -> Seam:
    cuda, stream_of = native.DispatchKey.CUDA, native._cuda_getCurrentRawStream
    plainly = native.DisableTorchFunction  # no subclass or mode must see these questions
    schema = function._schema
    name, names = schema.name.removeprefix("aten::"), [each.name for each in schema.arguments]

    def locate(args: Arguments, kwargs: Keywords) -> Target | None:
        if not args[0].has(cuda):
            return None
        with plainly():
            index = args[1].get_device()
        return None if index < 0 else (operation.name, index, stream_of(index), None)

    def bounds(args: Arguments) -> str:
        with plainly():
            try:
                return operation.bounds(*args[1:])
            except (IndexError, RuntimeError):  # it has no such dimension, or is nested
                return ""

    def describe(args: Arguments, kwargs: Keywords) -> Operands:
        from .operands import TorchOperands  # which only checks need

        arguments = dict(zip(names, args[1:], strict=False), **kwargs)
        return TorchOperands(name, operation.name, arguments)

    return Seam(Kind.OPERATION, ("torch",), locate, describe, bounds)
