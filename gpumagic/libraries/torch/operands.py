"""A call of a PyTorch operation, and whether its values need to be read."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..hook_points import BadValue, Operands
from . import explaining, tensors
from .operations import WAITS_FOR_BACKWARD
from .plain import plain
from .snapshots import running_modules


@contextlib.contextmanager
def _waits_allowed(native: Any) -> Iterator[None]:
    """Suspends `torch.cuda.set_sync_debug_mode`, which is meant for the program's own waits."""
    if not (mode := native._cuda_get_sync_debug_mode()):
        yield
        return
    try:
        native._cuda_set_sync_debug_mode(0)
        yield
    finally:
        native._cuda_set_sync_debug_mode(mode)


class TorchOperands(Operands):
    """The operands of one of the operations that have rules."""

    def judge(self, caller: FrameType | None) -> Callable[[], BadValue | None] | None:
        torch = sys.modules["torch"]
        if caller is None or caller.f_code.co_name == WAITS_FOR_BACKWARD:
            return None  # autograd's own, with the indices of the forward pass
        if torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled():
            return None  # a checkpoint's forward pass, again
        with torch._C.DisableTorchFunction():
            arguments = {name: plain(value) for name, value in self.arguments.items()}
            arguments["deterministic"] = torch.are_deterministic_algorithms_enabled()
            ranges = tensors.ranges_of(Operands(self.operation, self.name, arguments))

        def find_bad() -> BadValue | None:
            with torch._C.DisableTorchFunction(), _waits_allowed(torch._C):
                if not (found := tensors.first_violation(ranges)):
                    return None
                table = id(self.arguments.get("weight", self.arguments.get("self")))
                bad = explaining.described(found, self.name, running_modules(caller), table)
                batch = bad.batch()
            return bad._replace(batch=lambda: batch)

        return find_bad if ranges else None
