"""The variables of the user's .py files are the same in an isolated cell as in a plain one."""

from pathlib import Path

import pytest

from notebook import extension_loaded

pytestmark = pytest.mark.unforked

ISOLATED = "%%device cpu --isolate\n"
FILES = {
    "config.py": "LR = 1\nact = abs\nclass Settings:\n    lr, seen = 1, []\n    class Inner: n = 0",
    "util.py": """\
import functools, config
MISSING = object()
def lr(): return config.LR
def late():
    from pack import deep
    return deep.LR
def is_missing(x=MISSING): return x is MISSING
def count(seen=[]): seen.append(1); return len(seen)
@functools.cache
def load(n): return [n]
""",
    "fresh.py": "seen = []\nclass K: n = 0",
    "pack/__init__.py": "",
    "pack/deep.py": "LR = 1\nseen = []",
}
# What comes earlier, the cell, and what is then compared.
CASES = [
    ("from config import Settings as S; S.lr = 2", "r = S.lr; S.seen.append(1)", "r, S.seen"),
    ("", "S.Inner.n += 1; S.new = 3", "S.Inner.n, S.new"),
    ("S.go = lambda self: 4; s = S()", "r = s.go()", "r"),
    ("import util, config; config.LR = 5; del config", "r = util.lr()", "r"),
    ("import pack.deep; pack.deep.LR = 6", "r = pack.deep.LR; pack.deep.seen += [1]", "r"),
    ("pack.deep.LR = 7", "r = util.late()", "r, pack.deep.seen"),
    ("util.config.LR = 8", "from config import LR\nimport config; config.N = 9", "LR, config.N"),
    ("config.act = round", "r = config.act(-1.2)", "r"),
    ("util.count()", "r = util.count(), util.is_missing()", "r, util.count(), util.is_missing()"),
    ("", "import fresh; fresh.seen.append(1); fresh.K.n = 2", "fresh.seen, fresh.K.n"),
]


def results(env, header):
    with extension_loaded(env) as notebook:
        for name, text in FILES.items():
            (path := Path(notebook.directory, name)).parent.mkdir(exist_ok=True)
            path.write_text(text)
        for earlier, cell, compared in CASES:
            assert notebook.run(earlier).ok
            result = notebook.run(header + cell)
            yield cell, result.text, notebook.eval(compared)
        notebook.run("util.load(1); labels = {'a', 'b'}")
        yield notebook.run(f"{header}util.load(1); ids = list(labels)").stderr


def test_files_variables_are_as_in_plain_cells_and_the_rest_is_said(child_env):
    env = child_env(gpus=0, PYTHONHASHSEED="random")
    (*plain, _), (*isolated, said) = results(env, ""), results(env, ISOLATED)
    assert isolated == plain
    assert "lacks the cached results of load" in said
    assert "another order" in said
