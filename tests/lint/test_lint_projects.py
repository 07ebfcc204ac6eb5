"""`gpumagic lint` on headers and Python strings. `bad` kernels are findings, and no others."""

import json
import random
import re
from pathlib import Path

import pytest

from gpumagic.cli import main
from gpumagic.lint import headers
from gpumagic.lint.python import cuda_strings

pytestmark = pytest.mark.unforked

CHECK = "#define OK() CHECK(cudaGetLastError())\n"
OK, BAD = "ok<<<1, 1>>>(); OK();", "bad<<<1, 1>>>(); OK();"


@pytest.fixture
def lint(tmp_path, monkeypatch, capsys):
    """Lints `files`, asserts that exactly their `bad`s are found, and returns stderr."""
    monkeypatch.chdir(tmp_path)

    def run(files, *arguments, encoding="utf-8"):
        expected = []
        for name, text in sorted(files.items()):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text.encode(encoding))
            for row, line in enumerate(text.splitlines(), 1):
                expected += [f"{name}:{row}:{m.start() + 1}" for m in re.finditer("bad", line)]
        status = main(["lint", ".", *arguments])
        out, err = capsys.readouterr()
        assert sorted(line.split(": ")[0] for line in out.splitlines()) == sorted(expected)
        assert status == bool(expected)
        return err

    return run


def notebook(*sources):
    cells = [{"cell_type": "code", "source": each.splitlines(True)} for each in sources]
    return json.dumps({"cells": cells}, indent=1)


PROJECTS = {
    "beside": {"s/a.cu": f'#include "a.h"\n{OK}', "s/a.h": CHECK},
    "under -I": {"a.cu": f'#include "x/a.h"\n{OK}', "i/x/a.h": '#include "b.h"', "i/x/b.h": CHECK},
    "beside wins": {"a.cu": f'#include "a.h"\n{BAD}', "a.h": "", "i/a.h": CHECK},
    "cycle": {"a.cu": f'#include "a.h"\n{OK}', "a.h": f'#include "a.cu"\n#include "a.h"\n{CHECK}'},
    "missing": {"a.cu": f'#include "gone.h"\n#include "i"\n#include ""\n{BAD}'},
    "dead": {"a.cu": f'#if 0\n#include "a.h"\n#endif\n// #include "a.h"\n{BAD}', "a.h": CHECK},
    "not shared": {"a.cu": f'#include "a.h"\n{OK}', "a.h": CHECK, "b.cu": BAD},
    "header's own": {"a.cu": '#include "a.h"', "a.h": "#define A k<<<1,1>>>(); f()\nk<<<1,1>>>();"},
    "from a string": {"a.py": f"s = '#include \"a.h\"\\n{OK}'", "a.h": CHECK},
    "written earlier": {
        "n.ipynb": notebook(
            f'%%cuda\n#include "s/a.h"\n{BAD}',
            f"%%writefile s/a.h\n{CHECK}",
            "%%writefile -a s/a.h\nint x;",
            '%%writefile s/a.cpp\n#include "a.h"',
            f"%%writefile -a s/a.cpp\n{OK}",
            f"s = '''#include \"s/a.h\"\n{OK}'''",
            "%%writefile s/a.h\n",
            f'%%cuda\n#include "s/a.h"\n{BAD}',
        )
    },
}


@pytest.mark.parametrize("files", PROJECTS.values(), ids=PROJECTS)
def test_headers_supply_macros(lint, files):
    assert lint({**files, "i/empty": ""}, "-I", "i") == ""


def test_a_headers_launching_macro_is_reported_where_it_is_used(lint):
    Path("a.h").write_text("#define bad() k<<<1, 1>>>()")
    assert lint({"a.cu": '#include "a.h"\nvoid f() { bad(); }'}) == ""


@pytest.mark.parametrize(
    ("limit", "reason"),
    [("MAX_DEPTH", "1 nested includes"), ("MAX_HEADERS", "1 headers"), ("MAX_TOTAL_SIZE", "MiB")],
)
def test_a_limit_that_is_hit_is_told(lint, monkeypatch, limit, reason):
    monkeypatch.setattr(headers, limit, 1)
    err = lint({"a.cu": f'#include "a.h"\n{BAD}', "a.h": '#include "b.h"', "b.h": CHECK})
    assert "a.cu: findings may be wrong" in err and reason in err


