"""Every notebook runs unedited with no, one or several GPUs."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from notebook import Notebook

pytestmark = pytest.mark.unforked

ROOT = Path(__file__).parent.parent
QUICKSTART = ROOT / "notebooks" / "quickstart.ipynb"
each_notebook = pytest.mark.parametrize(
    "path", sorted(QUICKSTART.parent.glob("*.ipynb")), ids=lambda path: path.stem
)
each_machine = pytest.mark.parametrize(
    "gpus", [0, *(pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 4))]
)


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def raises(cell):
    return "raises-exception" in cell.metadata.get("tags", [])


def run_tool(name, *arguments, env):
    command = [sys.executable, ROOT / "tools" / name, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@each_notebook
def test_notebook_is_valid_and_opens_with_the_panel(path):
    nbformat.validate(nbformat.read(path, as_version=4))
    cells = code_cells(path)
    assert "%gpu panel" in cells[0].source
    assert not any(cell.outputs or cell.execution_count for cell in cells)


@each_notebook
@each_machine
def test_only_the_tagged_cells_fail(child_env, path, gpus):
    with Notebook(child_env(gpus=gpus, STAND_IN_FAULTS="scale=700")) as notebook:
        for cell in code_cells(path):
            result = notebook.run(cell.source)
            assert result.ok != raises(cell), f"{cell.source}\n\n{result.text}"
        if path.stem == "debugging":
            assert f"In[{result.count}], line 5" in result.traceback
            assert f"iteration 2 (stride = {2**34})" in result.traceback
        if path == QUICKSTART:
            assert result.ename == "LaunchError"
            assert f"In[{result.count}]" in result.traceback
            assert ("ILLEGAL_ADDRESS" if gpus else "IndexError") in result.traceback


def test_demo_prints_each_cell_and_its_output(child_env):
    done = run_tool("run_notebook.py", QUICKSTART, env=child_env(gpus=0))
    assert done.returncode == 0, done.stderr
    assert f"In [{len(code_cells(QUICKSTART))}]" in done.stdout
    assert "%%device 1 --stream s" in done.stdout
    assert '<Stream "s" on cpu:1>' in done.stdout
    assert "LaunchError" in done.stdout


def test_demo_stops_at_a_failed_launch_that_is_not_tagged(child_env, tmp_path):
    sources = [
        "%load_ext gpumagic\nimport gpumagic",
        "%%device cpu\ngpumagic.launch(divmod, 1, 0)",
        "print('too far')",
    ]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "failing.ipynb")
    done = run_tool("run_notebook.py", tmp_path / "failing.ipynb", env=child_env(gpus=0))
    assert done.returncode == 1
    assert "LaunchError" in done.stdout
    assert "too far" not in done.stdout


def test_demo_picks_the_cpu_without_a_driver_and_says_so(child_env):
    done = run_tool("pick_build.py", env=child_env(gpus=0))
    assert done.stdout == "cpu\n"
    assert "CPU" in done.stderr


@pytest.mark.gpus(1)
def test_demo_picks_a_cuda_build_with_a_driver(child_env):
    done = run_tool("pick_build.py", env=child_env(gpus=1))
    assert done.stdout in ("cuda12\n", "cuda13\n"), done.stderr
    assert (ROOT / "requirements" / f"demo-{done.stdout.strip()}.txt").exists()
