"""An IPython shell in this process, for forked tests that need cells but no kernel."""

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

KERNELS = """\
import cupy as cp, gpumagic as gm, sample_kernels as kernels
ok, bad = kernels.noop(), kernels.illegal_address()
old_ok, old_bad = kernels.unwatched(ok), kernels.unwatched(bad)
G = (1,), (1,), ()
"""


class Shell:
    def __init__(self, setup=""):
        config = Config(HistoryManager={"enabled": False})
        self.ipython = InteractiveShell.instance(config=config, colors="nocolor")
        self.ipython.InteractiveTB.set_mode("Minimal")  # much quicker than drawing the frames
        self.variables = self.ipython.user_ns
        self.ok(f"%load_ext gpumagic\n{setup}")

    def run(self, cell):
        return self.ipython.run_cell(cell, store_history=True)

    def ok(self, cell):
        result = self.run(cell)
        result.raise_error()
        return result.result

    def fails(self, cell):
        """The exception, which also gets the cell's number as `.cell`."""
        result = self.run(cell)
        assert result.error_in_exec is not None
        result.error_in_exec.cell = result.execution_count
        return result.error_in_exec
