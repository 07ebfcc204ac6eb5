"""The object that rewritten cells call. It lives in builtins, and leaves the namespace alone."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NoReturn

from ..core.errors import UsageError
from .tracebacks import frameless

if TYPE_CHECKING:
    from .cells import Cells


class Runner:
    """A front for `Cells`, which loads at first use to keep loading quick."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell

    @functools.cached_property
    def cells(self) -> Cells:
        from .cells import Cells

        return Cells(self.shell)

    @property
    def in_use(self) -> bool:
        return "cells" in vars(self)

    def __call__(self, header: str) -> NoReturn:
        message = (
            f"{header} was not applied, so the cell did not run. Another extension may have "
            "replaced IPython's AST transformers. Run %reload_ext gpumagic."
        )
        raise frameless(UsageError(message), self.shell)

    def refuse_empty(self, header: str) -> NoReturn:
        message = (
            f"{header} has no code beneath it. Put the code in the same cell, or write "
            f"{header[1:]} to guard every later cell."
        )
        raise frameless(UsageError(message), self.shell)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = vars(self)[name] = getattr(self.cells, name)
        return method
