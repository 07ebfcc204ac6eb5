"""The places where a NaN or an infinity matters, and so raises: losses, gradients and weights."""

import collections
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ..core.errors import NanError
from ..libraries.torch import modes
from . import evidence, probes, reports
from .origins import Origin, Taint
from .tracing import Operation, Tracer

_LOSSES_KEPT = 200
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "batch_norm_with_update")
_UNSCALE, _UPDATE_SCALE = "amp_foreach_non_finite_check_and_unscale", "amp_update_scale"
WITH_A_SINK = {"multinomial", "native_batch_norm_legit", _UNSCALE, _UPDATE_SCALE, *_BATCH_NORMS}


class Sinks:
    """Raises NanError at the sinks. Its methods run where no dispatch mode sees their probes."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.step = 0  # the steps that the latest optimizer has taken
        self._losses: collections.deque[float] = collections.deque(maxlen=_LOSSES_KEPT)
        self._overflow: Origin | None = None  # in the gradients that a GradScaler has just seen
        self._leaves: list[Callable[[], Any]] = []  # with bad gradients that nothing has judged

    def start_counting(self) -> None:
        """Counts steps from 1 again, as in a new cell."""
        self._steps.clear()
        self._losses.clear()
        self.step = 0

    def _origin_in(self, tensor: Any) -> Origin | None:
        kinds = probes.kinds_in(tensor)
        return self._tracer.taint_of(tensor, kinds).worst if any(kinds) else None

    def _first_bad(self, tensors: Iterable[Any]) -> tuple[Any, Origin] | None:
        """Returns the first of the tensors that has a bad value, with that value's origin."""
        floats = probes.floats_in(tensors)
        for tensor in floats if floats and probes.may_be_bad(floats) else ():
            if origin := self._origin_in(tensor):
                return tensor, origin
        return None

    def _error(
        self, what: str, origin: Origin, outcome: str = "", is_stepping: bool = False
    ) -> NanError:
        headline = f"{what} became {'NaN' if origin.is_nan else 'infinite'}"
        if self.step or is_stepping:
            headline += f" at optimizer step {self.step + 1:,}"
        self._leaves = []
        return reports.error_of(headline, origin, evidence.has_grown(list(self._losses)), outcome)

    def before_backward(self, roots: Iterable[Any]) -> None:
        for loss in (each for each in probes.floats_in(roots) if each.numel() == 1):
            probes.waits += 1
            if math.isfinite(value := loss.item()):
                self._losses.append(value)
            # A gradient penalty is made of scaled gradients, which are allowed to overflow.
            elif (origin := self._origin_in(loss)) and not origin.is_scaled:
                raise self._error("the loss", origin, "the backward pass has not run.")

    def after_backward(self, roots: Iterable[Any]) -> None:
        """Notes the leaves that have got a bad gradient, in case no optimizer ever takes it."""
        taints = self._tracer.taints
        left, seen = [getattr(each, "grad_fn", None) for each in roots] if taints else [], set()
        self._leaves = []
        while left:
            if (node := left.pop()) is None or node in seen:
                continue
            seen.add(node)
            left += [following for following, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if any(
                g.untyped_storage() in taints for g in probes.floats_in([getattr(leaf, "grad", 0)])
            ):
                self._leaves.append(modes.weakly(leaf))

    def at_the_end(self) -> None:
        """Raises for a bad gradient that neither an optimizer nor a GradScaler has taken."""
        leaves, self._leaves = [each() for each in self._leaves], []
        if self._tracer.is_scaling:  # it may take them in a later cell
            return
        self._check_gradients([each for each in leaves if each is not None], is_stepping=False)

    def _check_gradients(self, leaves: list[Any], is_stepping: bool) -> None:
        if found := self._first_bad(each.grad for each in leaves):
            leaf = next(each for each in leaves if each.grad is found[0])
            name = modes.name_of(leaf, sys._getframe())[0]
            outcome = "the optimizer has not changed the weights." if is_stepping else ""
            what = f"the gradient of {name}" if name else "a gradient"
            raise self._error(what, found[1], outcome, is_stepping)

    def before_step(self, optimizer: Any) -> None:
        self.step, self._leaves = self._steps.get(optimizer, 0), []
        # A GradScaler calls a fused optimizer even for a step that is to be skipped.
        if not bool(getattr(optimizer, "found_inf", False)):
            self._check_gradients(_parameters(optimizer), is_stepping=True)

    def after_step(self, optimizer: Any) -> None:
        taints = self._tracer.taints
        trained = (each for each in _parameters(optimizer) if taints and each.grad is not None)
        for weight in probes.floats_in(trained):
            origin = self._origin_in(weight) if weight.untyped_storage() in taints else None
            # An infinity that the update has not made is the program's own, as in a mask.
            if origin and (origin.is_nan or (origin.operation and not origin.is_intended)):
                name = modes.name_of(weight, sys._getframe())[0]
                raise self._error(name or "a weight", origin, "the weights are corrupted.", True)
        self.step = self._steps[optimizer] = self.step + 1

    def around(
        self, operation: Operation, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Makes a call of one of the operations in WITH_A_SINK."""
        if operation.name == "multinomial" and (found := self._first_bad(args[:1])):
            raise self._error("the probabilities to sample from", found[1])
        if operation.name == _UNSCALE:
            found, self._leaves = self._first_bad(args[0]), []
            self._overflow = found[1] if found else self._overflow
        result = self._tracer.run(operation, call, args, kwargs)
        if operation.name == _UPDATE_SCALE:
            overflow, self._overflow, self._tracer.is_scaling = self._overflow, None, False
            if overflow is not None and args[0].item() <= 1:
                outcome = "the GradScaler has skipped steps until its scale fell to 1."
                raise self._error("a gradient", overflow, outcome)
        elif "batch_norm" in operation.name:
            self._check_statistics(args, result[0])
        return result

    def _check_statistics(self, args: Any, output: Any) -> None:
        """Checks BatchNorm's running statistics, which its schema does not list as written."""
        statistics = probes.floats_in(args[3:5])
        is_training = len(args) < 6 or args[5] is not False
        if not (is_training and statistics and probes.may_be_bad(statistics)):
            return
        origin = self._origin_in(args[0]) or self._origin_in(output)
        for each in statistics if origin else ():
            self._tracer.taints[each.untyped_storage()] = Taint(origin, origin)
        if found := self._first_bad(statistics):
            outcome = "they stay so, and would corrupt the results in eval mode."
            raise self._error("BatchNorm's running statistics", found[1], outcome)


def _parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]
