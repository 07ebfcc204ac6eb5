"""Follows NaNs and infinities from each operation's inputs to its outputs."""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ..faults.raising import HIDDEN
from ..libraries.torch import explaining, modes
from ..libraries.torch.snapshots import running_modules
from ..marks import sites, stacks
from ..marks.sites import Call, Site
from . import evidence, probes
from .origins import Origin, Part, Taint

_MOST_PARTS = 256
# These do not read the tensor that they write to.
_OVERWRITING = ("copy", "fill", "zero", "normal", "uniform", "bernoulli", "random")
_COMPUTING_NO_TENSOR = ("unsafe_view", "local_scalar_dense")
# These only select, move or fill in values, so only a bad input gives them a bad output.
_SELECTING = {
    *("relu", "threshold_backward", "clone", "cat", "neg", "ones_like", "zeros_like", "zeros"),
    *("new_zeros", "select_backward", "slice_backward", "max_pool2d_with_indices"),
}
# Their later outputs are bookkeeping, which may well be infinite or uninitialised.
_ONLY_THE_FIRST_OUTPUT = ("attention", "_loss", "rnn", "lstm", "batch_norm", "layer_norm")


class Operation(NamedTuple):
    """What --nan needs of an operation's schema."""

    name: str  # with no `_foreach_`, and no underscore at either end
    written: tuple[tuple[int, str], ...] = ()  # the positions and names of arguments
    is_pointwise: bool = False
    is_foreach: bool = False
    reads_its_target: bool = False
    has_probed_target: bool = False
    has_one_result: bool = False
    only_selects: bool = False


@functools.cache
def operation_of(function: Any) -> Operation | None:
    """Returns what to know of an operator, or None if it computes no tensor, as for a view."""
    if not hasattr(function, "_schema"):
        return None
    full = function.name().partition("::")[2].partition(".")[0]
    name, arguments = full.removeprefix("_foreach").strip("_"), function._schema.arguments
    aliases = [(at, each) for at, each in enumerate(arguments) if each.alias_info]
    written = [(at, each) for at, each in aliases if each.alias_info.is_write]
    changes_only_layout = sys.modules["torch"].Tag.inplace_view in function.tags
    if changes_only_layout or len(written) < len(aliases) or name in _COMPUTING_NO_TENSOR:
        return None
    return Operation(
        name=name,
        written=tuple((at, each.name) for at, each in written),
        is_pointwise=sys.modules["torch"].Tag.pointwise in function.tags,
        is_foreach=full.startswith(("_foreach", "_fused_adam", "_fused_sgd", "_amp_foreach")),
        reads_its_target=any(not each.is_out for _, each in written) and name not in _OVERWRITING,
        only_selects=name in _SELECTING,
        has_one_result="backward" not in name and any(w in name for w in _ONLY_THE_FIRST_OUTPUT),
    )


def update_by(optimizer: str, is_first: bool) -> Operation:
    """Returns an optimizer's whole update, whose arguments are the weights and their gradients."""
    # After the first step, the weights have been probed as the results of the step before.
    return Operation(
        optimizer,
        written=((0, "params"),),
        is_foreach=True,
        reads_its_target=True,
        has_probed_target=not is_first,
    )


