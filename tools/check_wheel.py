"""Build the wheel, install it into a clean environment outside the checkout, and use it there."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
LIST_INSTALLED = """
import importlib.metadata
print(*importlib.metadata.files("gpumagic"), sep="\\n")
"""
PRINT_WIDGET_CODE = "import gpumagic; print(gpumagic.Dashboard().get_state()['_esm'])"


def run(folder: Path, *command: str | Path) -> str:
    # A plain install has no CuPy, so it must not see a GPU.
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": str(folder / "profile")}
    # A kernel of the user's own would run the quickstart in another environment.
    env["JUPYTER_DATA_DIR"] = str(folder / "jupyter")
    env["GPUMAGIC_SIMULATOR_CACHE"] = str(folder / "cache")
    env.pop("PYTHONPATH", None)
    child = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{child.stdout}{child.stderr}\nFailed: {' '.join(map(str, command))}")
    return child.stdout


def build_wheel(folder: Path) -> Path:
    """By way of the source archive, so that a file missing from either is noticed."""
    run(folder, sys.executable, "-m", "build", "--outdir", folder / "dist", CHECKOUT)
    return next(folder.glob("dist/*.whl"))


def install(folder: Path, source: str | Path) -> Path:
    """Returns the new environment's folder of programs."""
    run(folder, sys.executable, "-m", "venv", "environment")
    programs = folder / "environment" / "bin"
    notebook_runner = CHECKOUT / "requirements" / "demo-cpu.txt"
    run(folder, programs / "pip", "install", "--no-compile", source, "-r", notebook_runner)
    return programs


def is_shipped(path: Path) -> bool:
    return not any(part == "__pycache__" or part.startswith(".") for part in path.parts)


def check_files(listed: list[str]) -> None:
    files = [path for path in (CHECKOUT / "gpumagic").rglob("*") if path.is_file()]
    wanted = set(filter(is_shipped, (path.relative_to(CHECKOUT) for path in files)))
    outside_the_package = ("..", "gpumagic-")  # the command, and the metadata
    installed = {Path(name) for name in listed if not name.startswith(outside_the_package)}
    problems = [f"missing: {path}" for path in sorted(wanted - installed)]
    problems += [f"not part of the package: {path}" for path in sorted(installed - wanted)]
    if problems:
        sys.exit("\n".join(problems))
    data = sorted(path.name for path in installed if path.suffix != ".py")
    print(f"It holds the package's {len(installed)} files and no other. Data: {', '.join(data)}.")


def check_use(folder: Path, programs: Path) -> None:
    if "doctor" not in run(folder, programs / "gpumagic", "--help"):
        sys.exit("`gpumagic --help` does not list its commands.")
    runner = shutil.copy(CHECKOUT / "tools" / "run_notebook.py", folder)
    quickstart = shutil.copy(CHECKOUT / "notebooks" / "quickstart.ipynb", folder)
    if "No streams in use" not in run(folder, programs / "python", runner, quickstart):
        sys.exit("The quickstart ran, but showed no panel.")
    # A batch run shows the table, so the widget is made apart.
    if "render" not in run(folder, programs / "python", "-c", PRINT_WIDGET_CODE):
        sys.exit("The panel's widget has no code.")
    print("`gpumagic --help` and the quickstart, with its panel, run outside the checkout.")


def check_simulator(folder: Path, programs: Path, source: str | Path) -> None:
    """Runs the quickstart on simulated GPUs, through Jupyter's own tools and an empty cache."""
    url = source.as_uri() if isinstance(source, Path) else source
    run(folder, programs / "pip", "install", "--no-compile", f"gpumagic[simulator] @ {url}")
    simulate = "env", "-u", "CUDA_VISIBLE_DEVICES", programs / "gpumagic", "simulate"
    run(folder, *simulate, "jupyter", "execute", "quickstart.ipynb", "--output", "simulated")
    outputs = (folder / "simulated.ipynb").read_text()
    if not all(
        words in outputs for words in ("cupy on cuda:0", "ILLEGAL_ADDRESS", "Simulated GPU")
    ):
        sys.exit("The quickstart ran, but not on simulated GPUs.")
    print("With its simulator extra, it runs the quickstart on simulated GPUs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="install this instead, such as a git+ URL")
    source = parser.parse_args().source
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = source or build_wheel(folder)
        programs = install(folder, source)
        check_files(run(folder, programs / "python", "-c", LIST_INSTALLED).splitlines())
        check_use(folder, programs)
        check_simulator(folder, programs, source)


if __name__ == "__main__":
    main()
