"""`gpumagic lint` on files, directories and notebooks."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from gpumagic.cli import main
from gpumagic.lint.reading import MAX_NOTEBOOK_BYTES, MAX_SOURCE_BYTES

pytestmark = pytest.mark.unforked

SOURCE = '#include "a.h"\nvoid f() {\n  /* é */ scale<<<1, 2>>>(x);\n  verify();\n}\n'
MESSAGE = (
    "launch of 'scale' has no launch check after it "
    "(name a check of your own with lint's --check NAME)"
)
NO_CUDA = "gpumagic lint: read no CUDA, so nothing was checked\n"


@pytest.fixture
def lint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, files=None):
        for name, content in (files or {}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return main(["lint", *arguments]), *capsys.readouterr()

    return run


def notebook(*sources, **style):
    cells = [{"cell_type": "markdown", "source": "%%cuda\n" + SOURCE}]
    cells += [{"cell_type": "code", "source": source} for source in sources]
    return json.dumps({"cells": cells, "nbformat": 4}, **style)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_encodings_and_line_endings_read_alike(lint, encoding, newline):
    content = SOURCE.replace("\n", newline).encode(encoding)
    assert lint("a.cu", files={"a.cu": content}) == (1, f"a.cu:3:11: {MESSAGE}\n", "")


@pytest.mark.parametrize("name", ["verify", "verify()", "gpu::verify"])
def test_a_given_name_counts_as_a_check(lint, name):
    assert lint("--check", name, "--check", "other", "a.cu", files={"a.cu": SOURCE}) == (0, "", "")


def test_directories_are_searched_once_without_hidden_ones(lint):
    names = ["a.cu", "sub/b.cuh", "c.txt", ".git/d.cu", "sub/.ipynb_checkpoints/e.cu", "._a.cu"]
    _, out, _ = lint(".", "a.cu", files=dict.fromkeys(names, SOURCE))
    assert [line.split(":")[0] for line in out.splitlines()] == ["a.cu", "sub/b.cuh"]


@pytest.mark.parametrize("style", [{"indent": 1, "ensure_ascii": False}, {}])
@pytest.mark.parametrize("split", [str, lambda text: text.splitlines(keepends=True)])
@pytest.mark.parametrize(
    "header",
    [
        "%%cuda",
        "%%cu",
        "%%cuda -c '-O3'",
        "%%writefile x.cpp",
        "%%file x.h",
        "%%writefile a.cu",
        '%%writefile -a "a b.cuh"',
    ],
)
def test_a_notebook_finding_names_the_cell_and_points_into_the_file(lint, header, split, style):
    text = notebook(SOURCE, split(f"{header}\n{SOURCE.replace('é', 'é😀')}"), **style)
    status, out, _ = lint("n.ipynb", files={"n.ipynb": text})
    _, line, column, message = out.split(":", 3)
    assert (status, message) == (1, f" cell 3, line 4: {MESSAGE}\n")
    assert text.splitlines()[int(line) - 1][int(column) - 1 :].startswith("scale<<<")


@pytest.mark.parametrize("header", ["%%writefile a.py", "%%writefile a.cu.txt", "%%cupy"])
def test_other_cells_are_left_alone(lint, header):
    assert lint("n.ipynb", files={"n.ipynb": notebook(f"{header}\n{SOURCE}")}) == (0, "", NO_CUDA)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("n.ipynb", '{"cells": [', "invalid JSON"),
        ("n.ipynb", "[]", "no list of cells"),
        ("n.ipynb", '{"cells": [1]}', "cell 1 is not"),
        ("n.ipynb", notebook([1]), "source of cell 2"),
        pytest.param("n.ipynb", "[" * 100_000, "nested too deeply", id="deep"),
        ("b.cu", b"\x7fELF\0", "binary"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_are_still_read(lint, name, content, reason):
    status, out, err = lint(name, "a.cu", files={name: content, "a.cu": SOURCE})
    assert (status, out) == (2, f"a.cu:3:11: {MESSAGE}\n")
    assert err.startswith(f"gpumagic lint: {name}: ") and reason in err


@pytest.mark.parametrize(
    ("name", "limit"), [("a.cu", MAX_SOURCE_BYTES), ("n.ipynb", MAX_NOTEBOOK_BYTES)]
)
def test_a_file_past_the_limit_is_refused(lint, name, limit):
    Path(name).touch()
    os.truncate(name, limit + 1)
    status, _, err = lint(name)
    assert status == 2 and f"limit of {limit >> 20} MiB" in err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [([], "required"), (["gone.cu"], "No such file"), (["--check", "a b", "."], "not the name")],
)
def test_bad_usage_exits_with_2(lint, arguments, reason):
    status, _, err = lint(*arguments)
    assert status == 2 and reason in err


@pytest.mark.stress
def test_damaged_notebooks_are_read_or_refused(lint, size):
    chance, statuses = random.Random(0), set()
    for _ in range(size(200, 10_000)):
        content = bytearray(notebook("%%cuda\n" + SOURCE).encode())
        content[chance.randrange(len(content))] = chance.randrange(256)
        status, _, err = lint("n.ipynb", files={"n.ipynb": content})
        assert (err not in ("", NO_CUDA)) == (status == 2)
        statuses.add(status)
    assert statuses == {0, 1, 2}


def test_the_package_runs_as_a_program(tmp_path):
    (path := tmp_path / "a.cu").write_text(SOURCE, encoding="utf-8")
    command = [sys.executable, "-m", "gpumagic", "lint", path]
    child = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (child.returncode, child.stdout) == (1, f"{path}:3:11: {MESSAGE}\n")
