"""A view that travels as a copy gets a notice, and odd objects travel like any other."""

import pytest

from notebook import extension_loaded

pytestmark = pytest.mark.unforked

SETUP = "import array, ctypes, pickle, types, numpy as np"
# What comes earlier, and the isolated cell. In each, `v` is the view.
LOUD = [
    ("d = {}; v = d.keys()", "d[1] = 2; list(v)"),
    ("d = {}; v = types.MappingProxyType(d)", "d[1] = 2; list(v)"),
    ("d = {}", "v = d.values()"),
    ("b = bytearray(8); v = np.frombuffer(b)", "v[0] = 1; bytes(b)"),
    ("b = array.array('d', [0]); v = [np.frombuffer(b)[:1]]", "v[0][0] = 1; b[0]"),
    ("b = np.array(['a', 'b'], np.dtypes.StringDType()); v = b[1:]", "v[0] = 'c'; b[1]"),
    ("v = np.memmap('file', mode='w+', shape=8)", "v[0] = 1; v.flush()"),
    ("b = bytearray(8); v = memoryview(b)[2:]", "v[0] = 1; b[2]"),
    ("b = bytearray(8)", "v = np.frombuffer(b)"),
    ("b = np.zeros(2, [('x', 'i4')]); v = b[0]", "v['x'] = 5"),
    ("b = types.SimpleNamespace(); v = vars(b)", "v['x'] = 1; hasattr(b, 'x')"),
    ("b = types.SimpleNamespace()", "v = vars(b)"),
]
# And what then holds.
EXACT = [
    ("b = bytearray(2); v = memoryview(b)", "v[0] = 7; r = b[0]", "r == b[0] == v[0] == 7"),
    ("v = np.frombuffer(bytes(8))", "r = v[0]", "r == 0"),
    ("v = np.frombuffer(b := bytearray(8), 'u1')", "v[0] = 7", "b[0] == 7"),
    (
        "e = KeyError(); e.__cause__ = OSError(3)",
        "r = e.__cause__.args\n"
        "try: raise ValueError from e\nexcept ValueError as new: f = new.with_traceback(None)",
        "r == (3,) and f.__cause__ is e",
    ),
    (
        "class E(OSError):\n  def __init__(s, n, m): super().__init__(n, f'bad {m}')\ne = E(2, 3)",
        "r = str(e); f = E(4, 5)",
        "r == '[Errno 2] bad 3' and (f.errno, f.strerror) == (4, 'bad 5')",
    ),
    (
        "try: np.zeros(3).sum(axis=2)\nexcept Exception as new: e = new.with_traceback(None)",
        "r = str(e); f = type(e)(5, 1)",
        "r == str(e) and f.axis == 5",
    ),
    (
        "class X(SystemExit):\n  def __init__(s, m): super().__init__(m); s.code = 3\ne = X('m')",
        "r = e.code, e.args; f = X('n')",
        "r == (3, ('m',)) and (f.code, f.args) == (3, ('n',))",
    ),
    (
        "class S(KeyError):\n  __slots__ = 'a', 'b'\n  def __init__(s): s.a = None\ne = S()",
        "r = e.a, hasattr(e, 'b'); e.b = [e]",
        "r == (None, False) and e.b[0] is e",
    ),
    ("e = AttributeError(name='foo', obj=1)", "r = e.name, e.obj", "r == ('foo', 1)"),
    (
        "from dataclasses import dataclass, field\n@dataclass\nclass D: x: int = 1\nd = D()",
        "@dataclass\nclass Q: y: int = field(default=d.x, metadata={'a': 1})",
        "Q().y == 1",
    ),
    ("class O:\n  class I: pass\ni = O.I()", "r = pickle.dumps(i)", "type(pickle.loads(r)) is O.I"),
    ("class C: pass\nc = C()", "r = pickle.dumps(c)", "type(pickle.loads(r)) is C"),
    (
        "class N:\n  def __getattr__(self, name): return None\nn = N(); n.a = [1]",
        "n.a.append(n.b); m = N(); m.c = 2",
        "n.a == [1, None] and m.c == 2",
    ),
]


def test_a_view_that_loses_its_link_is_named(child_env, tmp_path):
    with extension_loaded(child_env(gpus=0), f"%cd -q {tmp_path}\n{SETUP}") as notebook:
        for before, cell in LOUD:
            assert notebook.run(before).ok
            result = notebook.run(f"%%device cpu --isolate\n{cell}")
            assert result.ok and "gpumagic: v " in result.stderr, (before, result.text)
            assert "without the link to" in result.stderr


def test_what_can_travel_exactly_does_so_in_silence(child_env):
    with extension_loaded(child_env(gpus=0), SETUP) as notebook:
        for before, cell, holds in EXACT:
            assert notebook.run(before).ok
            result = notebook.run(f"%%device cpu --isolate\n{cell}")
            assert result.ok and not result.stderr, (before, result.text)
            assert notebook.eval(f"bool({holds})"), before


def test_a_lost_traceback_is_named_and_so_is_a_class_that_only_a_pickle_needs(child_env):
    with extension_loaded(
        child_env(gpus=0), f"{SETUP}\nclass C: pass\nb = pickle.dumps(C())"
    ) as nb:
        kept = nb.run("%%device cpu --isolate\ntry: 1 / 0\nexcept Exception as e: v = e")
        assert "v came back without an exception's traceback" in kept.stderr
        assert "Add a line with just C" in nb.run("%%device cpu --isolate\npickle.loads(b)").text
        assert nb.run("%%device cpu --isolate\nC\npickle.loads(b)").ok


def test_an_uncaught_exception_with_slots_is_shown_as_in_a_plain_cell(child_env):
    with extension_loaded(child_env(gpus=0), SETUP) as notebook:
        plain, isolated = (
            notebook.run(f"{header}np.zeros(3).sum(axis=2)").errors[0]
            for header in ("", "%%device cpu --isolate\n")
        )
    assert (isolated["ename"], isolated["evalue"]) == (plain["ename"], plain["evalue"])


@pytest.mark.parametrize("view", ["v = a[:1]", "v = {'part': a[::-1][1:]}"])
def test_a_view_that_the_cell_does_not_mention_is_named_if_it_falls_behind(child_env, view):
    setup = f"{SETUP}\na = np.array(['a', 'b'], np.dtypes.StringDType()); {view}"
    with extension_loaded(child_env(gpus=0), setup) as notebook:
        assert not notebook.run("%%device cpu --isolate\nlen(a)").stderr
        changed = notebook.run("%%device cpu --isolate\na[0] = 'z'")
        assert "gpumagic: v still shows the old ndarray" in changed.stderr
        assert notebook.eval("str(a[0])") == "z"
