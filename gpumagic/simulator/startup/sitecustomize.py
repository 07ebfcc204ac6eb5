"""Python imports this as it starts, in each process under `gpumagic simulate`."""

import importlib.util
import os
import sys

_FOLDER = os.path.dirname(__file__)
_NAME = "gpumagic_simulator"


def _install(gpus: int) -> None:
    # By its path, since this Python may have no gpumagic, and is not to load the rest of it.
    file = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
    spec = importlib.util.spec_from_file_location(_NAME, file)
    assert spec is not None and spec.loader is not None
    simulator = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(simulator)
    simulator.install(gpus)


def _run_the_hidden_one() -> None:
    """Imports the `sitecustomize` that Python would have found without this one."""
    own = sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != _FOLDER]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)  # which the import system expects to find


if __name__ == "sitecustomize":
    try:
        if _gpus := os.environ.get("GPUMAGIC_SIMULATED_GPUS"):
            _install(int(_gpus))
    except Exception as _error:
        sys.stderr.write(f"gpumagic: {sys.executable} has no simulated GPUs: {_error}\n")
    _run_the_hidden_one()
