"""Hooks into PyTorch's operations, and says which of its work is not watched."""

import functools
import sys
from typing import Any

from ...session import session
from .. import hook_points
from ..hook_points import Stepper, Unwatched, Watch
from ..library import Watching

_UNCOMPILED = (
    'to look inside compiled code, run it uncompiled: torch.compiler.set_stance("force_eager")'
)
_NOT_HOOKED = (
    "%load_ext alone does not watch PyTorch before version 2.9. After the restart, "
    "%config GPUMagic.watch = True does, and so does a %%device header"
)


class PyTorchWatching(Watching):
    """How PyTorch's calls are watched and checked."""

    def intercept(self, module: Any, watch: Watch) -> None:
        from . import hook

        hook.hide_from_compiler()
        if module.version.cuda is not None:
            # It cannot be taken back, so it does nothing if the session has ended by then.
            due = [functools.partial(hook.Hook, module, watch)]
            session.undo.callback(due.clear)
            module.cuda._lazy_call(lambda: hook_points.attempt("PyTorch", due[0]) if due else None)

    def stepping(self, module: Any, step: Stepper) -> Any:
        from .stepping import mode_for

        return mode_for(module, step)

    def unwatched(self, module: Any) -> Unwatched | None:
        if not module.cuda.is_initialized():
            return None
        from . import hook

        if session.watch and not hook.is_wanted(module):
            return Unwatched(["any PyTorch operation"], _NOT_HOOKED, is_stepped=True)
        kinds = ["a backward pass", "another PyTorch operation", "a C++ extension"]
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        if not counters.get("stats", {}).get("unique_graphs"):
            return Unwatched(kinds, is_stepped=True)
        return Unwatched([*kinds, "compiled code"], _UNCOMPILED, is_stepped=True)
