"""Which of the libraries' tests a run selects, leaves out, or shows as skipped."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.unforked

PASSES = "def test_it(): pass"
FILES = {
    "libraries/test_torch.py": PASSES,
    "test_planted.py": "import pytest\nplant = pytest.fixture(name='plant')(lambda: 0)\n"
    "def test_it(plant): pass",
    "libraries/test_numba.py": "import numba_cuda",
    "libraries/test_jax_gpu.py": f"import pytest\npytestmark = pytest.mark.hardware\n{PASSES}",
    "torch/__init__.py": "",
    "torch/version.py": "cuda = '13.0'",
    "jax/__init__.py": "",
}


@pytest.fixture
def run(machine, child_env, tmp_path):
    """Runs pytest with this conftest, where PyTorch and JAX are installed and Numba is not."""
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*flags):
        program = "import sys, pytest; sys.modules['numba_cuda'] = None; sys.exit(pytest.main())"
        command = [sys.executable, "-c", program, "-rs", f"--basetemp={tmp_path / 'temp'}", *flags]
        done = subprocess.run(
            command, cwd=tmp_path, env=child_env(gpus=0), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_on_the_simulator_what_cannot_run_is_left_out_without_a_skip(run):
    assert " 2 passed, 1 deselected in " in run("--no-skips")


def test_with_gpus_a_missing_library_skips_only_its_own_tests(run):
    text = run("--gpu")
    assert (
        " 2 passed, 1 skipped, 1 deselected in " in text
        and "test_numba.py needs numba_cuda" in text
    )


def test_pytorch_without_cuda_counts_as_missing(run, tmp_path):
    (tmp_path / "torch" / "version.py").write_text("cuda = None")
    assert "test_torch.py needs a build of torch for CUDA" in run("--gpu")