def test_an_unreadable_header_is_told(lint):
    assert '"a.h" was not read: a binary' in lint({"a.cu": '#include "a.h"', "a.h": "\0"})


def test_a_missing_include_folder_is_bad_usage(tmp_path, capsys):
    assert main(["lint", "-I", str(tmp_path / "gone"), str(tmp_path)]) == 2
    assert "is not a directory" in capsys.readouterr().err


def test_a_given_name_may_wrap_a_launch(lint):
    assert lint({"a.cu": "W((ok<<<1, 1>>>())); V((bad<<<1, 1>>>()));"}, "--check", "W") == ""


PYTHON = {
    "triple": f'if a:\n    s = """\\\né\n  {BAD}\n"""',
    "escapes": rf'é = "f(\"\\n\");\t\x20\40\u00e9;\N{{BULLET}};\d;// c\n {BAD}"',
    "raw": rf's = r"// \n {OK}" "\n" R"f(); {BAD}"',
    "bytes": f"s = b'{BAD}'",
    "f-string": "s = f'''é{a['}']!r:>{w}}() {{\n bad_{t}<<<{g}, {b}>>>(); }}'''",
    "checked f-string": "s = f'{{ ok<<<{g}, {b}>>>(); return cudaGetLastError(); }}'",
    "template": "s = 'ok<<<{g}, {b}>>>(); return cudaGetLastError();'.format(g=1, b=1)",
    "adjacent": "s = ('ok<<<1, 1>>>();'  # c\n  'f(cudaGetLastError()); bad<<<'\n f'1, 1>>>();')",
    "not adjacent": "s = 'bad<<<1, 1>>>();'\n'f(cudaGetLastError());'",
    "silenced": f"s = '{OK} // gpumagic: ignore'",
    "broken": f"if a:\n    print 'x\n  y = $ 0777 ?)\ns = '{BAD}'\nt = '''",
    "magics": f"!echo it's ( '''\nx = !echo '{OK}'\n%time f('{BAD}')\ns = '''\n% 2; {BAD}'''",
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("python", PYTHON.values(), ids=PYTHON)
def test_findings_in_strings_are_placed_exactly(lint, python, newline):
    python = python.replace("\n", newline)
    cells = notebook(python, f"%%time\n{python}", f"%%writefile b.py\n{python}")
    assert lint({"a.py": python, "n.ipynb": cells}) == ""


@pytest.mark.parametrize(
    ("coding", "encoding"),
    [("", "utf-8-sig"), ("", "latin-1"), ("sjis", "sjis"), ("nonsense", "utf-8")],
)
def test_python_in_any_encoding_is_read(lint, coding, encoding):
    letter = "表" if coding == "sjis" else "é"  # Its second byte is a backslash.
    assert lint({"a.py": f"# coding: {coding}\ns = '{letter}', '{BAD}'"}, encoding=encoding) == ""


@pytest.mark.parametrize(
    "python",
    [
        "s = '<<<<<<< HEAD\\nf(a, b)\\n>>>>>>> (main)'",
        "s = 'read a <<< $x; echo'",
        "s = 'Put <<<NAME>>> (in full)'",
        f"# '{OK}'",
        '"""Runs k<<<grid, block>>>(x)."""',
        f"%%bash\necho '{OK}'",
    ],
)
def test_a_run_without_cuda_says_so(lint, python):
    files = {"n.ipynb": notebook(python), "a.py": python.replace("\necho", ""), "b.py": "\0"}
    assert "read no CUDA" in lint(files)


@pytest.mark.parametrize("mark", ["e/pyvenv.cfg", "e/conda-meta/history", "e/site-packages/x"])
def test_an_environment_is_searched_only_when_named(lint, mark):
    folder = "e/site-packages" if "site" in mark else "e"
    assert "read no CUDA" in lint({mark: "", f"{folder}/a.py": f"s = '{OK}'"})
    assert main(["lint", folder]) == 1


@pytest.mark.stress
def test_damaged_python_gives_strings_that_point_into_it(size):
    chance, total = random.Random(0), 0
    for _ in range(size(500, 50_000)):
        letters = list("\n".join(chance.sample(list(PYTHON.values()), 3)))
        for _ in range(3):
            letters[chance.randrange(len(letters))] = chance.choice("'\"\\{}()\n\r\0\f%#")
        python = "".join(letters)
        for source, offsets in cuda_strings(python):
            assert len(source) == len(offsets) and max(offsets) < len(python), python
            total += 1
    assert total > 500
