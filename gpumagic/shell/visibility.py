"""The warning about a change to CUDA_VISIBLE_DEVICES that comes too late."""

import os

from ..backends.cuda import detect
from ..core.notices import say
from ..session import session


class VisibilityWatch:
    """A watch on the variable, from the cell that started CUDA on."""

    def __init__(self) -> None:
        self._started: str | None = None
        self._told = False
        self._look("before gpumagic was loaded")

    def _look(self, when: str) -> None:
        if detect.cuda_started():
            self._started = session.cuda_started = when
            self._setting = self._in_force = os.environ.get("CUDA_VISIBLE_DEVICES")

    def after_cell(self, cell: int | None) -> bool:
        """Warns if the variable has changed since CUDA started.

        It returns True the first time that a cell ends with CUDA started.
        """
        if self._started is None:
            self._look(f"in In[{cell}]" if cell else "in the cell that loaded gpumagic")
        elif (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) != self._setting:
            self._setting = setting
            if setting != self._in_force:
                say(
                    f"changing CUDA_VISIBLE_DEVICES has no effect on this kernel: CUDA started "
                    f"{self._started}. Restart and set it first, or choose a GPU with %device."
                )
        is_news, self._told = self._started is not None and not self._told, bool(self._started)
        return is_news
