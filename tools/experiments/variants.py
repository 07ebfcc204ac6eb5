"""The ways to run one cell that the experiments compare, and a shell to run it in."""

import tempfile
from typing import Any, NamedTuple


class Variant(NamedTuple):
    header: str = ""
    loaded: bool = True
    launch_blocking: bool = False
    keep_indices: bool = True
    detects_anomalies: bool = False

    @property
    def env(self) -> dict[str, str]:
        return {"CUDA_LAUNCH_BLOCKING": "1"} if self.launch_blocking else {}


PLAIN = "plain"
VARIANTS = {
    PLAIN: Variant(loaded=False),
    "guarded": Variant("%%device 0"),
    "loaded, no header": Variant(),
    "loaded, no copies": Variant(keep_indices=False),
    "--stream s": Variant("%%device 0 --stream s"),
    "--check": Variant("%%device 0 --check"),
    "--trace": Variant("%%device 0 --trace"),
    "--step": Variant("%%device 0 --step"),
    "CUDA_LAUNCH_BLOCKING=1": Variant(loaded=False, launch_blocking=True),
}
# These look for NaNs, so only their cost is compared.
NAN = "--nan"
TIMED_VARIANTS = VARIANTS | {
    NAN: Variant("%%device 0 --nan"),
    "detect_anomaly": Variant(loaded=False, detects_anomalies=True),
}


class Shell:
    """IPython in this process, with gpumagic loaded or not as the variant says."""

    def __init__(self, variant: str) -> None:
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        self._profile = tempfile.TemporaryDirectory()
        self._ipython: Any = InteractiveShell.instance(
            config=Config(HistoryManager={"enabled": False}),
            ipython_dir=self._profile.name,
            colors="nocolor",
        )
        self.variables: dict[str, Any] = self._ipython.user_ns
        self._variant = VARIANTS[PLAIN]
        self.become(variant)

    def become(self, variant: str) -> None:
        before, self._variant = self._variant, TIMED_VARIANTS[variant]
        if self._variant.detects_anomalies != before.detects_anomalies:
            self.run(f"torch.autograd.set_detect_anomaly({self._variant.detects_anomalies});")
        if self._variant.loaded != before.loaded:
            self.run("%unload_ext gpumagic" if before.loaded else "%load_ext gpumagic")
        if self._variant.loaded:
            self.run(f"%config GPUMagic.keep_indices = {self._variant.keep_indices}")

    def with_header(self, body: str) -> str:
        return f"{self._variant.header}\n{body}".lstrip()

    def attempt(self, cell: str) -> BaseException | None:
        """Runs a cell that may fail, and returns its error."""
        result = self._ipython.run_cell(cell, store_history=True)
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return error

    def run(self, cell: str) -> None:
        if (error := self.attempt(cell)) is not None:
            raise error