class Tracer:
    """The origins of the bad values in each live storage. A clean storage has no entry."""

    def __init__(self) -> None:
        self.taints: weakref.WeakKeyDictionary[Any, Taint] = weakref.WeakKeyDictionary()
        # The forward lines whose bad values a `where` has discarded.
        self._discarded: set[tuple[object, int]] = set()
        self.is_scaling = False  # a GradScaler has scaled a loss, and has not been updated since

    def run(
        self, operation: Operation, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Makes an operation's call, and notes the origin of any bad value that it writes."""
        if operation.only_selects and not self.taints and _reads_only_results(args):
            return call()
        targets: list[Any] = []
        if operation.written:
            written = (args[at] if at < len(args) else kwargs.get(n) for at, n in operation.written)
            targets = probes.floats_in(written)
            if operation.reads_its_target and not operation.has_probed_target:
                self._probe_before(targets)
        result = call()
        if not operation.written:
            is_several = operation.has_one_result and isinstance(result, tuple)
            targets = probes.floats_in(result[:1] if is_several else (result,))
        if targets and probes.may_be_bad(targets):
            for target in targets:
                self._note_write(operation, args, kwargs, target)
        elif self.taints:
            self._note_clean(operation, args, targets)
        return result

    def run_kernel(self, name: str, call: Callable[[], Any], values: list[Any]) -> Any:
        """Launches the user's own kernel, which may write to any tensor that it is given."""
        tensors = probes.floats_in(values)
        before = [probes.kinds_in(each) for each in tensors]
        # An output from torch.empty() may hold anything before the launch.
        inputs = [
            each
            for each, kinds in zip(tensors, before, strict=True)
            if not any(kinds) or "empty" not in self.taint_of(each, kinds).worst.operation
        ]
        copies = [each.detach().clone() for each in inputs]
        for each, copy in zip(inputs, copies, strict=True):
            if taint := self.taints.get(each.untyped_storage()):
                self.taints[copy.untyped_storage()] = taint
        result = call()
        for tensor, kinds in zip(tensors, before, strict=True):
            if probes.kinds_in(tensor) != kinds or not any(tensor is each for each in inputs):
                self._note_write(Operation(f"kernel {name}"), copies, {}, tensor)
        for tensor in probes.floats_in([result]):  # as from a C++ extension
            if not any(tensor is each for each in tensors):
                self._note_write(Operation(f"kernel {name}"), copies, {}, tensor)
        return result

    def _probe_before(self, targets: list[Any]) -> None:
        """Notes the bad values that are there before an operation writes in place."""
        if targets and probes.may_be_bad(targets):
            for target in targets:
                if any(kinds := probes.kinds_in(target)):
                    self.taint_of(target, kinds)
        elif self.taints:
            self._forget(targets)

    def _forget(self, clean: list[Any]) -> None:
        for tensor in clean:
            storage = tensor.untyped_storage()
            if tensor.numel() * tensor.element_size() == storage.nbytes():
                self.taints.pop(storage, None)

    def _note_clean(self, operation: Operation, args: Any, targets: list[Any]) -> None:
        if operation.written:
            self._forget(targets)
        elif operation.name == "where":
            for branch in probes.floats_in(args):
                if taint := self.taints.get(branch.untyped_storage()):
                    self._discarded.update(taint.worst.site.stack[:1])

    def taint_of(self, tensor: Any, kinds: tuple[bool, bool]) -> Taint:
        """Returns the origins of a tensor's bad values. One that was never seen is the tensor."""
        storage = tensor.untyped_storage()
        known = self.taints.get(storage, Taint(None, None))
        nan, inf = known.nan, known.inf
        if kinds[0] and nan is None:
            nan = self._already_in(tensor, is_nan=True)
        if kinds[1] and inf is None:
            inf = self._already_in(tensor, is_nan=False)
        self.taints[storage] = Taint(nan, inf, known.parts)
        found = _in_parts(self.taints[storage], tensor)
        return Taint(found.nan if kinds[0] else None, found.inf if kinds[1] else None)

    def _already_in(self, tensor: Any, is_nan: bool) -> Origin:
        name, whole = modes.name_of(tensor, sys._getframe())
        position = probes.first_position(whole.isnan() if is_nan else whole.isinf())
        origin = self._origin_here("", is_nan)
        unnamed = f"a tensor of shape {tuple(whole.shape)}" if whole.dim() else "a scalar"
        origin.tensor = name or unnamed
        if position:
            origin.evidence = (
                f"The first is at position {position[0] if whole.dim() == 1 else position}."
            )
        return origin

    def _note_write(
        self, operation: Operation, args: Any, kwargs: dict[str, Any], out: Any
    ) -> None:
        has_nan, has_inf = probes.kinds_in(out)
        if not (has_nan or has_inf):
            return self._forget([out])
        if operation.is_foreach:
            args = _entries_beside(out, args)
        nans: list[Origin] = []
        infs: list[Origin] = []
        inputs = []
        for each in _likeliest_first(operation, args, kwargs, out):
            if each is not out:
                inputs.append(each)
                taint = (
                    self.taint_of(each, probes.kinds_in(each))
                    if probes.may_be_bad([each])
                    else None
                )
            else:
                taint = (
                    self.taints.get(out.untyped_storage()) if operation.reads_its_target else None
                )
                taint = taint and _in_parts(taint, out)
            nans += filter(None, [taint and taint.nan])
            infs += filter(None, [taint and taint.inf])
        # An overflow is likelier to matter than a mask that is beside it.
        inf = min(infs, key=lambda origin: origin.is_intended, default=None)
        nan = nans[0] if nans else None
        if has_nan and nan is None:
            nan = self._born(operation, args, kwargs, inputs, out, is_nan=True)
            nan.cause = inf
            nan.is_scaled |= inf is not None and inf.is_scaled
        if has_inf and inf is None:
            inf = self._born(operation, args, kwargs, inputs, out, is_nan=False)
        self._keep(out, Taint(nan if has_nan else None, inf if has_inf else None))
        return None

    def _keep(self, out: Any, taint: Taint) -> None:
        storage = out.untyped_storage()
        rest = self.taints.get(storage)
        if rest and out.numel() * out.element_size() < storage.nbytes():
            axes = sorted(zip(out.stride(), out.shape, strict=True), reverse=True)
            parts = (*rest.parts[-_MOST_PARTS:], Part(out.storage_offset(), axes, *taint[:2]))
            taint = Taint(rest.nan or taint.nan, rest.inf or taint.inf, parts)
        self.taints[storage] = taint

    def _born(
        self,
        operation: Operation,
        args: Any,
        kwargs: dict[str, Any],
        inputs: list[Any],
        out: Any,
        is_nan: bool,
    ) -> Origin:
        origin = self._origin_here(operation.name, is_nan)
        node = sys.modules["torch"]._C._current_autograd_node()
        if node is not None:
            origin.operation, origin.is_scaled = node.name(), self.is_scaling
        for given in (*args, *kwargs.values()):
            if isinstance(given, float) and not math.isfinite(given):
                origin.is_intended = True  # and made anew in each step, so it gets no slow evidence
                origin.evidence = f"It was given {given} as a Python number."
                return origin
        birth = evidence.Birth(
            name=operation.name,
            args=tuple(args),
            inputs=inputs,
            output=out,
            is_nan=is_nan,
            is_pointwise=operation.is_pointwise and not operation.written,
            node=node.name() if node is not None else "",
            eps=kwargs.get("eps"),
        )
        origin.evidence, origin.remedy = evidence.describe(birth), evidence.remedy_for(birth)
        if node is not None and not self._discarded.isdisjoint(origin.site.stack[:1]):
            origin.remedy = evidence.WHERE
        return origin

    def _origin_here(self, operation: str, is_nan: bool) -> Origin:
        frame = sys._getframe(1)
        site: Site = sites.of_call(stacks.walk(frame, HIDDEN), None, Call(is_kernel=False))
        modules, forward = running_modules(frame), modes.forward_of_running_node()
        if forward is not None:
            site = site._replace(stack=(forward.line, *site.stack))
            modules = [module for each in forward.modules if (module := each()) is not None]
        path = explaining.path_of(modules)
        return Origin(is_nan, operation, site, path, is_backward=forward is not None)


def _in_parts(taint: Taint, tensor: Any) -> Taint:
    """Returns the origins of a tensor's first NaN and first infinity, by who has written there."""
    if not taint.parts:
        return taint

    def writer_of_first(is_bad: Any) -> Part | Taint:
        steps = zip(probes.first_position(is_bad), tensor.stride(), strict=True)
        offset = tensor.storage_offset() + sum(index * stride for index, stride in steps)
        return next((each for each in reversed(taint.parts) if each.holds(offset)), taint)

    return Taint(
        writer_of_first(tensor.isnan()).nan or taint.nan,
        writer_of_first(tensor.isinf()).inf or taint.inf,
    )


def _reads_only_results(args: Any) -> bool:
    """Whether each input is an operation's result, and so has been probed already."""
    if sys.modules["torch"]._C._current_graph_task_id() != -1:
        return True
    return all(each.grad_fn is not None for each in probes.floats_in(args))


def _entries_beside(target: Any, args: Any) -> list[Any]:
    """Returns a foreach operation's arguments for the one entry that has written the target."""
    lists = [each for each in args if isinstance(each, list | tuple)]
    found = (at for each in lists for at, entry in enumerate(each) if entry is target)
    if (index := next(found, None)) is None:
        return list(args)
    return [each[index] if isinstance(each, list | tuple) and each else each for each in args]


def _likeliest_first(
    operation: Operation, args: Any, kwargs: dict[str, Any], out: Any
) -> list[Any]:
    """Returns the inputs, beginning with any that is bad just where the output first is."""
    inputs = probes.floats_in([*args, *kwargs.values()])
    if len(inputs) < 2 or not operation.is_pointwise:
        return inputs
    position = probes.first_position(~out.isfinite())
    if operation.name == "where":
        return inputs[:1] if probes.value_at(args[0], out.shape, position) else inputs[1:]
    return sorted(
        inputs, key=lambda each: math.isfinite(probes.value_at(each, out.shape, position) or 0)
    )
