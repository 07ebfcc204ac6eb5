"""The object that rewritten cells call. It lives in builtins, and leaves the namespace alone."""

from __future__ import annotations

import threading
from typing import Any, NoReturn

from ..core.errors import UsageError
from .tracebacks import frameless


class Runner:
    """Its methods are `cells`' functions, imported at first use so that loading stays quick."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.kept = threading.local()

    def __call__(self, header: str) -> NoReturn:
        message = (
            f"{header} was not applied, so the cell did not run. Another extension may have "
            "replaced IPython's AST transformers. Run %reload_ext gpumagic."
        )
        raise frameless(UsageError(message), self.shell)

    def refuse_empty(self, header: str) -> NoReturn:
        message = f"{header} has no code beneath it. Put the code in the same cell."
        raise frameless(UsageError(message), self.shell)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from .cells import Cells

        cells = vars(self).setdefault("_cells", Cells(self.shell, self.kept))
        method = vars(self)[name] = getattr(cells, name)
        return method
