"""Every notebook runs unedited with no, one or several GPUs."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from notebook import Notebook

pytestmark = pytest.mark.unforked

ROOT = Path(__file__).parents[2]
QUICKSTART = ROOT / "notebooks" / "quickstart.ipynb"
# The one that needs PyTorch is tested in tests/libraries.
NOTEBOOKS = sorted(each for each in QUICKSTART.parent.glob("*.ipynb") if each.stem != "training")
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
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
def test_only_the_tagged_cells_fail(child_env, path, gpus, pytestconfig):
    failed = None
    with Notebook(child_env(gpus=gpus, COLUMNS="")) as notebook:
        for cell in code_cells(path):
            result = notebook.run(cell.source)
            can_fail = bool(gpus) or "--races" not in cell.source  # NumPy has no threads
            assert result.ok != (raises(cell) and can_fail), f"{cell.source}\n\n{result.text}"
            flag = re.search(r"--(check|races)", cell.source)
            if path.stem == "debugging" and raises(cell) and flag and gpus:
                manual = (ROOT / "docs" / f"{flag[1]}.md").read_text()
                threads_vary = flag[1] == "races" and pytestconfig.getoption("--gpu")
                assert f"```\n{result.text.strip()}\n```" in manual or threads_vary
            failed = result if raises(cell) else failed
        if path.stem == "debugging" and gpus:
            manual = (ROOT / "docs" / "errors.md").read_text()
            assert f"```\n{failed.text.strip()}\n```" in manual or pytestconfig.getoption("--gpu")
            assert result.value == "[('step', 4), ('solve', 10), ('<module>', 1)]"
        if path == QUICKSTART:
            assert f"In[{result.count}]" in result.traceback and "doubled" in result.traceback
            assert ("ILLEGAL_ADDRESS" if gpus else "IndexError") in result.traceback


def test_demo_prints_each_cell_and_its_output(child_env):
    done = run_tool("run_notebook.py", QUICKSTART, env=child_env(gpus=0))
    assert done.returncode == 0, done.stderr
    assert f"In [{len(code_cells(QUICKSTART))}]" in done.stdout
    assert "%%device 1 --stream s" in done.stdout
    assert '<Stream "s" on cpu:1>' in done.stdout
    assert "IndexError" in done.stdout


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


@pytest.mark.parametrize(
    ("target", "program"), [("demo", "tools/run_notebook.py"), ("lab", "-m jupyterlab")]
)
def test_make_simulates_gpus_unless_the_cpu_is_asked_for(machine, child_env, target, program):
    def recipe(*settings):
        command = ["make", "--dry-run", target, f"PYTHON={sys.executable}", *settings]
        return subprocess.check_output(command, cwd=ROOT, text=True, env=child_env(gpus=0))

    assert f"demo-simulator/bin/gpumagic simulate --gpus 2 {program}" in recipe()
    assert f"simulate --gpus 3 {program}" in recipe("SIMULATOR=3")
    assert "simulate" not in recipe("BUILD=cpu")


@pytest.mark.parametrize(
    ("settings", "build", "said"),
    [({}, "simulator", "using simulated GPUs"), ({"PATH": ""}, "cpu", "need a C compiler")],
)
def test_without_a_driver_demo_simulates_if_it_can(machine, child_env, settings, build, said):
    done = run_tool("pick_build.py", env=child_env(gpus=0, **settings))
    assert done.stdout == f"{build}\n" and said in done.stderr


@pytest.mark.gpus(1)
def test_demo_picks_a_cuda_build_with_a_driver(child_env):
    done = run_tool("pick_build.py", env=child_env(gpus=1))
    assert done.stdout in ("cuda12\n", "cuda13\n"), done.stderr
    assert (ROOT / "requirements" / f"demo-{done.stdout.strip()}.txt").exists()
